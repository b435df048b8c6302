"""Other ways to free a GPU. Each leaves the context on it, and drops the cache."""

import importlib
import subprocess
import sys

from .server import VLLM_FULL, Server, running
from .setup import ROOT, Cycle, Setup, expect, needs_package, report, say, seconds, stay_off


def vllm_sleep(setup: Setup) -> None:
    with running(setup, "sleeper", f"{setup.vllm} {VLLM_FULL} --enable-sleep-mode", None) as server:
        sleep_cycles(setup, server)


def sleep_cycles(setup: Setup, server: Server) -> None:
    expected = server.reference(32)

    def cycle() -> Cycle:
        out = seconds(lambda: server.open("/sleep?level=1", {}).read())
        left.add(setup.used_on_gpu())
        stay_off()
        return out, seconds(lambda: server.open("/wake_up", {}).read())

    left: set[str] = set()
    report("sleep level 1, first", [cycle()])
    report("sleep level 1, warm", [cycle() for _ in setup.times(5)])
    # Sleep has dropped the prefix cache, which changes the bits of the first answer.
    expect(server.reference(32) == expected, "the answer differs")
    say(f"left on the GPU: {', '.join(left)}")


def memory_saver(setup: Setup) -> None:
    setup.needs_gpu()
    needs_package("torch_memory_saver")
    with importlib.import_module("torch_memory_saver").configure_subprocess():
        subprocess.run([sys.executable, "-m", "figures.saver_workload"], check=True, cwd=ROOT / "scripts")
