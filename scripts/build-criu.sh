#!/usr/bin/env bash
# usage: build-criu.sh DIR
# Builds CRIU 4.2 or later as DIR/criu, with its CUDA plugin in DIR/plugins, for the tests. Run it as root on
# Debian, whose stable releases ship a CRIU that is too old; the source comes from Debian's next release.
set -euo pipefail

destination=$(realpath -m "${1:?usage: build-criu.sh DIR}")
[ ! -x "$destination/criu" ] || exit 0
scripts=$(realpath "$(dirname "$0")")
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

apt-get -qq install -y make pkg-config protobuf-compiler protobuf-c-compiler libprotobuf-dev libprotobuf-c-dev \
    libcap-dev libnet1-dev libnl-3-dev uuid-dev >/dev/null

"$scripts/apt-from.sh" forky source --download-only --tar-only criu
mkdir source
tar -xf criu_*.orig.tar.* -C source --strip-components=1
make -C source -j"$(nproc)" criu cuda_plugin >build.log 2>&1 || { tail -n 30 build.log; exit 1; }
install -D source/plugins/cuda/cuda_plugin.so "$destination/plugins/cuda_plugin.so"
install source/criu/criu "$destination/criu"
