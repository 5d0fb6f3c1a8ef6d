global: {scrape_interval: 5s}
rule_files: [/etc/prometheus/alerts.yaml]
scrape_configs:
  - job_name: dedup-sidecar
    static_configs: [{targets: ["sidecar:9464"]}]
