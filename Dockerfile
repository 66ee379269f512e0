# The image that configs/kuberay.yaml names: `docker build -t cownose:0.1.0 .`
# It serves on CPUs and on NVIDIA GPUs. torch's wheel brings CUDA's libraries, and the host gives the driver.
FROM python:3.11-slim

# Triton compiles its launchers with gcc, and KubeRay's probes run wget.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev wget \
    && rm -rf /var/lib/apt/lists/*

COPY . /src
RUN pip install --no-cache-dir --constraint /src/constraints.txt /src

RUN useradd --create-home --uid 1000 cownose
USER 1000
WORKDIR /home/cownose
# Without this file, a Ray head asks cloud metadata services where it runs.
RUN echo '{}' >ray_bootstrap_config.yaml
ENV HF_HUB_DISABLE_TELEMETRY=1 \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    RAY_USAGE_STATS_ENABLED=0 \
    RAY_USAGE_STATS_REPORT_URL=disabled

EXPOSE 8000
CMD ["cownose", "--help"]
