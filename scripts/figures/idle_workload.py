"""PyTorch programs for the figures of `--idle` and of the Python API. The first argument names one."""

import json
import sys
import threading
import time
from collections.abc import Callable

import torch


def trainer(share: float) -> Callable[[], float]:
    """Fills that share of the GPU. Each step depends on all before it, and on a stripe of the rest."""
    torch.manual_seed(0)
    model = torch.nn.Sequential(*(torch.nn.Linear(8192, 8192, device="cuda") for _ in range(8)))
    optimizer, batch = torch.optim.Adam(model.parameters(), lr=1e-5), torch.randn(64, 8192, device="cuda")
    gibibytes = round(share * torch.cuda.mem_get_info()[1] / 2**30) - 10
    rest = [torch.zeros(2**28, device="cuda") for _ in range(gibibytes)]

    def step() -> float:
        loss = (model(batch) - batch - sum(part[:8192] for part in rest)).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        for part in rest:
            part[:8192] += loss.detach() / 1000
        return float(loss.item())

    return step


def turns() -> None:
    step = trainer(0.6)
    for line in sys.stdin:
        print(json.dumps([step() for _ in range(int(line))]), flush=True)


def launches() -> None:
    """For each line, the seconds that small kernels take. A thread polls meanwhile, as a watchdog does."""
    number, event = torch.zeros(1, device="cuda"), torch.cuda.Event()
    event.record()

    def watch() -> None:
        while True:
            event.query()
            time.sleep(0.1)

    threading.Thread(target=watch, daemon=True).start()
    for _ in sys.stdin:
        started = time.perf_counter()
        for _ in range(10_000):
            number += 1
        torch.cuda.synchronize()
        print(time.perf_counter() - started, flush=True)


def rl_loop() -> None:
    import rl_loop

    alone = trainer(0)
    expected, step, losses, times = [alone() for _ in range(20)], trainer(0), [], []

    def train(_: str) -> None:
        losses.append(step())
        times.append(time.perf_counter())

    rl_loop.run(int(sys.argv[2]), sys.argv[3:], 20, train)
    print(json.dumps({"is_same": losses == expected, "round": (times[-1] - times[0]) / 19}), flush=True)


if __name__ == "__main__":
    {"turns": turns, "launches": launches, "rl-loop": rl_loop}[sys.argv[1]]()
