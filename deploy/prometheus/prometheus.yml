# Has Prometheus scrape the coordinator of compose.yaml, using the admin token.
global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
  - alerts.yml

scrape_configs:
  - job_name: gradsync
    authorization:
      credentials_file: /run/secrets/admin-token
    static_configs:
      - targets: ["coordinator:29471"]
