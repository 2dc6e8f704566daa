# Building TF Serving's image needs a registry, so `facetrec serve` replaces it.
services:
  pipeline: {image: facetrec, pull_policy: never}
  shop: {image: facetrec, pull_policy: never}
  serving:
    image: facetrec
    pull_policy: never
    command: [serve, facetrec.yaml, --host=0.0.0.0]
    environment: {HOME: /tmp}
    tmpfs: [/tmp]
    volumes: ["${SHOP}:/shop:ro"]
