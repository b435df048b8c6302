#!/usr/bin/env bash
# usage: vllm.sh MODEL [vllm serve's arguments]
# Starts vLLM as the target `vllm`. Then: cuwake checkpoint vllm; cuwake restore vllm
#
# Set CUWAKE_POOL to a little over the weights plus the cache in use, and the first checkpoint is as fast as the rest.
set -euo pipefail

exec cuwake run --name "${CUWAKE_NAME:-vllm}" -- vllm serve "${1:?usage: vllm.sh MODEL [arguments]}" "${@:2}"
