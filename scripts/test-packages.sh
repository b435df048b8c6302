#!/usr/bin/env bash
# usage: with-old-glibc.sh test-packages.sh
# Installs cuwake outside the checkout from a wheel, and from a git repository that holds only the crate's files, and runs
# its benchmark there. Both are debug builds, which can share the compiled dependencies in target/.
set -euo pipefail

checkout=$(realpath "$(dirname "$0")/..")
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
export XDG_DATA_HOME=$scratch/data CUWAKE_RUNTIME_DIR=$scratch/run CUWAKE_SIM_DIR=$scratch/sim
cd "$scratch"

bench() {
    CUWAKE_SIM_CONTEXT=16MiB "$scratch/$1/bin/cuwake" bench --simulate --size 16MiB --cycles 1 >"$1.txt" 2>&1 ||
        { cat "$1.txt" && exit 1; }
    grep -q '^direct  ' "$1.txt"
    echo "installed from the $1, it runs the benchmark"
}

quick=(-q --locked --config profile.dev.package.cuwake.opt-level=0)
python3 -m venv wheel
wheel/bin/pip install -q --disable-pip-version-check maturin
(cd "$checkout" && "$scratch/wheel/bin/maturin" build "${quick[@]}" --compatibility manylinux_2_28 --out "$scratch")
wheel/bin/pip install -q --disable-pip-version-check --no-index cuwake-*manylinux_2_28*.whl
bench wheel
wheel/bin/python -c 'from importlib.metadata import entry_points as all; all(group="vllm.general_plugins")["cuwake"].load()()'
# Its Python API, with the wheel's command and none on PATH.
CUWAKE_SIM_CONTEXT=16MiB LD_LIBRARY_PATH=$(wheel/bin/cuwake lib --simulate) \
    wheel/bin/cuwake run --engine direct -- wheel/bin/python -I "$checkout/tests/programs/api.py"
# maturin checks the command, but cannot see the libraries inside it.
newest=$(objdump -T wheel/bin/cuwake "$(wheel/bin/cuwake lib)" "$(wheel/bin/cuwake lib --simulate)/libcuda.so.1" |
    grep -o 'GLIBC_[0-9.]*' | sort -V | tail -n 1)
echo "the wheel needs $newest"
printf '%s\n' "$newest" GLIBC_2.28 | sort -C -V

cargo package -q --locked --no-verify --allow-dirty --manifest-path "$checkout/Cargo.toml" --target-dir packed
mkdir source
tar -xf packed/package/cuwake-*.crate -C source --strip-components=1
git -C source init -q
git -C source add -A
git -C source -c user.name=test -c user.email= commit -q -m test
cargo install "${quick[@]}" --debug --target-dir "$checkout/target" --root "$scratch/crate" --git "file://$scratch/source"
bench crate
