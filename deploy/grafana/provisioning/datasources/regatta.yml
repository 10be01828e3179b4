apiVersion: 1

datasources:
  - name: Regatta
    uid: regatta-prometheus
    type: prometheus
    access: proxy
    url: $PROMETHEUS_URL
    # Prometheus's scrape_interval, from which Grafana derives $__rate_interval.
    jsonData: {timeInterval: 15s}
