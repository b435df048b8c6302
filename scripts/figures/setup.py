"""What the sections share: the options, and ways to run and time things."""

import argparse
import importlib.util
import json
import os
import shutil
import statistics
import subprocess
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[2]
Cycle = tuple[float, float]


class Lacks(Exception):
    """A section cannot run here."""


class Setup:
    def __init__(self, arguments: argparse.Namespace, scratch: Path) -> None:
        self.vllm: str = arguments.vllm
        self.second_vllm: str = arguments.second_vllm
        self.ranks_vllm: str = arguments.ranks_vllm
        self.sglang: str = arguments.sglang
        self.nvidia: Path | None = arguments.nvidia and arguments.nvidia.absolute()
        self.criu: Path | None = arguments.criu and arguments.criu.absolute()
        self.tests: Path | None = arguments.tests and arguments.tests.absolute()
        self.weights: Path | None = arguments.weights and arguments.weights.absolute()
        self.disk: Path = arguments.disk
        self.logs: Path = (arguments.logs or scratch).absolute()
        self.is_rehearsal: bool = arguments.rehearse
        self.scratch = scratch
        self.logs.mkdir(parents=True, exist_ok=True)

    def times(self, count: int) -> range:
        return range(min(count, 2) if self.is_rehearsal else count)

    def needs_gpu(self) -> None:
        if self.is_rehearsal:
            raise Lacks("a real GPU")

    def compile(self, source: Path) -> str:
        program = str(self.scratch / source.stem)
        kernels = f'-DKERNELS="{ROOT}/tests/programs/kernels.ptx"'
        search = [f"-L{folder}" for folder in os.environ.get("LD_LIBRARY_PATH", "").split(":") if folder]
        output_of("cc", "-O2", "-pthread", kernels, str(source), "-o", program, *search, "-l:libcuda.so.1")
        return program

    def used_on_gpu(self) -> str:
        return "unknown" if self.is_rehearsal else used_on_real_gpu()


def used_on_real_gpu() -> str:
    return output_of("nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader").strip()


def needs_package(name: str) -> None:
    if importlib.util.find_spec(name) is None:
        raise Lacks(f"`pip install {name}`")


def output_of(*command: str) -> str:
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def cuwake_path() -> str:
    return os.path.abspath(shutil.which("cuwake") or "cuwake")


def cuwake(*arguments: str) -> Any:
    return json.loads(output_of("cuwake", *arguments, "--json"))


def seconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def medians(rounds: Sequence[Sequence[float]]) -> list[float]:
    """One for each figure that a round gives."""
    return [statistics.median(figures) for figures in zip(*rounds, strict=True)]


def expect(is_so: bool, otherwise: str) -> None:
    if not is_so:
        raise RuntimeError(otherwise)


def say(text: str) -> None:
    print(text, flush=True)


def report(title: str, cycles: list[Cycle], baseline: Cycle | None = None) -> None:
    out, back = medians(cycles)
    count = f" (median of {len(cycles)})" if len(cycles) > 1 else ""
    ratio = f", {sum(baseline) / (out + back):.1f}x" if baseline else ""
    say(f"{title}{count}: {out:.3f} + {back:.3f} s{ratio}")


@contextmanager
def helper_running() -> Iterator[None]:
    with subprocess.Popen(["cuwake", "helper"], stderr=subprocess.PIPE) as helper:
        try:
            expect(helper.stderr is not None and b"helping" in helper.stderr.readline(), "the helper failed")
            yield
        finally:
            helper.kill()


def stay_off() -> None:
    """The driver clears freed memory for about 0.2 s, and a wake within that time would wait for it."""
    time.sleep(0.5)
