#!/usr/bin/env bash
# usage: pack.sh WHEEL DIR
# Puts cuwake and CRIU in DIR/bin, in a form that runs in any image with glibc 2.28 or later. Run it as root on Debian.
set -euo pipefail

wheel=${1:?usage: pack.sh WHEEL DIR}
pack=${2:?usage: pack.sh WHEEL DIR}
mkdir -p "$pack/bin"
unzip -qjo "$wheel" '*/scripts/cuwake' -d "$pack/bin"
"$(dirname "$0")/../../scripts/build-criu.sh" "$pack/criu"

# CRIU takes its libraries and its loader along, since the other image's may be older or missing.
ldd "$pack/criu/criu" | grep -o '/[^ ]*' | xargs cp -L -t "$pack/criu"
cat >"$pack/bin/criu" <<'WRAPPER'
#!/bin/sh
home=$(dirname "$0")/../criu
exec "$home"/ld-linux*.so.* --library-path "$home" "$home/criu" "$@"
WRAPPER
chmod +x "$pack/bin/cuwake" "$pack/bin/criu"
