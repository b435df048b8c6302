"""An OpenAI-compatible server on this host: starting it, asking it and ending it."""

import json
import os
import shlex
import signal
import socket
import subprocess
import time
import urllib.error
import urllib.request
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .setup import ROOT, Cycle, Setup, cuwake, expect, output_of, seconds

LOCAL = urllib.request.build_opener(urllib.request.ProxyHandler({}))
Answer = list[tuple[str, float]]
PORT = 8100
# Only serve asks for it.
HEADERS = {"Content-Type": "application/json", "Authorization": "Bearer key"}
PROMPT = list(range(100, 140))

WORKER = "--worker-extension-cls figures.vllm_worker.Worker"
VLLM_FULL = f"{WORKER} --gpu-memory-utilization 0.9"
VLLM_SMALL = f"{WORKER} --gpu-memory-utilization 0.2 --kv-cache-memory-bytes {8 << 30}"
SGLANG_SMALL = "--max-total-tokens 65536 --sleep-on-idle"


def environment() -> dict[str, str]:
    path = [str(ROOT / "scripts"), *filter(None, [os.environ.get("PYTHONPATH")])]
    # The first turns on /sleep and /collective_rpc.
    switches = {"VLLM_SERVER_DEV_MODE": "1", "SGLANG_ENABLE_HEALTH_ENDPOINT_GENERATION": "0"}
    return {**os.environ, **switches, "PYTHONPATH": ":".join(path)}


@dataclass
class Server:
    name: str
    pid: int
    port: int
    log: Path

    def open(self, path: str, body: object = None) -> Any:
        data = None if body is None else json.dumps(body).encode()
        url = f"http://127.0.0.1:{self.port}{path}"
        request = urllib.request.Request(url, data, HEADERS)
        try:
            return LOCAL.open(request, timeout=300)
        except urllib.error.HTTPError as error:
            raise OSError(f"{url} answers {error.code} {error.read()!r}\n{self.log_end()}") from None

    def log_end(self) -> str:
        return self.log.read_text(errors="replace")[-3000:]

    def call_worker(self, method: str) -> str:
        """One of `vllm_worker.Worker`'s."""
        return str(self.open(f"/collective_rpc?model={self.name}", {"method": method}).read())

    def answer(self, tokens: int, halfway: Callable[[], object] = lambda: None) -> Answer:
        """Streams greedy tokens with their log-probabilities, and calls `halfway` in the middle."""
        request = {"model": self.name, "prompt": PROMPT, "max_tokens": tokens, "temperature": 0}
        answer: Answer = []
        for line in self.open(
            "/v1/completions", {**request, "ignore_eos": True, "logprobs": 1, "stream": True}
        ):
            if line.startswith(b"data: {") and (part := json.loads(line[6:])["choices"][0]["logprobs"]):
                before = len(answer)
                answer += zip(part["tokens"], part["token_logprobs"], strict=True)
                if before < tokens // 2 <= len(answer):
                    halfway()
        return answer

    def reference(self, tokens: int) -> Answer:
        # The first request fills the prefix cache, which changes the bits of later ones.
        self.answer(8)
        answer = self.answer(tokens)
        expect(len(answer) == tokens and self.answer(tokens) == answer, "the answer differs with no cycle")
        return answer

    def check(self, expected: Answer, halfway: Callable[[], object] = lambda: None) -> None:
        expect(self.answer(len(expected), halfway) == expected, "the answer differs")

    def processes(self) -> Any:
        return cuwake("status", str(self.pid))["processes"]

    def cycle(self, while_parked: Callable[[], object] = lambda: None, flags: str = "") -> Cycle:
        """The wall time of the two commands. `flags` are for the checkpoint."""
        out = seconds(lambda: output_of("cuwake", "checkpoint", str(self.pid), *flags.split()))
        has_left = not any(process["gpu_bytes"] for process in self.processes())
        expect(has_left or "--keep-context" in flags, "it is still on the GPU")
        while_parked()
        return out, seconds(lambda: output_of("cuwake", "restore", str(self.pid)))

    def wait_until_ready(self, process: "subprocess.Popen[bytes]", path: str = "/health") -> None:
        while process.poll() is None:
            with suppress(OSError):
                self.open(path).read()
                return
            time.sleep(0.1)
        raise RuntimeError(f"{self.name} exited:\n{self.log_end()}")


def tree(pid: int) -> list[int]:
    children = []
    for task in Path(f"/proc/{pid}/task").glob("*"):
        # Threads come and go.
        with suppress(OSError):
            children += (task / "children").read_text().split()
    return [pid, *(below for child in children for below in tree(int(child)))]


def has_ended(pid: int) -> bool:
    try:
        status = Path(f"/proc/{pid}/status").read_text()
    except OSError:
        return True
    return "State:\tZ" in status and "Threads:\t1\n" in status


def end(root: int) -> None:
    pids = tree(root)
    for pid in pids:
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
    while not all(map(has_ended, pids)):
        time.sleep(0.05)


def end_restored(root: int) -> None:
    # Killing a process that CRIU restored while it holds the GPU is reported to freeze some hosts.
    cuwake("checkpoint", str(root))
    end(root)


@contextmanager
def launched(server: Server, words: list[str]) -> Iterator["subprocess.Popen[bytes]"]:
    with socket.socket() as probe:
        expect(probe.connect_ex(("127.0.0.1", server.port)) != 0, f"port {server.port} is in use")
    # CRIU takes a log only if it is opened to append.
    with server.log.open("a") as log:
        process = subprocess.Popen(
            words, env=environment(), stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True
        )
    server.pid = process.pid
    try:
        yield process
    finally:
        if process.poll() is None:
            end(process.pid)
        # What it has left behind would hold the GPU.
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


@contextmanager
def starting(
    setup: Setup, name: str, command: str, run_flags: str | None, port: int
) -> Iterator[Callable[[], Server]]:
    """Gives a function that waits for the server. With no `run_flags` it has no shim."""
    server = Server(name, 0, port, setup.logs / f"{name}.log")
    words = shlex.split(command.replace("{name}", name).replace("{port}", str(port)))
    shim = [] if run_flags is None else ["cuwake", "run", "--name", name, *run_flags.split(), "--"]

    def when_ready() -> Server:
        server.wait_until_ready(process)
        # vLLM's dummy weights would hide corruption.
        if WORKER in command:
            server.call_worker("scramble_weights")
        return server

    with launched(server, shim + words) as process:
        yield when_ready


@contextmanager
def running(setup: Setup, name: str, command: str, run_flags: str | None) -> Iterator[Server]:
    with starting(setup, name, command, run_flags, PORT) as when_ready:
        yield when_ready()


@contextmanager
def running_beside_twin(setup: Setup, name: str, command: str) -> Iterator[tuple[Server, Server]]:
    """The twin has no shim. They start together, so the command must fix the cache's size."""
    with (
        starting(setup, name, command, "", PORT) as ours,
        starting(setup, f"{name}-twin", command, None, PORT + 1) as twin,
    ):
        yield ours(), twin()
