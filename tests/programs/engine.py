"""Stands in for vLLM's engine around the real plugin. It answers each line on stdin with one.

Its cache is 16 MiB on the GPU. `busy`, `broken` and `sleeping` each toggle a state, and `resets` counts the prefix cache's.
"""

import contextlib
import ctypes
import queue
import sys
import threading
from types import SimpleNamespace

CACHE = 16 << 20
cuda = ctypes.CDLL("libcuda.so.1")


class Tensor:
    def __init__(self):
        self.address = ctypes.c_uint64()
        assert cuda.cuMemAlloc_v2(ctypes.byref(self.address), CACHE // 2) == 0
        self.fill(7)

    def fill(self, value):
        assert cuda.cuMemsetD8Async(self.address, value, CACHE // 2, None) == 0

    def zero_(self):
        self.fill(0)


class EngineCoreProc:
    def __init__(self):
        self.input_queue, self.states, self.resets = queue.Queue(), set(), 0
        self.worker = SimpleNamespace(model_runner=SimpleNamespace(kv_caches=[Tensor(), [Tensor()]]))

    @property
    def model_executor(self):
        return SimpleNamespace(is_sleeping="sleeping" in self.states)

    def has_work(self):
        return "busy" in self.states

    def reset_prefix_cache(self):
        self.resets += 1
        return True

    def collective_rpc(self, method):
        assert "broken" not in self.states
        method(self.worker)

    def _handle_client_request(self, kind, request):
        self.states ^= {kind}
        print(self.resets if kind == "resets" else 0, flush=True)

    def run_busy_loop(self):
        while True:
            self._handle_client_request(*self.input_queue.get())


class DPEngineCoreProc(EngineCoreProc):
    pass


def main():
    context = ctypes.c_void_p()
    assert cuda.cuInit(0) == cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0) == 0
    cuda.cuCtxSetCurrent(context)
    sys.modules["vllm.v1.engine.core"] = sys.modules[__name__]
    sys.modules["torch"] = SimpleNamespace(
        inference_mode=contextlib.nullcontext, cuda=SimpleNamespace(synchronize=cuda.cuCtxSynchronize)
    )
    from cuwake.vllm_plugin import register

    register()
    engine = EngineCoreProc()

    def read():
        for line in sys.stdin:
            engine.input_queue.put((line.strip(), None))

    threading.Thread(target=read, daemon=True).start()
    engine.run_busy_loop()


if __name__ == "__main__":
    main()
