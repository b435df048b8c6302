"""Drives the Python API on itself, under the direct engine. With a port and a server's command it runs the RL recipe too."""

import ctypes
import logging
import os
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import cuwake

SIZE = 16 << 20
cuda, context, address = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p(), ctypes.c_uint64()
assert (
    cuda.cuInit(0)
    == cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0)
    == cuda.cuCtxSetCurrent(context)
    == 0
)
data = os.urandom(SIZE)
assert cuda.cuMemAlloc_v2(ctypes.byref(address), SIZE) == cuda.cuMemcpyHtoD_v2(address, data, SIZE) == 0
logging.basicConfig()


def is_whole():
    found = ctypes.create_string_buffer(SIZE)
    return cuda.cuMemcpyDtoH_v2(found, address, SIZE) == 0 and found.raw == data


def state():
    (own,) = cuwake.status(cuwake.myself(children=False))
    assert own.keys() == cuwake.ProcessStatus.__annotations__.keys()
    return own["state"]


@contextmanager
def raises(kind, phrase):
    try:
        yield
    except kind as error:
        assert phrase in str(error), error
    else:
        raise AssertionError(f"no {kind}")


me = cuwake.myself()
report = cuwake.checkpoint(me, free=1, timeout=1e-1 * 600)
assert report.keys() == cuwake.Report.__annotations__.keys() and report["kept_bytes"] is not None
with cuwake.off_gpu(me):
    pass
assert state() == "checkpointed" and cuwake.restore(me, wait=0.5)["changed"] and is_whole()
with suppress(ZeroDivisionError), cuwake.off_gpu(me):
    assert state() == "checkpointed"
    raise ZeroDivisionError
assert state() == "running" and is_whole()

with raises(cuwake.Failed, 'no target is named "--force"'):
    cuwake.checkpoint("--force")
with raises(cuwake.UsageError, "cannot be used with"):
    cuwake.checkpoint(me, keep_context=True, free=5)
with cuwake.off_gpu(me), raises(cuwake.Refused, "--device-map"):
    cuwake.restore(
        me, device_map={cuwake.status(me)[0]["gpus"][0]: "GPU-" + "9" * 8 + "-9999" * 3 + "-" + "9" * 12}
    )

if sys.argv[1:]:
    sys.path.append(str(Path(__file__).parents[2] / "examples"))
    import rl_loop

    rl_loop.run(
        int(sys.argv[1]), sys.argv[2:], 2, lambda rollout: print(rollout[:18], is_whole(), flush=True)
    )
print("done", is_whole())
