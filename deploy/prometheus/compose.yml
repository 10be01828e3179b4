# Prometheus's configuration under Compose, where each service is known by its name.
global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files: [alerts.yml]

scrape_configs:
  - job_name: regatta-coordinator
    scheme: https
    tls_config: {ca_file: /etc/prometheus/credentials/ca.crt}
    authorization: {credentials_file: /etc/prometheus/credentials/token}
    static_configs:
      - targets: ["coordinator:29521"]

  - job_name: regatta-lighthouse
    scheme: https
    tls_config: {ca_file: /etc/prometheus/credentials/ca.crt}
    authorization: {credentials_file: /etc/prometheus/credentials/token}
    static_configs:
      - targets: ["lighthouse:29511"]

  # The name has an address for each replica.
  - job_name: regatta-worker
    dns_sd_configs:
      - {names: [worker], type: A, port: 29531}
