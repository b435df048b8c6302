#!/usr/bin/env python3
"""Dumps and restores a PyTorch process with CRIU's CUDA plugin, and times the plugin's calls.

It runs once with NVIDIA's cuda-checkpoint and no shim, and once with cuwake as both. Run it as root.
"""

import argparse
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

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
    sys.exit("the program did not answer")


def measure(arguments: argparse.Namespace, launcher: list[str], command: Path, scratch: Path) -> float:
    stopwatch, calls, log = scratch / "cuda-checkpoint", scratch / "calls", scratch / "program.log"
    stopwatch.write_text(STOPWATCH.format(command=command, log=calls))
    stopwatch.chmod(0o755)

    def criu(*action: str) -> float:
        calls.write_text("")
        places = ["--images-dir", str(scratch), "--libdir", str(arguments.criu.absolute() / "plugins")]
        environment = {**os.environ, "PATH": f"{scratch}:{os.environ['PATH']}"}
        subprocess.run(
            [arguments.criu / "criu", *action, *places, "--network-lock", "skip"], env=environment, check=True
        )
        return sum(float(end) - float(start) for start, end in map(str.split, calls.read_text().splitlines()))

    with log.open("a") as output:
        python = [*launcher, sys.executable, "-c", PROGRAM, str(arguments.gib)]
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
        # Killing a restored process that holds the GPU is reported to freeze some hosts.
        subprocess.run(["cuwake", "checkpoint", str(program.pid)], check=True)
        os.kill(program.pid, signal.SIGKILL)
    if not intact:
        sys.exit("the digest differs")
    print(
        f"{'cuwake' if launcher else 'driver alone'}: GPU part {dump:.2f} + {restore:.2f} s, same digest",
        flush=True,
    )
    return dump + restore


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("criu", type=Path, help="a directory with criu and plugins/, as from build-criu.sh")
    parser.add_argument("nvidia", type=Path, help="NVIDIA's cuda-checkpoint")
    parser.add_argument("--gib", type=int, default=8, help="random data on the GPU; PyTorch adds 2 GiB")
    arguments = parser.parse_args()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("terminated"))
    with tempfile.TemporaryDirectory() as links:
        link = Path(links, "cuda-checkpoint")
        link.symlink_to(os.path.abspath(shutil.which("cuwake") or sys.exit("cuwake is not on PATH")))
        totals = []
        for launcher, command in [
            ([], arguments.nvidia),
            (["cuwake", "run", "--pool", f"{arguments.gib + 4}GiB"], link),
        ]:
            with tempfile.TemporaryDirectory() as scratch:
                totals.append(measure(arguments, launcher, command.absolute(), Path(scratch)))
    print(f"{totals[0] / totals[1]:.1f}x")


if __name__ == "__main__":
    main()
