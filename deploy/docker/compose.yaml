# mailqueued, Prometheus and Grafana. Copy .env.example to .env and fill it in, then: docker compose up -d
# Containers on the network "mailqueued" send to mailqueued:2525; the host sends to 127.0.0.1:2525.
name: mailqueued

x-service: &service
  restart: unless-stopped
  # Longer than mailqueued's 30 s drain; Docker's own 10 s could leave mail uncertain.
  stop_grace_period: 45s
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

services:
  mailqueued:
    <<: *service
    build:
      context: ../..
      dockerfile: deploy/docker/Dockerfile
    read_only: true
    env_file: .env
    environment:
      # The subnet below, and the container itself.
      MAILQUEUED_INGRESS_ALLOW_NETWORKS: 172.29.25.0/24,127.0.0.0/8
    volumes:
      - queue:/var/lib/mailqueued
      # Rotated OAuth tokens. Share this volume with no other container.
      - private:/var/lib/mailqueued-private
    ports:
      # Keep this on loopback: published connections can appear to come from the allowed subnet.
      - 127.0.0.1:2525:2525

  prometheus:
    <<: *service
    image: prom/prometheus:v3.5.0
    volumes:
      - ./prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - ../prometheus/alerts.yml:/etc/prometheus/alerts.yml:ro
      - prometheus:/prometheus
    ports:
      - 127.0.0.1:9090:9090

  grafana:
    <<: *service
    image: grafana/grafana:12.1.0
    environment:
      GF_SECURITY_ADMIN_PASSWORD: ${GRAFANA_PASSWORD:?set it in .env}
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/mailqueued.json
    volumes:
      - ../../grafana/provisioning:/etc/grafana/provisioning:ro
      - ../../grafana/mailqueued.json:/etc/grafana/dashboards/mailqueued.json:ro
      - grafana:/var/lib/grafana
    ports:
      - 127.0.0.1:3000:3000

networks:
  default:
    name: mailqueued
    ipam:
      config:
        - subnet: 172.29.25.0/24

volumes:
  queue:
  private:
  prometheus:
  grafana:
