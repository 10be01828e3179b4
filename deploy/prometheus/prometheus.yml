# For a cluster with TLS and tokens. Put in your own hosts: a server's must be one that its
# certificate names. /etc/prometheus/credentials is a viewer's folder; see docs/monitoring.md.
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
      - targets: ["localhost:29521"]

  # Remove this if the coordinator embeds its lighthouse.
  - job_name: regatta-lighthouse
    scheme: https
    tls_config: {ca_file: /etc/prometheus/credentials/ca.crt}
    authorization: {credentials_file: /etc/prometheus/credentials/token}
    static_configs:
      - targets: ["localhost:29511"]

  # One target for each worker. Its port is plain HTTP, so it must not be sent the token.
  - job_name: regatta-worker
    static_configs:
      - targets: ["localhost:29531"]
