"""A PyTorch process through CRIU's CUDA plugin: once with NVIDIA's command and no shim, and once with cuwake as both."""

import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from .server import end_restored
from .setup import Cycle, Lacks, Setup, cuwake_path, expect, needs_package, report

# Of random data. PyTorch adds 2.
GIB = 8

PROGRAM = """
import signal, sys, torch
blocks = [torch.randint(2**62, (2**27,), device="cuda") for _ in range(int(sys.argv[1]))]
weights = torch.arange(2**27, device="cuda") * 2 + 1
def digest(*_): print([(block * weights).sum().item() for block in blocks], flush=True)
signal.signal(signal.SIGUSR1, digest)
digest()
while True: signal.pause()
"""

STOPWATCH = """#!/bin/bash
started=$EPOCHREALTIME
"{command}" "$@"
code=$?
echo "$started $EPOCHREALTIME" >>"{log}"
exit $code
"""


def line_of(log: Path, number: int) -> str:
    for _ in range(1200):
        if len(lines := log.read_text().split("\n")) > number:
            return lines[number - 1]
        time.sleep(0.1)
    raise RuntimeError("the program did not answer")


def measure(criu_dir: Path, launcher: list[str], command: Path, scratch: Path, images: str) -> Cycle:
    stopwatch, calls, log = scratch / "cuda-checkpoint", scratch / "calls", scratch / "program.log"
    stopwatch.write_text(STOPWATCH.format(command=command, log=calls))
    stopwatch.chmod(0o755)

    def criu(*action: str) -> float:
        calls.write_text("")
        places = ["--images-dir", images, "--libdir", str(criu_dir / "plugins")]
        environment = {**os.environ, "PATH": f"{scratch}:{os.environ['PATH']}"}
        subprocess.run(
            [criu_dir / "criu", *action, *places, "--network-lock", "skip"], env=environment, check=True
        )
        return sum(float(end) - float(start) for start, end in map(str.split, calls.read_text().splitlines()))

    with log.open("a") as output:
        python = [*launcher, sys.executable, "-c", PROGRAM, str(GIB)]
        program = subprocess.Popen(
            python, stdin=subprocess.DEVNULL, stdout=output, stderr=subprocess.DEVNULL, start_new_session=True
        )
    try:
        before = line_of(log, 1)
        time.sleep(3)  # for the pool to be preallocated
        dump = criu("dump", "--tree", str(program.pid))
        program.wait()
        restore = criu("restore", "--restore-detached")
        os.kill(program.pid, signal.SIGUSR1)
        intact = line_of(log, 2) == before
    finally:
        end_restored(program.pid)
    expect(intact, "the digest differs")
    return dump, restore


def compare(setup: Setup) -> None:
    setup.needs_gpu()
    needs_package("torch")
    if not setup.criu or not setup.nvidia:
        raise Lacks("--criu, --nvidia and root")
    link = Path(tempfile.mkdtemp(dir=setup.scratch), "cuda-checkpoint")
    link.symlink_to(cuwake_path())
    baseline = None
    ways = [
        ("driver alone", [], setup.nvidia),
        ("cuwake", ["cuwake", "run", "--pool", f"{GIB + 4}GiB"], link),
    ]
    for title, launcher, command in ways:
        with tempfile.TemporaryDirectory() as scratch, tempfile.TemporaryDirectory(dir="/dev/shm") as images:
            cycle = measure(setup.criu, launcher, command, Path(scratch), images)
        report(f"{title}, the plugin's calls", [cycle], baseline)
        baseline = cycle
