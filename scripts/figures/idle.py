"""Programs that leave the GPU by themselves, or through the Python API."""

import json
import shlex
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

from .front import spread
from .server import PORT, VLLM_SMALL, Server, end, environment, running, tree
from .setup import ROOT, Setup, cuwake, expect, medians, needs_package, say, seconds, stay_off

WORKLOAD = [sys.executable, "-m", "figures.idle_workload"]
MODEL = (
    "import os, torch; torch.manual_seed(0); x = torch.randn(1, 8192, device='cuda', dtype=torch.bfloat16); "
    "layers = [torch.nn.Linear(8192, 8192, device='cuda', dtype=torch.bfloat16) for _ in range(120)]; print(os.getpid())"
)
THROUGH_NVML = "import ctypes; print(ctypes.CDLL('libnvidia-ml.so.1').nvmlInit_v2())"
CELL = "print(sum(layer(x).double().square().sum().item() for layer in layers))"


@contextmanager
def asking(words: list[str], **variables: str) -> Iterator[tuple[int, Callable[[str], str]]]:
    """A program's pid, and a function that sends it a line and returns its answer."""
    pipe = subprocess.PIPE
    with subprocess.Popen(
        words, stdin=pipe, stdout=pipe, text=True, env=environment() | variables
    ) as process:

        def ask(line: str) -> str:
            assert process.stdin and process.stdout
            print(line, file=process.stdin, flush=True)
            return str(process.stdout.readline()).strip()

        try:
            yield process.pid, ask
        finally:
            end(process.pid)


def with_idle(limit: str, *words: str) -> list[str]:
    return ["cuwake", "run", "--idle", limit, "--", *words]


def has_left(pid: int) -> bool:
    processes = [it for it in cuwake("status", str(pid))["processes"] if it["gpus"]]
    return all(it["wakes_by_itself"] and it["state"] == "checkpointed" for it in processes)


def wait_until_left(pid: int) -> None:
    deadline = time.monotonic() + 20
    while not has_left(pid):
        expect(time.monotonic() < deadline, "it has not left the GPU")
        time.sleep(0.1)
    stay_off()


def cpu_nanoseconds(pid: int, threads: str) -> int:
    tasks = [task for each in tree(pid) for task in Path(f"/proc/{each}/task").iterdir()]
    chosen = [task for task in tasks if (task / "comm").read_text().startswith(threads)]
    return sum(int((task / "schedstat").read_text().split()[0]) for task in chosen)


def notebook(setup: Setup) -> None:
    setup.needs_gpu()
    needs_package("ipykernel")
    kernel = setup.scratch / "kernels/cuwake/kernel.json"
    kernel.parent.mkdir(parents=True, exist_ok=True)
    kernel.write_text((ROOT / "examples/kernel.json").read_text().replace("2m", "1s"))
    words = [sys.executable, str(ROOT / "tests/programs/notebook.py")]
    with asking(words, JUPYTER_PATH=str(setup.scratch)) as (_, run):
        pid, expected = int(run(MODEL)), run(CELL)

        def cell() -> None:
            expect(run(CELL) == expected, "the result differs")

        usual, late = min(seconds(cell) for _ in range(3)), []
        for _ in range(5):
            wait_until_left(pid)
            late.append(seconds(cell) - usual)
        wait_until_left(pid)
        before = [cpu_nanoseconds(pid, threads) for threads in ("cuwake", "")]
        time.sleep(2)
        shim, whole = (
            cpu_nanoseconds(pid, threads) - start
            for threads, start in zip(("cuwake", ""), before, strict=True)
        )
        say(f"a cell of {usual:.3f} s is late by {spread(late)}; left on the GPU: {setup.used_on_gpu()}")
        expect(run(THROUGH_NVML) == "0", "NVML has failed")
        say(f"CPU in 2 s off the GPU: {shim} ns in the shim's threads, {whole} ns in all")


def cost(setup: Setup) -> None:
    setup.needs_gpu()
    kinds = [with_idle("2s"), ["cuwake", "run", "--engine", "direct", "--"]]
    with ExitStack() as stack:
        # Two processes of one kind differ by more than the kinds do.
        programs = [stack.enter_context(asking([*kind, *WORKLOAD, "launches"])) for kind in kinds * 4]
        times = medians([[float(ask("")) for _, ask in programs] for _ in range(11)])
        for title, each in (("with --idle", times[::2]), ("without", times[1::2])):
            say(
                f"10,000 small kernels {title}: {statistics.mean(each):.4f} s, {min(each):.4f} to {max(each):.4f}"
            )
        pid = programs[0][0]
        wait_until_left(pid)
        cycles = cuwake("status", str(pid))["processes"][0]["last_cycle"]["number"]
        time.sleep(1.5)
        stays = has_left(pid) and cuwake("status", str(pid))["processes"][0]["last_cycle"]["number"] == cycles
        expect(stays, "a thread that polls has woken it")
        say("it stays off the GPU while a thread polls an event")


def turns(setup: Setup) -> None:
    setup.needs_gpu()
    with asking([*WORKLOAD, "turns"]) as (_, alone):
        expected = json.loads(alone("25"))
    words = with_idle("1h", *WORKLOAD, "turns")
    with asking(words) as (_, first), asking(words) as (_, second):

        def turn(ask: Callable[[str], str], loss: float) -> None:
            expect(json.loads(ask("1")) == [loss], "a loss differs")

        times = [seconds(partial(turn, ask, loss)) for loss in expected for ask in (first, second)]
    say(f"each at 60% of the GPU, with the same losses as alone; a turn: {spread(times[2:])}")


def first_tokens(setup: Setup, server: Server) -> None:
    expected, times = server.reference(32), []
    for _ in setup.times(5):
        wait_until_left(server.pid)
        left = setup.used_on_gpu()
        times.append(seconds(partial(server.answer, 1)))
        server.check(expected)
    say(f"first token from a GPU with {left} in use: {spread(times)}, and identical answers")


def vllm(setup: Setup) -> None:
    with running(setup, "llama", f"{setup.vllm} {VLLM_SMALL}", "--idle 1s") as server:
        first_tokens(setup, server)


def rl_loop(setup: Setup, port: int = PORT) -> None:
    setup.needs_gpu()
    server = shlex.split(
        f"{setup.vllm} {VLLM_SMALL}".replace("{name}", "policy").replace("{port}", str(port))
    )
    variables = environment()
    variables["PYTHONPATH"] += f":{ROOT / 'examples'}:{ROOT / 'python'}"
    words = ["cuwake", "run", "--engine", "direct", "--", *WORKLOAD, "rl-loop", str(port), *server]
    output = subprocess.run(
        words, env=variables, check=True, stdout=subprocess.PIPE, text=True, timeout=900
    ).stdout
    result = json.loads(output.splitlines()[-1])
    expect(result["is_same"], "a loss differs")
    say(f"20 rounds with the same losses as alone, {result['round']:.2f} s each")
