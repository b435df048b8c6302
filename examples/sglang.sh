#!/usr/bin/env bash
# usage: sglang.sh MODEL [sglang.launch_server's arguments]
# Starts SGLang as the target `sglang`. Then: cuwake checkpoint sglang; cuwake restore sglang
set -euo pipefail

# By default /health runs a generation. On a checkpointed server that fails, and can arm a watchdog that kills it.
export SGLANG_ENABLE_HEALTH_ENDPOINT_GENERATION=0

# Without --sleep-on-idle the scheduler spins on a core that the copy threads could use.
exec cuwake run --name "${CUWAKE_NAME:-sglang}" -- \
    python3 -m sglang.launch_server --model-path "${1:?usage: sglang.sh MODEL [arguments]}" --sleep-on-idle "${@:2}"
