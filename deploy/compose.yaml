# Two workers and a gateway, on Temporal and Postgres. See docs/deploying.md.
name: perdure

x-perdure: &perdure
  build:
    context: ..
    dockerfile: deploy/Dockerfile
    args: [EXTRAS]
  env_file: .env
  environment:
    PERDURE_DATABASE_URL: postgresql://perdure:${POSTGRES_PERDURE_PASSWORD:?set it in .env}@postgres/perdure
    # It needs no key, so it is not published.
    PERDURE_METRICS_PORT: "9464"
    TEMPORAL_ADDRESS: temporal:7233
    TEMPORAL_NAMESPACE: perdure
    # These are in .env too, and are not Perdure's to know.
    POSTGRES_PASSWORD: ""
    POSTGRES_TEMPORAL_PASSWORD: ""
  depends_on:
    postgres: {condition: service_healthy}
    temporal-namespace: {condition: service_completed_successfully}
  healthcheck:
    test: [CMD, curl, --fail, --silent, --noproxy, "*", "http://127.0.0.1:9464/health"]
    interval: 10s
    timeout: 5s
    start_period: 60s
  cap_drop: [ALL]
  security_opt: [no-new-privileges=true]
  restart: unless-stopped
  # Longer than `drain_seconds`.
  stop_grace_period: 40s

x-worker: &worker
  <<: *perdure
  command: [worker]
  # What the sandbox needs. It needs no capability.
  security_opt:
    - no-new-privileges=true
    # Docker's own profile refuses new namespaces, and mounts in them.
    - seccomp=./seccomp.json
    # Docker's own profile refuses mounts.
    - apparmor=${APPARMOR_PROFILE:-unconfined}
    # The kernel mounts a new /proc only where no part of the old one is masked.
    - systempaths=unconfined

x-temporal-tools: &temporal-tools
  image: temporalio/admin-tools:1.31.2
  entrypoint: [sh, /set-up-temporal.sh]
  volumes: ["./set-up-temporal.sh:/set-up-temporal.sh:ro"]

services:
  # A container is a host, with a home of its own. So add a worker as a service, never as a replica.
  worker-1:
    <<: *worker
    hostname: worker-1
    volumes: ["worker-1:/data"]

  worker-2:
    <<: *worker
    hostname: worker-2
    volumes: ["worker-2:/data"]

  gateway:
    <<: *perdure
    command: [gateway]
    hostname: gateway
    volumes: ["gateway:/data"]
    ports: ["${GATEWAY_ADDRESS:-127.0.0.1}:8733:8733"]

  postgres:
    image: postgres:18
    # Each of Temporal's four services has pools of its own.
    command: [postgres, -c, max_connections=200]
    environment:
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?set it in .env}
      POSTGRES_PERDURE_PASSWORD: ${POSTGRES_PERDURE_PASSWORD:?set it in .env}
      POSTGRES_TEMPORAL_PASSWORD: ${POSTGRES_TEMPORAL_PASSWORD:?set it in .env}
    volumes:
      - postgres:/var/lib/postgresql
      - ./databases.sql:/docker-entrypoint-initdb.d/databases.sql:ro
    healthcheck:
      # Over TCP, which is off until the databases have been made.
      test: [CMD, pg_isready, --host=127.0.0.1, --username=postgres]
      interval: 5s
      start_period: 60s
    shm_size: 256mb
    restart: unless-stopped

  temporal-schema:
    <<: *temporal-tools
    command: [schema]
    environment:
      SQL_PASSWORD: ${POSTGRES_TEMPORAL_PASSWORD:?set it in .env}
    depends_on:
      postgres: {condition: service_healthy}

  temporal:
    image: temporalio/server:1.31.2
    environment:
      DB: postgres12
      POSTGRES_SEEDS: postgres
      POSTGRES_USER: temporal
      POSTGRES_PWD: ${POSTGRES_TEMPORAL_PASSWORD:?set it in .env}
      BIND_ON_IP: 0.0.0.0
      # Fixed at the first start.
      NUM_HISTORY_SHARDS: "16"
      DYNAMIC_CONFIG_FILE_PATH: /etc/temporal/dynamic-config.yaml
      LOG_LEVEL: warn
    volumes: ["./dynamic-config.yaml:/etc/temporal/dynamic-config.yaml:ro"]
    depends_on:
      temporal-schema: {condition: service_completed_successfully}
    restart: unless-stopped

  temporal-namespace:
    <<: *temporal-tools
    command: [namespace]
    environment:
      TEMPORAL_ADDRESS: temporal:7233
      TEMPORAL_NAMESPACE: perdure
    depends_on: [temporal]

  # It has no login, and can cancel anyone's turn.
  temporal-ui:
    image: temporalio/ui:2.49.1
    environment:
      TEMPORAL_ADDRESS: temporal:7233
      TEMPORAL_DEFAULT_NAMESPACE: perdure
    ports: ["127.0.0.1:8233:8080"]
    depends_on:
      temporal-namespace: {condition: service_completed_successfully}
    restart: unless-stopped

volumes:
  worker-1:
  worker-2:
  gateway:
  postgres:
