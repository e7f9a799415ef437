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
      - .:/models:ro
      - plans:/cache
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

volumes:
  plans:
