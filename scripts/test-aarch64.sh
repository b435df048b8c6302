#!/usr/bin/env bash
# usage: test-aarch64.sh [cargo test's arguments]
# Builds for aarch64 on an x86-64 host, and runs the hook and copy tests under qemu-user. Run it as root on Debian,
# with micromamba and Linux 6.7 or later.
set -euo pipefail
cd "$(dirname "$0")/.."

tools=$PWD/target/aarch64-tools
if [ ! -e "$tools/path/cc" ]; then
    apt-get -qq install -y gcc-aarch64-linux-gnu libc6-dev-arm64-cross >/dev/null
    # The oldest Rust that Cargo.toml allows.
    micromamba create -q -y -p "$tools" -c conda-forge rust=1.94 rust-std-aarch64-unknown-linux-gnu=1.94
    # From Debian 13, since the allocator's test times out on 12's. It is static, so LD_PRELOAD reaches only the guest, and
    # it is unpacked, since installing would register it for the whole host.
    (cd "$tools" && "$OLDPWD/scripts/apt-from.sh" trixie download qemu-user && dpkg -x qemu-user_*.deb qemu)
    mkdir -p "$tools/path"
    ln -s "$(command -v aarch64-linux-gnu-gcc)" "$tools/path/cc"
fi

export CARGO_TARGET_DIR=$PWD/target/aarch64 RUSTC=$tools/bin/rustc QEMU_LD_PREFIX=/usr/aarch64-linux-gnu TEST_DRIVER=sim
export CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER=aarch64-linux-gnu-gcc
# The tests compile their programs with `cc`.
export CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_RUNNER="env PATH=$tools/path:$PATH"
unfit=(
    # qemu-user has no seccomp, THP switch or memory policy.
    a_sandbox_may_hide hugetlb_is_used mremap_may_be_refused status_shows_the_measured_share the_gpu_s_numa_node
    # It ignores MADV_POPULATE_WRITE and MADV_DONTFORK.
    the_pool_is_preallocated the_pool_s_settings workers_forked_after_cuda
    # This preloads the shim into the host's own programs.
    without_cuda_there_is_no_output
)
[ $# -gt 0 ] || set -- -- shim:: common:: host_process:: cycles:: direct:: direct_gate:: "${unfit[@]/#/--skip=}"

# The tests start programs that start others, so the kernel must know the format: in a namespace of our own.
rule=':aarch64:M::\x7fELF\x02\x01\x01\x00\x00\x00\x00\x00\x00\x00\x00\x00\x02\x00\xb7\x00'
rule+=':\xff\xff\xff\xff\xff\xff\xff\x00\xff\xff\xff\xff\xff\xff\xff\xff\xfe\xff\xff\xff'
rule+=":$tools/qemu/usr/bin/qemu-aarch64:F"
# shellcheck disable=SC2016 # the inner shell expands these
exec unshare --map-root-user --mount bash -ec \
    'mount -t binfmt_misc none /proc/sys/fs/binfmt_misc; printf %s "$0" >/proc/sys/fs/binfmt_misc/register; exec "$@"' \
    "$rule" "$tools/bin/cargo" test --locked --no-fail-fast --target aarch64-unknown-linux-gnu --lib --test integration "$@"
