apiVersion: 1
providers:
  - {name: dedup-sidecar, type: file, options: {path: /etc/dashboards}}
