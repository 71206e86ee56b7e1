# From the repository's root: docker build -f deploy/Dockerfile .
# Debian 13 is the first whose bubblewrap is new enough, so nothing is fetched at run time.
FROM python:3.11-slim-trixie AS base

FROM base AS build
ARG EXTRAS=anthropic,feishu,otel,slack,wecom
COPY . /src
RUN python -m venv /opt/perdure \
    && /opt/perdure/bin/pip install --no-cache-dir --constraint /src/constraints.txt "/src[${EXTRAS}]"

FROM base
# Debian withdraws a version when it has a security fix, so these are not pinned.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends bubblewrap curl git tini \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --user-group --create-home perdure \
    && install --directory --owner perdure --group perdure --mode 700 /data
COPY --from=build /opt/perdure /opt/perdure
# Only the command is on the PATH, so the agent's `python` and `pip` are not Perdure's own.
RUN ln -s /opt/perdure/bin/perdure /usr/local/bin/perdure

ENV PERDURE_HOME=/data PERDURE_HOST=0.0.0.0 PERDURE_PORT=8733
USER 10001:10001
WORKDIR /home/perdure
VOLUME /data
EXPOSE 8733
# Commands and sandboxes run detached, so an init process has to reap them.
ENTRYPOINT ["tini", "--", "perdure"]
CMD ["serve"]
