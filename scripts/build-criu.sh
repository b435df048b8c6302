#!/usr/bin/env bash
# usage: build-criu.sh DIR
# Builds CRIU 4.2 or later as DIR/criu, with its CUDA plugin in DIR/plugins, for the tests. Run it as root on
# Debian, whose stable releases ship a CRIU that is too old; the source comes from Debian's next release.
set -euo pipefail

destination=$(realpath -m "${1:?usage: build-criu.sh DIR}")
[ ! -x "$destination/criu" ] || exit 0
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

apt-get -qq install -y make pkg-config protobuf-compiler protobuf-c-compiler libprotobuf-dev libprotobuf-c-dev \
    libcap-dev libnet1-dev libnl-3-dev uuid-dev >/dev/null

# A private apt state, so that the host's own sources stay as they are.
# shellcheck disable=SC2016 # apt expands this, not the shell
archive=$(apt-get indextargets --format '$(REPO_URI)' 'Label: Debian' | sed -n 1p)
mkdir -p state/partial none source
cat >next.list <<LIST
deb-src [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] $archive forky main
LIST
cat >apt.conf <<CONF
Dir::Etc::SourceList "$scratch/next.list";
Dir::Etc::SourceParts "$scratch/none";
Dir::State::Lists "$scratch/state";
Dir::Cache "$scratch";
APT::Sandbox::User "root";
CONF
apt-get -qq -c apt.conf update
apt-get -qq -c apt.conf source --download-only --tar-only criu

tar -xf criu_*.orig.tar.* -C source --strip-components=1
make -C source -j"$(nproc)" criu cuda_plugin >build.log 2>&1 || { tail -n 30 build.log; exit 1; }
install -D source/plugins/cuda/cuda_plugin.so "$destination/plugins/cuda_plugin.so"
install source/criu/criu "$destination/criu"
