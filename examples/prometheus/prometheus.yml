# For a Prometheus on the machine of `fewfed fleet up FLEET --dashboard 8600`.
# Only the fleet's owner can read its folder, so copy the token to beside this file:
#   sudo install -o prometheus -m 600 FLEET/dashboard.token /etc/prometheus/dashboard.token
global:
  scrape_interval: 30s
  evaluation_interval: 30s

rule_files:
  - rules.yml

scrape_configs:
  - job_name: fewfed
    authorization:
      credentials_file: dashboard.token
    static_configs:
      - targets: ["127.0.0.1:8600"]
