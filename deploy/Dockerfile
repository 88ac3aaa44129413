# From the top of a clone:
#   docker build -f deploy/Dockerfile -t pulsecast:0.3.0 .
# For an engine that attaches to a node, add it to that engine's image:
#   docker build -f deploy/Dockerfile -t vllm-with-pulsecast:0.3.0 --build-arg BASE=YOUR_VLLM_IMAGE .
ARG BASE=python:3.13-slim
FROM ${BASE}

ENV PIP_NO_CACHE_DIR=1 NUMBA_CACHE_DIR=/var/cache/pulsecast
COPY . /tmp/pulsecast
# The list of needs is meant to be split into words.
# hadolint ignore=SC2046,DL3013
RUN python3 -m pip install --no-deps /tmp/pulsecast libp2p==0.8.1 \
    && python3 -m pip install --no-warn-conflicts $(python3 -m pulsecast.cli.needs mirror) \
    && rm -rf /tmp/pulsecast \
    && useradd --no-log-init --create-home --uid 10001 pulsecast \
    && install -d -o pulsecast /state /var/cache/pulsecast

USER 10001
# Compiles the kernels. On another kind of CPU, a node compiles them again while it joins.
RUN python3 -m pulsecast.codec
EXPOSE 4100 9100
ENTRYPOINT ["pulsecast"]
CMD ["--help"]
