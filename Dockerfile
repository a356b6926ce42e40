# 12.6 runs on older drivers. GPUs from Blackwell on need --build-arg CUDA=13.0.
ARG CUDA=12.6
FROM pytorch/pytorch:2.14.1-cuda${CUDA}-cudnn9-runtime

# The image's PyTorch is installed in the system's Python, which pip otherwise refuses to change.
ENV PYTHONUNBUFFERED=1 PIP_BREAK_SYSTEM_PACKAGES=1

# torch.compile and Triton need a compiler.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends g++ \
    && rm -rf /var/lib/apt/lists/*

WORKDIR /opt/deepinv
COPY pyproject.toml README.md LICENSE train.py ./
COPY benchmarks benchmarks
COPY conf conf
COPY deepinv deepinv
COPY scripts scripts
COPY tests tests
RUN python -m pip install --no-cache-dir ".[models,onnx,test]" \
    && useradd --create-home --uid 10001 deepinv \
    && install -d -o deepinv /home/deepinv/outputs

USER 10001
WORKDIR /home/deepinv
CMD ["torchrun", "--standalone", "--nproc_per_node=gpu", "-m", "deepinv"]
