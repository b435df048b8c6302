#!/usr/bin/env python3
"""Measures the figures in docs/benchmarks.md, and draws the README's chart.

Run it on an idle GPU with `cuwake` on PATH, and as root for the sections that use CRIU. With no section it runs them
all, which starts about 15 servers, and skips those that lack a package or a path. Stop it with SIGTERM or Ctrl-C, since
its servers would outlive a SIGKILL.
"""

import argparse
import os
import signal
import sys
import tempfile
import traceback
from collections.abc import Callable
from pathlib import Path

from figures import (
    allocators,
    benches,
    chart,
    criu_plugin,
    engines,
    front,
    idle,
    peers,
    ranks,
    short_host,
    snapshots,
)
from figures.setup import ROOT, Lacks, Setup, output_of

SECTIONS: dict[str, Callable[[Setup], None]] = {
    "bench-staged": benches.staged,
    "bench-direct": benches.direct,
    "allocators": allocators.compare,
    "weights": benches.weights,
    "calls": benches.calls,
    "endurance": benches.endurance,
    "vllm-staged": engines.vllm_staged,
    "vllm-direct": engines.vllm_direct,
    "vllm-load": engines.vllm_load,
    "vllm-short-host": short_host.vllm,
    "vllm-one-queue": engines.vllm_one_queue,
    "vllm-plain": engines.vllm_plain,
    "vllm-ranks": ranks.vllm,
    "simulated-ranks": ranks.simulated,
    "sglang": engines.sglang,
    "vllm-sleep": peers.vllm_sleep,
    "memory-saver": peers.memory_saver,
    "criu": criu_plugin.compare,
    "snapshots": snapshots.large,
    "snapshots-bare": snapshots.against_bare,
    "snapshots-sglang": snapshots.sglang,
    "serve": front.measure,
    "serve-70": front.at_70_percent,
    "idle-notebook": idle.notebook,
    "idle-vllm": idle.vllm,
    "idle-turns": idle.turns,
    "idle-cost": idle.cost,
    "rl-loop": idle.rl_loop,
    "chart": chart.draw,
}

PLACE = "--served-model-name {name} --host 127.0.0.1 --port {port} --load-format dummy"
GRAPHS = """-cc '{"mode":0,"cudagraph_mode":"FULL_DECODE_ONLY"}'"""
VLLM = f"{PLACE} --max-model-len 4096 --max-num-seqs 64 {GRAPHS}"
LLAMA = "meta-llama/Llama-3.1-8B-Instruct"


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("sections", nargs="*", metavar="SECTION", help=", ".join(SECTIONS))
    add(
        "--vllm",
        default=f"vllm serve {LLAMA} {VLLM}",
        help="a command with {name} and {port}; it gets more flags",
    )
    add("--second-vllm", default=f"vllm serve Qwen/Qwen3-8B {VLLM}", help="the other model for `serve`")
    add("--ranks-vllm", default=f"vllm serve {LLAMA} {VLLM} -tp 2", help="a tensor-parallel one")
    add("--sglang", default=f"python3 -m sglang.launch_server --model-path {LLAMA} {PLACE}")
    add("--nvidia", type=Path, metavar="FILE", help="NVIDIA's cuda-checkpoint")
    add("--criu", type=Path, metavar="DIR", help="holds criu and plugins/, as from build-criu.sh")
    add("--tests", type=Path, metavar="FILE", help="the integration tests' binary, where there is no cargo")
    add("--weights", type=Path, metavar="FILE", help="a model's .safetensors, to see how far it packs")
    add("--disk", type=Path, default=Path("/var/tmp"), metavar="DIR", help="for a store on a disk")
    add("--logs", type=Path, metavar="DIR", help="keep the servers' output and some traces there")
    add(
        "--rehearse", action="store_true", help="try this script out on the simulated driver and a toy server"
    )
    arguments = parser.parse_args()
    for name in set(arguments.sections) - set(SECTIONS):
        parser.error(f"there is no section {name}; choose from {', '.join(SECTIONS)}")
    return arguments


def rehearse(setup: Setup) -> None:
    print("SIMULATED: these are not GPU figures.")
    simulator = output_of("cuwake", "lib", "--simulate").strip()
    os.environ.update(
        LD_LIBRARY_PATH=simulator, CUWAKE_SIM_DIR=str(setup.scratch), CUWAKE_SIM_CONTEXT="16MiB"
    )
    toy = setup.compile(ROOT / "tests/programs/model.c")
    setup.vllm = setup.second_vllm = setup.ranks_vllm = setup.sglang = f"{toy} {{name}} {{port}} 16"


def main() -> None:
    arguments = parse_arguments()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("terminated"))
    failed = []
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["CUWAKE_RUNTIME_DIR"] = f"{scratch}/run"
        setup = Setup(arguments, Path(scratch))
        if setup.criu:
            os.environ["PATH"] = f"{setup.criu}:{os.environ['PATH']}"
        if setup.is_rehearsal:
            rehearse(setup)
        elif set(arguments.sections or SECTIONS) - {"chart", "simulated-ranks"}:
            print(output_of("nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"))
        for name in arguments.sections or SECTIONS:
            print(f"\n## {name}", flush=True)
            try:
                SECTIONS[name](setup)
            except Lacks as what:
                print(f"skipped: it needs {what}", flush=True)
                failed += [name] if arguments.sections else []
            except Exception:  # noqa: BLE001 - the other sections can still run
                traceback.print_exc()
                failed.append(name)
    if failed:
        sys.exit(f"failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
