"""The same 71 GiB under each allocator, on the direct engine."""

import os
import subprocess
import sys

from .setup import ROOT, Setup, cuwake, expect, medians, needs_package, output_of, report, say


def measure(title: str, library: str, variables: dict[str, str]) -> float:
    """Returns the time of a warm cycle."""
    needs_package(library)
    workload = [sys.executable, str(ROOT / "scripts/figures/allocator_workload.py"), library]
    with subprocess.Popen(
        ["cuwake", "run", "--engine", "direct", "--", *workload],
        env={**os.environ, **variables},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
    ) as program:
        assert program.stdout is not None
        sums, pid = program.stdout.readline(), str(program.pid)
        try:
            reports = [(cuwake("checkpoint", pid), cuwake("restore", pid)) for _ in range(4)]
        except BaseException:
            program.kill()
            raise
        expect(program.communicate(b"\n")[0] == sums, "the sums differ")
    cycles = [(out["seconds"], back["seconds"]) for out, back in reports[1:]]
    moved = reports[-1][0]["processes"][0]
    report(f"{title}, warm", cycles)
    say(f"  {moved['direct_bytes'] / 2**30:.1f} GiB direct, {moved['zero_bytes'] / 2**30:.1f} GiB of zeros")
    return sum(medians(cycles))


def compare(setup: Setup) -> None:
    setup.needs_gpu()
    mebibytes = int(output_of("nvidia-smi", "--query-gpu=memory.total", "--format=csv,noheader,nounits"))
    plain = measure("cudaMalloc", "torch", {})
    for title, library, variables in [
        ("expandable_segments", "torch", {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}),
        ("JAX", "jax", {"XLA_PYTHON_CLIENT_MEM_FRACTION": str(71 * 1024 / mebibytes)}),
    ]:
        say(f"  {measure(title, library, variables) / plain:.2f} times as long as cudaMalloc")
