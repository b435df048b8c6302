# The init container's image: cuwake and CRIU, to be copied into another container. docs/kubernetes.md builds it.
FROM debian:12-slim AS pack
COPY scripts/apt-from.sh scripts/build-criu.sh /src/scripts/
COPY examples/kubernetes/pack.sh /src/examples/kubernetes/
COPY target/wheels/*.whl /src/
RUN apt-get -qq update && apt-get -qq install -y gcc libc6-dev unzip xz-utils \
    && /src/examples/kubernetes/pack.sh /src/*.whl /cuwake

FROM busybox:1.37
COPY --from=pack /cuwake /cuwake
