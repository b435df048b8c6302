"""usage: allocator_workload.py torch|jax

Holds 15 GiB of random words and 56 GiB of zeros. Prints their sums, at first and for each line on stdin.
"""

import sys
from collections.abc import Callable

WORDS_IN_A_GIB = 1 << 28


def with_torch() -> Callable[[], list[int]]:
    import torch

    blocks = [torch.zeros(WORDS_IN_A_GIB, dtype=torch.int32, device="cuda") for _ in range(71)]
    for block in blocks[:15]:
        block.random_()
    return lambda: [int(block.sum(dtype=torch.int32)) for block in blocks]


def with_jax() -> Callable[[], list[int]]:
    import jax
    import numpy

    # The rest of what JAX has set aside is the unused cache. Its own random numbers would leave temporaries there.
    words = numpy.random.default_rng(0).integers(1 << 32, size=WORDS_IN_A_GIB, dtype="uint32")
    blocks = [jax.device_put(words)]
    blocks += [blocks[0] + number for number in range(1, 15)]
    return lambda: [int(block.sum()) for block in blocks]


def main() -> None:
    sums = {"torch": with_torch, "jax": with_jax}[sys.argv[1]]()
    print(sums(), flush=True)
    for _ in sys.stdin:
        print(sums(), flush=True)


if __name__ == "__main__":
    main()
