"""The figures that need no server."""

import shutil
import subprocess

from .setup import ROOT, Lacks, Setup, say


def bench(setup: Setup, flags: str, before: str = "") -> None:
    command = f"{before} cuwake bench {flags}".strip()
    say(f"$ {command}")
    small = command.replace("GiB", "MiB") + ("" if "--size" in flags else " --size 16MiB --cache 56MiB")
    subprocess.run((small if setup.is_rehearsal else command).split(), check=True)


def staged(setup: Setup) -> None:
    bench(setup, "--size 16GiB --only driver,crew,preallocated,direct --cycles 2")
    bench(setup, "--size 8GiB --only pool,crew --cycles 1", before="taskset -c 0,1")


def direct(setup: Setup) -> None:
    bench(setup, "--workload server --only driver,direct,direct-preallocated --cycles 1")
    bench(setup, "--workload server --only crew --cycles 1")
    for before in ("", "env CUDA_DEVICE_MAX_CONNECTIONS=1"):
        bench(setup, "--size 1GiB --only direct", before)


def calls(setup: Setup) -> None:
    program = setup.compile(ROOT / "scripts/figures/time-calls.c")
    for title, shim in [("no shim", []), ("the open gate", ["cuwake", "run", "--engine", "direct", "--"])]:
        print(f"{title}: ", end="", flush=True)
        subprocess.run([*shim, program], check=True)


def endurance(setup: Setup) -> None:
    setup.needs_gpu()
    if not shutil.which("cargo"):
        raise Lacks("cargo")
    command = ["env", "TEST_DRIVER=real", "cargo", "test", "endurance", "--", "--nocapture"]
    subprocess.run(command, check=True, cwd=ROOT)
