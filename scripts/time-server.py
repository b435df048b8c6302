#!/usr/bin/env python3
"""Times an OpenAI-compatible server through cycles, beside a twin without the shim, and checks its answers.

Start the same server twice on one GPU, once under `cuwake run`. Each then holds the GPU open for the other.
"""

import argparse
import json
import statistics
import subprocess
import sys
import time
import urllib.request
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

LOCAL = urllib.request.build_opener(urllib.request.ProxyHandler({}))
Answer = list[tuple[str, float]]


def output_of(*command: str) -> str:
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def seconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


@dataclass
class Server:
    target: str
    port: int

    def answer(self, tokens: int, halfway: Callable[[], object] = lambda: None) -> Answer:
        """Streams greedy tokens with their log-probabilities, and calls `halfway` in the middle."""
        url = f"http://127.0.0.1:{self.port}/v1"
        request = {
            "model": json.load(LOCAL.open(f"{url}/models"))["data"][0]["id"],
            "prompt": list(range(100, 140)),
            "max_tokens": tokens,
            "temperature": 0,
            "ignore_eos": True,
            "logprobs": 1,
            "stream": True,
        }
        headers = {"Content-Type": "application/json"}
        post = urllib.request.Request(f"{url}/completions", json.dumps(request).encode(), headers)
        answer: Answer = []
        for line in LOCAL.open(post, timeout=120):
            if line.startswith(b"data: {") and (part := json.loads(line[6:])["choices"][0]["logprobs"]):
                before = len(answer)
                answer += zip(part["tokens"], part["token_logprobs"], strict=True)
                if before < tokens // 2 <= len(answer):
                    halfway()
        return answer

    def processes(self) -> Any:
        return json.loads(output_of("cuwake", "status", self.target, "--json"))["processes"]

    def cycle(self) -> tuple[float, float]:
        """The wall time of the two commands."""
        out = seconds(lambda: output_of("cuwake", "checkpoint", self.target))
        listed = output_of("nvidia-smi", "--query-compute-apps=pid", "--format=csv,noheader").split()
        if any(str(process["pid"]) in listed for process in self.processes()):
            sys.exit("a checkpointed process is still on the GPU")
        return out, seconds(lambda: output_of("cuwake", "restore", self.target))

    def cycle_from_outside(self, command: str) -> tuple[float, float]:
        pids = [str(process["pid"]) for process in self.processes()]

        def toggle_all() -> None:
            calls = [subprocess.Popen([command, "--toggle", "--pid", pid]) for pid in pids]
            if any(call.wait() for call in calls):
                sys.exit("the toggle failed")

        return seconds(toggle_all), seconds(toggle_all)

    def shim_cpu_nanoseconds(self) -> int:
        tasks = [
            task for process in self.processes() for task in Path(f"/proc/{process['pid']}/task").iterdir()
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
            [ours.cycle_from_outside(arguments.nvidia) for _ in range(3)],
            baseline,
        )
        check("3 cycles from outside")

    cpu_before = ours.shim_cpu_nanoseconds()
    rounds = [(seconds(lambda: ours.answer(256)), seconds(lambda: twin.answer(256))) for _ in range(5)]
    with_shim, without = (256 / statistics.median(times) for times in zip(*rounds, strict=True))
    print(f"decoding: {with_shim:.1f} tokens/s with the shim, {without:.1f} without (median of 5, in turns)")
    print(f"CPU used by the shim's threads meanwhile: {ours.shim_cpu_nanoseconds() - cpu_before} ns")
    print(output_of("cuwake", "status", ours.target))


if __name__ == "__main__":
    main()
