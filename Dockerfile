# Targets: pipeline (the default), worker and serving. docs/deployment.md has the commands.

FROM debian:13-slim AS base
# "gpu" adds CUDA's libraries; the driver comes from the host.
ARG EXTRAS=""
# GKE mounts the driver there, and leaves the library path to the image.
ENV PATH=/opt/facetrec/bin:$PATH LD_LIBRARY_PATH=/usr/local/nvidia/lib64 TF_USE_LEGACY_KERAS=1 LANG=C.UTF-8
# The libraries come before the code, so that a change to the code doesn't install them again.
COPY setup.py requirements/py313.txt /src/
RUN apt-get update \
    && apt-get install -y --no-install-recommends ca-certificates python3-venv libpython3.13 python3-dev g++ \
    && python3 -m venv /opt/facetrec \
    && pip install --no-cache-dir uv \
    && cd /src && touch README.md && mkdir facetrec \
    && uv pip install --no-cache --python /opt/facetrec/bin/python --compile-bytecode --constraints py313.txt \
        --requirements setup.py --extra "s3${EXTRAS:+,$EXTRAS}" \
    && pip uninstall -y uv \
    && apt-get purge -y --auto-remove python3-dev g++ \
    && rm -rf /src /var/lib/apt/lists/*
COPY . /src
RUN pip install --no-cache-dir --no-deps /src \
    && useradd --uid 10001 --create-home facetrec \
    && install -d -o facetrec /shop
WORKDIR /shop
USER 10001

# The pipeline image with Beam's boot loader, for Dataflow, Flink and Spark. The tag is the lock file's Beam.
FROM base AS worker
COPY --from=apache/beam_python3.13_sdk:2.79.0 /opt/apache/beam /opt/apache/beam
ENV RUN_PYTHON_SDK_IN_DEFAULT_ENVIRONMENT=1
# As in Beam's own image: the boot loader writes to a directory that Dataflow mounts from the host.
USER root
ENTRYPOINT ["/opt/apache/beam/boot"]

# No older than the TensorFlow that trains the models.
FROM tensorflow/serving:2.21.0 AS serving
COPY deploy/*.config /etc/facetrec/
USER 10001
EXPOSE 8500 8501
ENTRYPOINT ["tensorflow_model_server", "--port=8500", "--rest_api_port=8501", \
    "--monitoring_config_file=/etc/facetrec/monitoring.config", \
    "--tensorflow_session_config_file=/etc/facetrec/session.config", \
    "--num_load_threads=4", "--load_retry_interval_micros=10000000", "--max_num_load_retries=60"]
# The pipeline writes this file, and moves the labels `stable` and `canary` in it.
CMD ["--model_config_file=/models/models.config", "--model_config_file_poll_wait_seconds=5", \
    "--allow_version_labels_for_unavailable_models=true"]

# Runs, and the shop API.
FROM base AS pipeline
EXPOSE 8080
ENTRYPOINT ["facetrec"]
CMD ["--help"]
