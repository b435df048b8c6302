#!/usr/bin/env bash
# Regenerates each .ptx file from the .cu file beside it. Needs nvcc but no GPU:
#   pip install nvidia-cuda-nvcc nvidia-cuda-runtime nvidia-cuda-cccl, then put nvidia/cu13/bin on PATH.
set -euo pipefail
cd "$(dirname "$0")/.."

git ls-files --cached --others --exclude-standard '*.cu' | while read -r source; do
    ptx=${source%.cu}.ptx
    # A driver refuses PTX that is labelled newer than itself or its GPU. ptxas proves that the old labels are true.
    {
        echo "// Generated from $(basename "$source") by scripts/build-ptx.sh."
        nvcc -ptx -arch=compute_75 -o /dev/stdout "$source" |
            sed -e '/^\/\//d' -e '/^\s*$/d' -e 's/^\.version .*/.version 7.0/' -e 's/^\.target .*/.target sm_60/' \
                -e 's/ \.ptr \.align [0-9]*//'
    } >"$ptx"
    ptxas -arch=sm_90 -o /dev/null "$ptx"
done
