"""An OpenAI-compatible server on this host, for the scripts that time one."""

import json
import subprocess
import sys
import time
import urllib.request
from collections.abc import Callable
from dataclasses import dataclass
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

    def cycle(self, while_parked: Callable[[], object] = lambda: None) -> tuple[float, float]:
        """The wall time of the two commands."""
        out = seconds(lambda: output_of("cuwake", "checkpoint", self.target))
        listed = output_of("nvidia-smi", "--query-compute-apps=pid", "--format=csv,noheader").split()
        if any(str(process["pid"]) in listed for process in self.processes()):
            sys.exit("a checkpointed process is still on the GPU")
        while_parked()
        return out, seconds(lambda: output_of("cuwake", "restore", self.target))
