# A cluster on one machine, with TLS and tokens, Prometheus and Grafana. See docs/deployment.md.
name: regatta

x-confined: &confined
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-daemon: &daemon
  <<: *confined
  restart: unless-stopped
  stop_grace_period: 30s  # Longer than --grace.

x-build: &build
  context: ../..
  dockerfile: deploy/containers/Dockerfile

# Each service sees only its own folder of the volume.
x-credentials: &credentials
  type: volume
  source: credentials
  target: /etc/regatta/credentials
  read_only: true

x-worker: &worker
  <<: *daemon
  image: regatta-worker:0.1.0
  pull_policy: never
  depends_on: [coordinator]
  networks:
    default:
      aliases: [worker]  # Prometheus finds them all under this name.
  volumes:
    - {<<: *credentials, volume: {subpath: workers/worker-any}}
    - worker-state:/var/lib/regatta
    - cache:/var/cache/regatta
    - ${DATA_DIR:-data}:/data:ro

x-worker-environment: &worker-environment
  REGATTA_COORDINATOR: coordinator:29520
  REGATTA_CREDENTIALS: /etc/regatta/credentials
  REGATTA_HTTP: 0.0.0.0:29531
  REGATTA_PUBLIC_METRICS: "true"
  REGATTA_OPEN_MESH: "true"  # A mesh's tensors stay on this project's network.
  REGATTA_MIN_ROWS: ${WORKER_MIN_ROWS:-10}
  REGATTA_LEND_HUB_LOGIN: ${WORKER_LEND_HUB_LOGIN:-false}
  HF_TOKEN: ${WORKER_HF_TOKEN:-}
  REGATTA_THREADS: ${WORKER_THREADS:-2}

services:
  coordinator:
    <<: *daemon
    image: regatta-server:0.1.0
    build: {<<: *build, target: server}
    environment:
      REGATTA_LISTEN: 0.0.0.0:29520
      REGATTA_HTTP: 0.0.0.0:29521
      REGATTA_LIGHTHOUSE: lighthouse:29510
      REGATTA_CREDENTIALS: /etc/regatta/credentials
    depends_on: [lighthouse]
    ports: ["127.0.0.1:29520:29520", "127.0.0.1:29521:29521"]
    volumes:
      - {<<: *credentials, volume: {subpath: server}}
      - coordinator-state:/var/lib/regatta

  lighthouse:
    <<: *daemon
    image: regatta-server:0.1.0
    pull_policy: never
    command: [lighthouse]
    environment:
      REGATTA_LISTEN: 0.0.0.0:29510
      REGATTA_HTTP: 0.0.0.0:29511
      REGATTA_CREDENTIALS: /etc/regatta/credentials
    volumes:
      - {<<: *credentials, volume: {subpath: server}}

  # A service each, since replicas of one service would have no ids that last.
  worker-0:
    <<: *worker
    build: {<<: *build, target: worker}
    environment: {<<: *worker-environment, REGATTA_ID: worker-0}

  worker-1:
    <<: *worker
    environment: {<<: *worker-environment, REGATTA_ID: worker-1}

  worker-gpu0:
    <<: *worker
    profiles: [gpu]
    image: regatta-worker-cuda:0.1.0
    build: {<<: *build, target: worker-cuda}
    environment: {<<: *worker-environment, REGATTA_ID: worker-gpu0, REGATTA_DEVICE: cuda}
    shm_size: 1gb  # For NCCL's own buffers. Between containers it uses the network.
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, device_ids: ["0"], capabilities: [gpu]}

  # `docker compose run --rm credentials` takes the options of `coordinator credentials`.
  credentials:
    <<: *confined
    profiles: [setup]
    image: regatta-server:0.1.0
    pull_policy: never
    entrypoint: [coordinator, credentials, /etc/regatta/credentials]
    command: [--help]
    network_mode: none
    volumes:
      - {<<: *credentials, read_only: false}

  prometheus:
    <<: *daemon
    image: prom/prometheus:v3.5.0
    # The user who owns its token, and the group that owns /prometheus.
    user: "10001:65534"
    command: [--config.file=/etc/prometheus/prometheus.yml, --storage.tsdb.path=/prometheus]
    volumes:
      - {<<: *credentials, target: /etc/prometheus/credentials, volume: {subpath: viewers/prometheus}}
      - ../prometheus/compose.yml:/etc/prometheus/prometheus.yml:ro
      - ../prometheus/alerts.yml:/etc/prometheus/alerts.yml:ro
      - prometheus:/prometheus

  grafana:
    <<: *daemon
    image: grafana/grafana:12.1.1
    user: "472"
    environment:
      PROMETHEUS_URL: http://prometheus:9090
      GF_SECURITY_ADMIN_PASSWORD: ${GRAFANA_PASSWORD:?choose a password for Grafana's user admin}
    depends_on: [prometheus]
    ports: ["127.0.0.1:3000:3000"]
    volumes:
      - ../grafana/provisioning:/etc/grafana/provisioning:ro
      - ../grafana/dashboards:/etc/grafana/dashboards:ro
      - grafana:/var/lib/grafana

volumes:
  cache:
  coordinator-state:
  credentials:
  data:
  grafana:
  prometheus:
  worker-state:
