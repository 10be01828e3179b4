apiVersion: 1

providers:
  - name: Regatta
    folder: Regatta
    type: file
    options: {path: /etc/grafana/dashboards}
