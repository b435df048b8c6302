#!/usr/bin/env python3
"""Runs `cuwake serve` on the simulated driver under many clients, while models are killed, hung and reloaded.

Exits 1 if a healthy model lost a request, or any answer was wrong. Every figure that it prints is simulated.
It needs aiohttp, cc, and cuwake on the PATH.
"""

import argparse
import asyncio
import json
import os
import random
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import aiohttp

PROGRAMS = Path(__file__).resolve().parent.parent / "tests/programs"
TOKENS = 4
# Three models of 33 MiB fit, with the room that a restore asks for.
GPU = {"CUWAKE_SIM_GPUS": "8", "CUWAKE_SIM_MEMORY": "180MiB", "CUWAKE_SIM_CONTEXT": "16MiB"}


class Load:
    def __init__(self, directory: Path, options: argparse.Namespace) -> None:
        self.directory, self.options = directory, options
        self.names = [f"m{number}" for number in range(options.models)]
        self.troubled = self.names[2::5]
        self.versions: Counter[str] = Counter()
        self.counts: Counter[str] = Counter()
        self.seconds: list[float] = []
        self.random = random.Random(1)
        self.url = f"http://127.0.0.1:{options.port}"
        self.end = 0.0

    def write_file(self) -> Path:
        lines = [
            f"listen = {self.options.port}",
            "min_stay = 1s",
            "health_timeout = 5s",
            "api_keys = ['key']",
        ]
        for name in self.names:
            lines += [
                "[[model]]",
                f"name = '{name}'",
                f"command = '{self.directory}/model {{name}} {{port}} 16'",
                f"env.VERSION = '{self.versions[name]}'",
                "gpu_count = 1",
                "gpu_memory = 100MiB",
                "log = '/dev/null'",
            ]
        path = self.directory / "models.toml"
        path.write_text("\n".join(lines))
        return path

    def connect(self) -> aiohttp.ClientSession:
        headers = {"Authorization": "Bearer key"}
        return aiohttp.ClientSession(self.url, headers=headers)

    async def ask(self, http: aiohttp.ClientSession, name: str) -> str:
        body = {"model": name, "max_tokens": TOKENS, "pause_ms": 10, "stream": self.random.random() < 0.5}
        # Otherwise most clients would soon be waiting for the hung models.
        patience = aiohttp.ClientTimeout(10 if name in self.troubled else 150)
        try:
            answer = await http.post("/v1/completions", json=body, timeout=patience)
            sent = await answer.text()
        except (aiohttp.ClientError, TimeoutError) as error:
            return f"lost: {error!r}"
        if answer.status != 200:
            return f"lost: {sent}"
        parts = [line.removeprefix("data: ") for line in sent.splitlines() if "{" in line]
        text = "".join(json.loads(part)["choices"][0]["text"] for part in parts)
        return "right" if text == "".join(f"{name}-{token};" for token in range(TOKENS)) else f"wrong: {text}"

    async def be_client(self) -> None:
        popularity = [1 / (rank + 1) for rank in range(len(self.names))]
        async with self.connect() as http:
            while time.monotonic() < self.end:
                await asyncio.sleep(self.random.uniform(0, 3))
                (name,), began = self.random.choices(self.names, popularity), time.monotonic()
                outcome = await self.ask(http, name)
                kind = "troubled" if name in self.troubled else "healthy"
                self.counts[f"{kind} {outcome.partition(':')[0]}"] += 1
                if kind == "healthy":
                    self.seconds.append(time.monotonic() - began)
                    if outcome != "right":
                        print(name, outcome, file=sys.stderr)

    async def make_trouble(self, http: aiohttp.ClientSession) -> None:
        while time.monotonic() < self.end:
            await asyncio.sleep(3)
            kind = self.random.choice(["kills", "hangs", "reloads"])
            if kind == "reloads":
                self.versions[self.random.choice(self.names)] += 1
                self.write_file()
                (await http.post("/cuwake/reload")).raise_for_status()
            else:
                models = (await (await http.get("/health")).json())["models"]
                pids = [model["pid"] for model in models if model["name"] in self.troubled and model["pid"]]
                if not pids:
                    continue
                try:
                    os.kill(self.random.choice(pids), signal.SIGKILL if kind == "kills" else signal.SIGSTOP)
                except ProcessLookupError:
                    continue
            self.counts[kind] += 1

    async def watch_memory(self, pid: int) -> list[float]:
        mebibytes = []
        while time.monotonic() < self.end:
            await asyncio.sleep(1)
            status = dict(line.split(":", 1) for line in Path(f"/proc/{pid}/status").read_text().splitlines())
            mebibytes.append(int(status["RssAnon"].split()[0]) / 1024)
        return mebibytes

    async def run(self, serve: subprocess.Popen[bytes]) -> list[float]:
        async with self.connect() as http:
            while True:
                if serve.poll() is not None:
                    sys.exit((self.directory / "log").read_text())
                try:
                    if (await http.get("/ready")).ok:
                        break
                except aiohttp.ClientConnectionError:
                    pass
                await asyncio.sleep(0.5)
            self.end = time.monotonic() + self.options.seconds
            memory = asyncio.create_task(self.watch_memory(serve.pid))
            await asyncio.gather(
                self.make_trouble(http), *(self.be_client() for _ in range(self.options.clients))
            )
            return await memory

    def report(self, memory: list[float]) -> None:
        log = (self.directory / "log").read_text()
        if self.options.log:
            self.options.log.write_text(log)
        quarter = max(len(memory) // 4, 1)
        quarters = [f"{statistics.median(memory[at * quarter :][:quarter]):.1f}" for at in range(4)]
        print(f"simulated: {self.options.models} models, 8 GPUs, {self.options.clients} clients")
        print(", ".join(f"{count} {what}" for what, count in sorted(self.counts.items())))
        print(f"{log.count(': awake after')} starts and wakes, {log.count(': parked after')} parkings")
        print(
            f"healthy models: median {statistics.median(self.seconds):.2f} s, worst {max(self.seconds):.1f} s"
        )
        print(f"serve's anonymous memory in each quarter of the run: {', '.join(quarters)} MiB")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    for flag, default in {"--models": 50, "--clients": 1000, "--seconds": 200, "--port": 21000}.items():
        parser.add_argument(flag, type=int, default=default, help=f"default {default}")
    parser.add_argument("--log", type=Path, help="keep serve's log here")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        load = Load(Path(scratch), options)
        kernels = f'-DKERNELS="{PROGRAMS}/kernels.ptx"'
        driver = subprocess.check_output(["cuwake", "lib", "--simulate"], text=True).strip()
        sources = [f"{PROGRAMS}/model.c", f"{driver}/libcuda.so.1"]
        subprocess.run(["cc", "-O1", "-pthread", kernels, *sources, "-o", f"{scratch}/model"], check=True)
        places = {
            "LD_LIBRARY_PATH": driver,
            "CUWAKE_SIM_DIR": f"{scratch}/gpus",
            "CUWAKE_RUNTIME_DIR": f"{scratch}/run",
        }
        with open(f"{scratch}/log", "wb") as log:
            serve = subprocess.Popen(
                ["cuwake", "serve", load.write_file()], env=os.environ | GPU | places, stderr=log
            )
        try:
            memory = asyncio.run(load.run(serve))
        finally:
            serve.terminate()
            serve.wait()
        load.report(memory)
    return int(any(load.counts[fault] for fault in ["healthy lost", "healthy wrong", "troubled wrong"]))


if __name__ == "__main__":
    sys.exit(main())
