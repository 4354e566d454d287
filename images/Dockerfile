# The trainer's image. Build it with `rlk image build`, or from a checkout:
#   docker build -f images/Dockerfile -t REGISTRY/rlk:0.1.0 .
#
# PyPI's torch brings the CUDA 13 libraries with it, so the base needs only Python 3.11 or later,
# and a node only NVIDIA's driver 580 or later.
ARG BASE=docker.io/library/python:3.11-slim-bookworm

FROM ${BASE} AS requirements
# The extras to install, with commas between them. Besides those of the package, there is `vllm`.
ARG EXTRAS=all
COPY pyproject.toml images/dependencies.py /tmp/
RUN cd /tmp && python3 dependencies.py "$EXTRAS" > requirements.txt && python3 dependencies.py "$EXTRAS" --vllm > vllm.txt

FROM ${BASE}
# GKE mounts the driver in /usr/local/nvidia, and does not tell the loader.
ENV PATH=/opt/rlk/bin:$PATH:/usr/local/nvidia/bin \
    LD_LIBRARY_PATH=${LD_LIBRARY_PATH:+$LD_LIBRARY_PATH:}/usr/local/nvidia/lib64 \
    TRITON_CACHE_DIR=/tmp/triton PYTHONUNBUFFERED=1 PIP_DISABLE_PIP_VERSION_CHECK=1

COPY images/system-packages.sh /tmp/
RUN sh /tmp/system-packages.sh

# The dependencies have a layer of their own, which only a change to them or to their pins rebuilds.
# vLLM pins another torch, so it has an environment of its own.
COPY --from=requirements /tmp/requirements.txt /tmp/vllm.txt /tmp/
COPY constraints.txt /tmp/
RUN python3 -m venv /opt/rlk \
 && pip install --no-cache-dir -c /tmp/constraints.txt -r /tmp/requirements.txt \
 && if [ -s /tmp/vllm.txt ]; then \
      python3 -m venv /opt/vllm \
      && /opt/vllm/bin/pip install --no-cache-dir -r /tmp/vllm.txt \
      && ln -s /opt/vllm/bin/vllm /opt/rlk/bin/vllm; \
    fi \
 && useradd --uid 1000 --create-home rlk

COPY . /tmp/source
RUN pip install --no-cache-dir --no-deps --no-build-isolation /tmp/source

USER 1000
WORKDIR /tmp
CMD ["rlk", "--help"]
