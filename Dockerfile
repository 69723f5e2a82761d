# The image for examples/clusters/rayjob.yaml:  docker build --tag IMAGE .
# CUDA's libraries come in torch's wheels, and the driver comes from the node. This file has not been built.
FROM python:3.11-slim-bookworm

# Triton and torch.compile need a compiler, and Python's headers, which the base has. KubeRay needs bash and wget.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends bash g++ gcc wget \
    && rm -rf /var/lib/apt/lists/*

ENV PIP_NO_CACHE_DIR=1
COPY . /src
WORKDIR /src
RUN python -c "import tomllib; print(*tomllib.load(open('pyproject.toml', 'rb'))['tool']['uv']['constraint-dependencies'], sep='\n')" >pins.txt
RUN pip install --constraint pins.txt ".[cluster,vllm]" && python -m spacy download en_core_web_sm

# Some clusters mount the driver here, and leave it to the image to look.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64
RUN useradd --create-home --uid 1000 ray
USER 1000
WORKDIR /home/ray
