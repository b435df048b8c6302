"""usage: frameworks.py torch|cupy|jax|share

Says "ready", then computes without a pause until a line comes on stdin. Answers how many results were wrong.
"""

import sys
import threading


def with_torch():
    import torch

    torch.backends.cudnn.deterministic = True
    weights = torch.randn(4096, 4096, device="cuda")
    halves, image = weights.bfloat16(), weights.view(4, 64, 256, 256)
    counter = torch.zeros(8 << 20, device="cuda", dtype=torch.int32)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        counter += 1

    def step():
        graph.replay()
        results = [
            weights @ weights,
            torch.nn.functional.linear(halves, halves, halves[0]),
            torch.nn.functional.conv2d(image, image[:, :, :3, :3]),
            torch.fft.fft2(weights).real,
            torch.linalg.inv(weights[:256, :256]),
        ]
        return [result.double().sum().item() for result in results]

    return step, lambda: (counter.min().item(), counter.max().item())


def with_cupy():
    import cupy

    weights = cupy.random.rand(4096, 4096, dtype=cupy.float32)
    counter = cupy.zeros(8 << 20, dtype=cupy.int32)

    def step():
        cupy.add(counter, 1, out=counter)
        return float((weights @ weights).sum())

    return step, lambda: (int(counter.min()), int(counter.max()))


def with_jax():
    import jax

    weights = jax.random.normal(jax.random.key(0), (4096, 4096))
    counter = [jax.numpy.zeros(8 << 20, dtype="int32")]
    compute = jax.jit(lambda weights, counter: ((weights @ weights).sum(), counter + 1))

    def step():
        result, counter[0] = compute(weights, counter[0])
        return float(result)

    return step, lambda: (int(counter[0].min()), int(counter[0].max()))


def add_one(tensors, done):
    tensor = tensors.get()
    while tensors.get():
        done.put(tensor.add_(1)[-1].item())


def with_shared_tensors():
    """Another process adds to tensors that it got through torch.multiprocessing, and this one must see that."""
    import torch

    spawn = torch.multiprocessing.get_context("spawn")
    counters = [torch.zeros(words, device="cuda", dtype=torch.int32) for words in (16 << 20, 100)]
    queues = [(spawn.SimpleQueue(), spawn.SimpleQueue()) for _ in counters]
    for counter, (tensors, done) in zip(counters, queues, strict=True):
        spawn.Process(target=add_one, args=(tensors, done), daemon=True).start()
        tensors.put(counter)

    def step():
        for tensors, _ in queues:
            tensors.put(1)
        return [done.get() - counter[-1].item() for counter, (_, done) in zip(counters, queues, strict=True)]

    return step, lambda: (min(c.min().item() for c in counters), max(c.max().item() for c in counters))


def main():
    tasks = {"torch": with_torch, "cupy": with_cupy, "jax": with_jax, "share": with_shared_tensors}
    step, counted = tasks[sys.argv[1]]()
    expected, steps, wrong = step(), 1, 0
    listener = threading.Thread(target=sys.stdin.readline)
    listener.start()
    print("ready", flush=True)
    while listener.is_alive():
        wrong += step() != expected
        steps += 1
    print(wrong + (counted() != (steps, steps)), flush=True)


if __name__ == "__main__":
    main()
