# Runs a coordinator and a job of three C++ workers. See docs/operations.md.
#
#   deploy/make-secrets && docker compose -f deploy/compose.yaml up

x-confined: &confined
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-worker: &worker
  <<: *confined
  image: ${IMAGES:-gradsync}-cpp-worker
  command: ["${STEPS:-3000}", "20"]
  read_only: true
  secrets: [worker-token, job-secret]
  depends_on:
    coordinator: { condition: service_healthy }

x-job: &job
  GRADSYNC_COORDINATOR: coordinator:29470
  GRADSYNC_TOKEN_FILE: /run/secrets/worker-token
  GRADSYNC_JOB: circle
  GRADSYNC_JOB_SECRET_FILE: /run/secrets/job-secret
  GRADSYNC_TIMEOUT: ${GRADSYNC_TIMEOUT:-30m}
  WORLD_SIZE: "3"

services:
  coordinator:
    <<: *confined
    image: ${IMAGES:-gradsync}-coordinator
    build: { context: .., dockerfile: deploy/Dockerfile, target: coordinator }
    restart: unless-stopped
    read_only: true
    tmpfs: [/tmp]
    ulimits:
      nofile: { soft: 20000, hard: 20000 }
    environment:
      GRADSYNC_TOKEN_FILE: /run/secrets/worker-token
      GRADSYNC_ADMIN_TOKEN_FILE: /run/secrets/admin-token
    secrets: [worker-token, admin-token]
    volumes: ["history:/var/lib/gradsync"]
    ports:
      - ${PUBLISH_ON:-127.0.0.1}:29470:29470
      - ${PUBLISH_ON:-127.0.0.1}:29471:29471
    healthcheck:
      test: [CMD, gradsyncctl, health]
      interval: 2s
      timeout: 10s
      retries: 5

  worker-0:
    <<: *worker
    build: { context: .., dockerfile: deploy/Dockerfile, target: cpp-worker }
    hostname: worker-0
    environment: { <<: *job, RANK: "0" }
  worker-1:
    <<: *worker
    pull_policy: never
    hostname: worker-1
    environment: { <<: *job, RANK: "1" }
  worker-2:
    <<: *worker
    pull_policy: never
    hostname: worker-2
    environment: { <<: *job, RANK: "2" }

  prometheus:
    <<: *confined
    profiles: [metrics]
    image: prom/prometheus:v3.5.0
    restart: unless-stopped
    secrets: [admin-token]
    volumes: ["./prometheus:/etc/prometheus:ro", "metrics:/prometheus"]
    ports: ["127.0.0.1:9090:9090"]

secrets:
  worker-token: { file: "${SECRETS:-./secrets}/worker-token" }
  admin-token: { file: "${SECRETS:-./secrets}/admin-token" }
  job-secret: { file: "${SECRETS:-./secrets}/job-secret" }

volumes:
  history:
  metrics:
