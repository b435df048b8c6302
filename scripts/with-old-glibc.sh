#!/usr/bin/env bash
# usage: with-old-glibc.sh COMMAND...
# Runs cargo or maturin so that what it builds for this architecture needs glibc 2.28 at most. It needs gcc and
# micromamba, which fetches that glibc's headers and libraries into target/.
set -euo pipefail

machine=$(uname -m)
home=$(realpath -m "$(dirname "$0")/../target/old-glibc")
sysroot=$home/$machine-conda-linux-gnu/sysroot
if [ ! -x "$home/cc" ]; then
    micromamba create -q -y -p "$home" -c conda-forge "sysroot_linux-${machine/x86_64/64}=2.28"
    # Debian's gcc looks in the host's library folders before a sysroot's, and its libgcc_s wants the host's glibc.
    printf '#!/bin/sh\nexec gcc --sysroot=%q -B%q -L%q -L%q -Wl,--allow-shlib-undefined "$@"\n' \
        "$sysroot" "$sysroot/usr/lib64" "$sysroot/usr/lib64" "$sysroot/lib64" >"$home/cc"
    chmod +x "$home/cc"
fi
exec env "CC_${machine}_unknown_linux_gnu=$home/cc" "CARGO_TARGET_${machine^^}_UNKNOWN_LINUX_GNU_LINKER=$home/cc" "$@"
