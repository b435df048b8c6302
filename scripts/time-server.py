#!/usr/bin/env python3
"""Times an OpenAI-compatible server through cycles, beside a twin without the shim, and checks its answers.

Start the same server twice on one GPU, once under `cuwake run`. Each then holds the GPU open for the other.
"""

import argparse
import statistics
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

from served import Server, output_of, seconds


def cycle_from_outside(server: Server, command: str) -> tuple[float, float]:
    pids = [str(process["pid"]) for process in server.processes()]

    def toggle_all() -> None:
        calls = [subprocess.Popen([command, "--toggle", "--pid", pid]) for pid in pids]
        if any(call.wait() for call in calls):
            sys.exit("the toggle failed")

    return seconds(toggle_all), seconds(toggle_all)


def shim_cpu_nanoseconds(server: Server) -> int:
    tasks = [
        task for process in server.processes() for task in Path(f"/proc/{process['pid']}/task").iterdir()
    ]
    names = ("cuwake-crew", "cuwake-pool")
    ours = [task for task in tasks if task.exists() and (task / "comm").read_text().startswith(names)]
    return sum(int((task / "schedstat").read_text().split()[0]) for task in ours)


def report(title: str, cycles: list[tuple[float, float]], baseline: float) -> None:
    out, back = sorted(cycles, key=sum)[len(cycles) // 2]
    print(f"{title}: {out:.2f} + {back:.2f} s, {baseline / (out + back):.1f}x", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target", help="the name or pid of the server with the shim")
    parser.add_argument("port", type=int)
    parser.add_argument("twin_pid", help="the server without the shim")
    parser.add_argument("twin_port", type=int)
    parser.add_argument(
        "--nvidia", metavar="PATH", help="NVIDIA's cuda-checkpoint, to time a cycle from outside"
    )
    arguments = parser.parse_args()
    ours, twin = Server(arguments.target, arguments.port), Server(arguments.twin_pid, arguments.twin_port)

    # The first request fills the prefix cache, which changes the bits of later ones.
    for server in (ours, twin):
        server.answer(8)
    expected = ours.answer(256)

    def check(after: str, halfway: Callable[[], object] = lambda: None) -> None:
        if len(expected) != 256 or ours.answer(256, halfway) != expected:
            sys.exit(f"the answer differs after {after}")
        print(f"identical tokens and log-probabilities after {after}", flush=True)

    check("no cycle")
    alone = [twin.cycle() for _ in range(2)]
    baseline = sum(alone[1])
    report("driver alone, first", alone[:1], baseline)
    report("driver alone, warm", alone[1:], baseline)
    report("cuwake, first", [ours.cycle()], baseline)
    report("cuwake, warm (median of 5)", [ours.cycle() for _ in range(5)], baseline)
    check("6 cycles")
    check("a cycle in mid-stream", ours.cycle)
    if arguments.nvidia:
        report(
            "from outside (median of 3)",
            [cycle_from_outside(ours, arguments.nvidia) for _ in range(3)],
            baseline,
        )
        check("3 cycles from outside")

    cpu_before = shim_cpu_nanoseconds(ours)
    rounds = [(seconds(lambda: ours.answer(256)), seconds(lambda: twin.answer(256))) for _ in range(5)]
    with_shim, without = (256 / statistics.median(times) for times in zip(*rounds, strict=True))
    print(f"decoding: {with_shim:.1f} tokens/s with the shim, {without:.1f} without (median of 5, in turns)")
    print(f"CPU used by the shim's threads meanwhile: {shim_cpu_nanoseconds(ours) - cpu_before} ns")
    print(output_of("cuwake", "status", ours.target))


if __name__ == "__main__":
    main()
