"""`cuwake bench`'s server shape under torch_memory_saver at its fastest: a pinned copy that is kept."""

import os

import torch
from torch_memory_saver import torch_memory_saver as saver

from .setup import Cycle, expect, report, say, seconds, stay_off, used_on_real_gpu

WORDS_IN_A_GIB = 1 << 27


def cycle() -> Cycle:
    def resume() -> None:
        saver.resume()
        torch.cuda.synchronize()

    out = seconds(saver.pause)
    stay_off()
    return out, seconds(resume)


def main() -> None:
    with saver.region(tag="weights", enable_cpu_backup=True, cpu_backup_backend="pinned"):
        weights = [torch.empty(WORDS_IN_A_GIB, dtype=torch.int64, device="cuda").random_() for _ in range(15)]
    with saver.region(tag="cache"):
        cache = [torch.zeros(WORDS_IN_A_GIB, dtype=torch.int64, device="cuda") for _ in range(56)]
    sums = [block.sum().item() for block in weights]
    saver.retain_cpu_backup = True
    report("first", [cycle()])
    report("warm", [cycle() for _ in range(3)])
    expect([block.sum().item() for block in weights] == sums, "the weights have changed")
    saver.pause()
    del os.environ["LD_PRELOAD"]
    say(f"left on the GPU: {used_on_real_gpu()}; {len(cache)} GiB of cache dropped")
    saver.resume()


if __name__ == "__main__":
    main()
