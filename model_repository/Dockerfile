# Build from the project's root: docker build -f model_repository/Dockerfile -t abn-serve:0.2.0 .
FROM nvcr.io/nvidia/tritonserver:26.07-py3
# That image's own release. Triton loads only plans that the same release built, so the build stops if they differ.
ARG TENSORRT_VERSION=11.1.0.106

RUN apt-get update \
 && apt-get install -y --no-install-recommends python3-venv \
 && rm -rf /var/lib/apt/lists/*

# In an environment of its own, so that the Python backend keeps the image's NumPy.
COPY model_repository/requirements.txt /tmp/requirements.txt
RUN test "${TRT_VERSION%%+*}" = "$TENSORRT_VERSION" \
 && python3 -m venv /opt/abn \
 && /opt/abn/bin/pip install --no-cache-dir -r /tmp/requirements.txt "cuda-bindings==13.*" "tensorrt-cu13==$TENSORRT_VERSION"

COPY . /tmp/source
RUN /opt/abn/bin/pip install --no-cache-dir --no-deps /tmp/source \
 && install -m 755 /tmp/source/model_repository/entrypoint.sh /usr/local/bin/abn-entrypoint \
 && ln -s /opt/abn/bin/abn-serve /opt/abn/bin/abn-client /usr/local/bin/ \
 && install -d -o 1000 -g 1000 /cache \
 && rm -r /tmp/source

# The image's own triton-server user. The repository is mounted read-only, so plans go to /cache.
USER 1000:1000
ENV ABN_CACHE=/cache HOME=/cache
VOLUME /cache
EXPOSE 8000 8001 8002 8080
HEALTHCHECK --start-period=30m CMD ["python3", "-c", "import urllib.request; urllib.request.urlopen('http://127.0.0.1:8000/v2/health/ready', timeout=5)"]
# NVIDIA's script comes first, as it sets up the libraries that let this CUDA run on an older driver.
ENTRYPOINT ["/opt/nvidia/nvidia_entrypoint.sh", "abn-entrypoint"]
