# One image for replicas, the init container and the router. From the repository's root:
#   docker build -f deploy/Dockerfile -t manylora:0.1.0 .
FROM python:3.12-slim

# PyTorch's wheels bring CUDA with them. Triton needs a C compiler at run time, for its kernel launchers.
RUN apt-get update \
    && apt-get install -y --no-install-recommends gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/*

COPY pyproject.toml README.md LICENSE /opt/manylora/
COPY src /opt/manylora/src
RUN pip install --no-cache-dir "/opt/manylora[gateway,otel,postgres,s3]"

RUN useradd --uid 10001 --create-home manylora && install -d -o manylora /cache /state
USER 10001
ENV HF_HOME=/cache/huggingface \
    MANYLORA_CACHE_DIR=/cache/manylora \
    XDG_STATE_HOME=/state \
    TRITON_CACHE_DIR=/cache/triton \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility
# GKE mounts the driver here, and leaves finding it to the image.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64 \
    PATH=$PATH:/usr/local/nvidia/bin

EXPOSE 8000
ENTRYPOINT ["manylora"]
CMD ["--help"]
