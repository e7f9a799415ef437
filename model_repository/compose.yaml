name: abn-serve

services:
  triton:
    build:
      context: ..
      dockerfile: model_repository/Dockerfile
    image: abn-serve:0.2.0
    ports:
      - 127.0.0.1:8000:8000 # HTTP
      - 127.0.0.1:8001:8001 # gRPC
      - 127.0.0.1:8002:8002 # metrics
    volumes:
      - ..:/project:ro # not the repository itself: an export replaces that folder, and a mount would keep the old one
      - plans:/cache
    environment:
      ABN_REPOSITORY: /project/model_repository
    shm_size: 1gb # the Python backend passes tensors through it
    init: true
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    stop_grace_period: 15s
    restart: unless-stopped
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: 1
              capabilities: [gpu]

  api:
    profiles: [api]
    image: abn-serve:0.2.0
    pull_policy: never
    entrypoint: [abn-client, api, --url, "triton:8001", --host, 0.0.0.0]
    environment: [ABN_API_TOKEN] # it does not start without one
    ports:
      - 127.0.0.1:8080:8080
    depends_on:
      triton: {condition: service_healthy}
    healthcheck:
      test: [CMD, python3, -c, "import urllib.request; urllib.request.urlopen('http://127.0.0.1:8080/ready', timeout=5)"]
    init: true
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    stop_grace_period: 30s
    restart: unless-stopped

volumes:
  plans:
