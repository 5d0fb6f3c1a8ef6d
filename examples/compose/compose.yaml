# Fluent Bit makes up logs for two teams, the sidecar prints what it keeps, and Grafana graphs what it saves.
#   docker compose up --build
#   docker compose exec sidecar sidecar top
#   http://localhost:3000/d/dedup-sidecar
name: dedup-sidecar

services:
  sidecar:
    build: ../..
    image: dedup-sidecar:0.2.0
    environment: {SIDECAR_CONFIG: /etc/sidecar}
    volumes:
      - ./sidecar:/etc/sidecar:ro # the folder, so that an edit reloads however it is saved
      - state:/var/lib/sidecar
    read_only: true
    tmpfs: [/tmp]
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    mem_limit: 320m
    stop_grace_period: 25s
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:9464/readyz')"]
      interval: 5s
      start_period: 30s

  fluent-bit:
    image: fluent/fluent-bit:5.1.1
    volumes: ["./fluent-bit.conf:/fluent-bit/etc/fluent-bit.conf:ro"]
    command: [--config, /fluent-bit/etc/fluent-bit.conf]
    depends_on:
      sidecar: {condition: service_healthy}

  prometheus:
    image: prom/prometheus:v3.5.0
    volumes:
      - ./prometheus.yaml:/etc/prometheus/prometheus.yml:ro
      - ../../helm/dedup-sidecar/files/alerts.yaml:/etc/prometheus/alerts.yaml:ro

  grafana:
    image: grafana/grafana:12.1.0
    ports: ["127.0.0.1:3000:3000"]
    environment: {GF_AUTH_ANONYMOUS_ENABLED: "true"}
    volumes:
      - ./grafana/datasource.yaml:/etc/grafana/provisioning/datasources/prometheus.yaml:ro
      - ./grafana/dashboards.yaml:/etc/grafana/provisioning/dashboards/sidecar.yaml:ro
      - ../../helm/dedup-sidecar/files/dashboard.json:/etc/dashboards/dedup-sidecar.json:ro

volumes:
  state:
