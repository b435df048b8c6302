"""`cuwake serve` with two models that cannot share the GPU, through the official openai client."""

import http.client
import json
import os
import statistics
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from unittest.mock import patch

from .engines import fill_cache
from .server import HEADERS, PORT, PROMPT, VLLM_FULL, WORKER, Server, launched
from .setup import Setup, cuwake, expect, medians, needs_package, say, seconds, stay_off

NAMES = ("first", "second")
VLLM_MOST = f"{WORKER} --gpu-memory-utilization 0.7"
SGLANG_MOST = "--mem-fraction-static 0.7 --sleep-on-idle"


def spread(times: list[float]) -> str:
    return f"{statistics.median(times):.3f} s (median of {len(times)}), {max(times):.3f} s at worst"


def client_of(server: Server) -> Callable[[str], tuple[float, str]]:
    """Asks a model, and gives the time to the first token with the whole text."""
    import openai

    direct = openai.DefaultHttpxClient(trust_env=False)
    url = f"http://127.0.0.1:{server.port}/v1"
    client = openai.OpenAI(base_url=url, api_key="key", max_retries=0, http_client=direct)
    expect([model.id for model in client.models.list()] == list(NAMES), "the list of models is wrong")

    def ask(model: str) -> tuple[float, str]:
        started = time.perf_counter()
        stream = client.completions.create(
            model=model,
            prompt=PROMPT,
            max_tokens=32,
            temperature=0,
            stream=True,
            extra_body={"ignore_eos": True},
        )
        parts = [(time.perf_counter() - started, part.choices[0].text) for part in stream]
        return parts[0][0], "".join(text for _, text in parts)

    return ask


def added_latency(front: Server, model: Server) -> None:
    """With a request that needs no GPU, whose own spread would drown the difference."""
    body = json.dumps({"model": model.name, "prompt": "Hello", "pause_ms": 0})
    connections = [http.client.HTTPConnection("127.0.0.1", server.port) for server in (front, model)]

    def ask(connection: http.client.HTTPConnection) -> None:
        connection.request("POST", "/tokenize", body, HEADERS)
        response = connection.getresponse()
        expect(bool(response.read()) and response.status == 200, "/tokenize failed")

    rounds = [[seconds(partial(ask, each)) for each in connections] for _ in range(2000)]
    through, straight = (1000 * median for median in medians(rounds))
    say(
        f"a request takes {through:.3f} ms through serve and {straight:.3f} ms straight (medians of 2000, in turns)"
    )


def throughput(setup: Setup, front: Server, model: Server) -> None:
    def rate(server: Server, streams: int) -> float:
        with ThreadPoolExecutor(streams) as threads:
            return 256 * streams / seconds(lambda: list(threads.map(server.answer, [256] * streams)))

    for streams in (1, 32):
        rounds = [(rate(front, streams), rate(model, streams)) for _ in setup.times(5)]
        through, straight = medians(rounds)
        say(f"{streams} streams: {through:.1f} tokens/s through serve and {straight:.1f} straight")


class Switcher:
    """Asks the two models behind a serve, and checks each answer."""

    def __init__(self, front: Server) -> None:
        self.front, self.ask = front, client_of(front)
        self.expected: dict[str, str] = {}
        for name in NAMES:
            self.prepare(name)

    def prepare(self, name: str) -> None:
        replace(self.front, name=name).call_worker("scramble_weights")
        self.learn(name)

    def learn(self, name: str) -> None:
        # The first request fills the prefix cache, which changes the bits of later ones.
        self.expected[name] = [self.ask(name)[1] for _ in range(2)][1]

    def first_token(self, name: str) -> float:
        took, text = self.ask(name)
        expect(text == self.expected[name], f"the answer of {name} differs")
        return took

    def is_parked(self, name: str) -> bool:
        return bool(json.load(self.front.open(f"/v1/models/{name}"))["state"] == "parked")

    def switch(self, turns: range) -> None:
        def after_switch(name: str) -> float:
            expect(self.is_parked(name), "both models fit on the GPU, so there is no switch to time")
            return self.first_token(name)

        say(f"first token, switching: {spread([after_switch(NAMES[turn % 2]) for turn in turns])}")

    def trace_switch(self, trace: Path) -> None:
        """serve makes the same swap, and then only waits for the model's first token."""
        self.first_token(NAMES[0])
        say(f"first token, awake: {spread([self.first_token(NAMES[0]) for _ in range(5)])}")
        cuwake("swap", *NAMES, "--trace", str(trace))
        while self.is_parked(NAMES[1]):
            time.sleep(0.01)

    def from_parked(self) -> float:
        cuwake("checkpoint", self.front.name)
        while not self.is_parked(self.front.name):
            time.sleep(0.01)
        stay_off()
        return self.first_token(self.front.name)


def write_file(setup: Setup, commands: list[str]) -> None:
    config = f'listen = {PORT}\nidle = "never"\nmin_stay = 0\nmax_wait = "10m"\napi_keys = ["key"]\n'
    for name, command in zip(NAMES, commands, strict=True):
        config += f"[[model]]\nname = {json.dumps(name)}\ncommand = {json.dumps(command)}\n"
    (setup.scratch / "models.toml").write_text(config)


@contextmanager
def serving(setup: Setup, flags: str) -> Iterator[Switcher]:
    needs_package("openai")
    write_file(setup, [f"{setup.vllm} {flags}", f"{setup.second_vllm} {flags}"])
    front = Server(NAMES[0], 0, PORT, setup.logs / "serve.log")
    words = ["cuwake", "serve", str(setup.scratch / "models.toml")]
    # For a rehearsal: a GPU that holds one toy server, which decodes at about the real pace.
    with patch.dict(os.environ, CUWAKE_SIM_MEMORY="48MiB", PAUSE_MS="6"), launched(front, words) as process:
        front.wait_until_ready(process, "/ready")
        yield Switcher(front)


def beside_sglang(setup: Setup, switcher: Switcher) -> None:
    """Reloads put SGLang in the second model's place, and later change a key in the middle of the switches."""

    def reload(expected: dict[str, list[str]]) -> None:
        changes = json.load(switcher.front.open("/cuwake/reload", {}))
        expect({word: names for word, names in changes.items() if names} == expected, f"it did {changes}")

    write_file(setup, [f"{setup.vllm} {VLLM_MOST}", f"{setup.sglang} {SGLANG_MOST}"])
    reload({"restarted": [NAMES[1]]})
    switcher.learn(NAMES[1])
    switcher.switch(setup.times(50))
    with (setup.scratch / "models.toml").open("a") as file:
        file.write("idle = 1h\n")
    reload({"updated": [NAMES[1]]})
    switcher.switch(setup.times(50))
    say("every answer of vLLM and SGLang was identical")


def at_70_percent(setup: Setup) -> None:
    with serving(setup, VLLM_MOST) as switcher:
        switcher.switch(setup.times(30))
        beside_sglang(setup, switcher)


def measure(setup: Setup) -> None:
    with serving(setup, VLLM_FULL) as switcher:
        front = switcher.front
        switcher.switch(setup.times(30))
        switcher.trace_switch(setup.logs / "switch.json")
        switcher.first_token(front.name)
        say(f"first token, parked: {spread([switcher.from_parked() for _ in setup.times(5)])}")
        added_latency(front, replace(front, port=PORT + 1))
        throughput(setup, front, replace(front, port=PORT + 1))

        fill_cache(front)
        switcher.learn(front.name)
        filled = [switcher.from_parked() for _ in setup.times(3)]
        say(f"first token, parked with a filled cache: {spread(filled)}")
        say("every answer was identical")
