# The trainer's image. Build it with `rlk image build`, or from a checkout:
#   docker build -f images/Dockerfile -t REGISTRY/rlk:0.1.0 .
#
# PyPI's torch brings the CUDA libraries with it, so the base needs only Python 3.11 or later.
ARG BASE=docker.io/library/python:3.11-slim-bookworm

FROM ${BASE} AS requirements
COPY pyproject.toml images/dependencies.py /tmp/
RUN cd /tmp && python3 dependencies.py > requirements.txt

FROM ${BASE}
ENV PATH=/opt/rlk/bin:$PATH PYTHONUNBUFFERED=1 PIP_DISABLE_PIP_VERSION_CHECK=1

# The dependencies have a layer of their own, which only a change to them or to their pins rebuilds.
COPY --from=requirements /tmp/requirements.txt /tmp/
COPY constraints.txt /tmp/
RUN python3 -m venv /opt/rlk \
 && pip install --no-cache-dir -c /tmp/constraints.txt -r /tmp/requirements.txt \
 && useradd --uid 1000 --create-home rlk

COPY . /tmp/source
RUN pip install --no-cache-dir --no-deps --no-build-isolation /tmp/source

USER 1000
WORKDIR /tmp
CMD ["rlk", "--help"]
