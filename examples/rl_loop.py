"""Shares one GPU between training and the server that it spawns for its rollouts.

cuwake run --engine direct -- python3 rl_loop.py 8000 vllm serve MODEL --served-model-name policy
"""

import json
import subprocess
import sys
import time
import urllib.request
from collections.abc import Callable, Sequence

import cuwake

LOCAL = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def generate(port: int, prompt: str) -> str:
    body = json.dumps({"model": "policy", "prompt": prompt, "max_tokens": 16, "temperature": 0}).encode()
    url = f"http://127.0.0.1:{port}/v1/completions"
    with LOCAL.open(urllib.request.Request(url, body, {"Content-Type": "application/json"})) as answer:
        return str(json.load(answer)["choices"][0]["text"])


def wait_until_healthy(server: "subprocess.Popen[bytes]", port: int) -> None:
    while server.poll() is None:
        try:
            LOCAL.open(f"http://127.0.0.1:{port}/health").close()
            return
        except OSError:
            time.sleep(0.1)
    raise RuntimeError("the server has exited")


def run(port: int, command: Sequence[str], rounds: int, train: Callable[[str], None]) -> None:
    """This process must have started CUDA. `train` has the GPU, and gets each rollout."""
    trainer = cuwake.myself(children=False)
    with cuwake.off_gpu(trainer):
        server = subprocess.Popen(["cuwake", "run", "--name", "policy", "--", *command])
        try:
            wait_until_healthy(server, port)
            cuwake.checkpoint("policy")
        except BaseException:
            server.terminate()
            raise
    try:
        for number in range(rounds):
            cuwake.swap(trainer, "policy")
            rollout = generate(port, f"Round {number}:")
            cuwake.swap("policy", trainer)
            train(rollout)
    finally:
        # It needs the GPU in order to shut down.
        cuwake.swap(trainer, "policy")
        server.terminate()
        server.wait()
        cuwake.restore(trainer, wait=30)


def main() -> None:
    import torch

    model = torch.nn.Linear(4096, 4096, device="cuda")
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

    def train(rollout: str) -> None:
        loss = model(torch.full((8, 4096), len(rollout) / 100, device="cuda")).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        print(f"loss {loss.item():.6f}")

    run(int(sys.argv[1]), sys.argv[2:], 20, train)


if __name__ == "__main__":
    main()
