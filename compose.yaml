# MODELS=~/models docker compose up --build
services:
  htserve:
    build: .
    # Other containers call it by the name of this service.
    command: --models-dir /models --hibernate-dir /data/snapshots --allow-host htserve
    ports:
      - 127.0.0.1:8000:8000
    environment:
      - HTSERVE_API_KEY
    volumes:
      - ${MODELS:?Set MODELS to the folder that holds your models}:/models:ro
      - data:/data
    shm_size: 1gb # ranks and NCCL exchange through /dev/shm, of which Docker gives 64 MiB
    stop_grace_period: 10m # it parks its conversations on the way out
    restart: unless-stopped
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: all
              capabilities: [gpu]

volumes:
  data:
