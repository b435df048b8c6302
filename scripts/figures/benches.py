"""The figures that need no server."""

import os
import shlex
import shutil
import subprocess

from .setup import ROOT, Lacks, Setup, cuwake, cuwake_path, expect, say

BLOCK = 2 << 20


def bench(setup: Setup, flags: str, before: str = "", trace: str = "") -> None:
    command = f"{before} cuwake bench {flags}".strip()
    tracing = ["--trace", str(setup.logs / trace)] if trace else []
    say(f"$ {shlex.join([*command.split(), *tracing])}")
    small = command.replace("GiB", "MiB") + ("" if "--size" in flags else " --size 16MiB --cache 56MiB")
    subprocess.run([*(small if setup.is_rehearsal else command).split(), *tracing], check=True)


def staged(setup: Setup) -> None:
    bench(setup, "--size 16GiB --only driver,threads,preallocated,direct --cycles 2")
    bench(setup, "--size 16GiB --only preallocated,direct --cycles 3", trace="bench-16GiB.json")
    bench(setup, "--size 16GiB --only preallocated,direct-preallocated --cycles 2")
    bench(setup, "--size 8GiB --only pool,threads --cycles 1", before="taskset -c 0,1")


def direct(setup: Setup) -> None:
    bench(setup, "--workload server --only driver,direct,direct-preallocated --cycles 1")
    bench(setup, "--workload server --only threads --cycles 1")
    bench(setup, "--workload server --bf16 --only direct,keep-context")
    bench(setup, "--workload server --bf16 --only keep-context", before="taskset -c 0,1")
    for before in ("", "env CUDA_DEVICE_MAX_CONNECTIONS=1"):
        bench(setup, "--size 1GiB --only direct", before)


def weights(setup: Setup) -> None:
    """The simulated driver packs to the same bytes as a GPU."""
    if setup.weights is None:
        raise Lacks("--weights")
    words = ["cuwake", "run", "--engine", "direct", "--", setup.compile(ROOT / "tests/programs/subject.c")]
    with subprocess.Popen(words, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as program:

        def ask(request: str) -> str:
            assert program.stdout is not None
            print(request, file=program.stdin, flush=True)
            return str(program.stdout.readline()).strip()

        ask("context 0")
        ask(f"upload {setup.weights}")
        saved = cuwake("checkpoint", str(program.pid))["processes"][0]["saved_by_packing_bytes"]
        cuwake("restore", str(program.pid))
        expect(ask(f"compare {setup.weights}") == "0", "some bytes came back wrong")
    blocks = -(-setup.weights.stat().st_size // BLOCK) * BLOCK
    say(f"{blocks / 2**20:.0f} MiB packed to {(blocks - saved) / setup.weights.stat().st_size:.4f}")


def calls(setup: Setup) -> None:
    program = setup.compile(ROOT / "scripts/figures/time-calls.c")
    for title, shim in [("no shim", []), ("the open gate", ["cuwake", "run", "--engine", "direct", "--"])]:
        print(f"{title}: ", end="", flush=True)
        subprocess.run([*shim, program], check=True)


def endurance(setup: Setup) -> None:
    variables = {**os.environ, "TEST_DRIVER": "sim" if setup.is_rehearsal else "real"}
    if setup.tests:
        runner = [str(setup.tests)]
        variables["TEST_CUWAKE"] = cuwake_path()
    elif shutil.which("cargo") and not setup.is_rehearsal:
        runner = ["cargo", "test", "--test", "integration", "--"]
    else:
        raise Lacks("--tests, or cargo and a real GPU")
    subprocess.run([*runner, "endurance", "--nocapture"], check=True, cwd=ROOT, env=variables)
