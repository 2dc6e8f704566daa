# SHOP is the absolute path of the directory that holds facetrec.yaml and its files.
# Docker would make a missing directory as root, where the pipeline couldn't write, so each mount refuses one.
x-shop: &shop
  type: bind
  source: ${SHOP:?name the shop's directory}
  target: /shop
  bind: {create_host_path: false}

services:
  pipeline:
    build: {context: .., target: pipeline}
    profiles: [pipeline]
    user: ${OWNER:-10001}
    environment: {HOME: /tmp}
    command: [run, facetrec.yaml]
    volumes: [*shop]

  # It can start once the pipeline has pushed a model.
  serving:
    build: {context: .., target: serving}
    restart: unless-stopped
    user: ${OWNER:-10001}
    read_only: true
    ports: ["127.0.0.1:8500:8500", "127.0.0.1:8501:8501"]
    volumes:
      - type: bind
        source: ${SHOP:?name the shop's directory}/runs/serving
        target: /models
        read_only: true
        bind: {create_host_path: false}

  # It refuses to start without the key.
  shop:
    build: {context: .., target: pipeline}
    restart: unless-stopped
    depends_on: [serving]
    user: ${OWNER:-10001}
    environment: {HOME: /tmp, FACETREC_API_KEY: "${FACETREC_API_KEY:-}"}
    command: [serve, facetrec.yaml, --host=0.0.0.0, --shop-port=8080, "--model-url=http://serving:8501"]
    ports: ["127.0.0.1:8080:8080"]
    volumes: [*shop]
