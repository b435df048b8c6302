"""Lets `cuwake checkpoint --drop-cache` turn an idle vLLM's KV cache into zeros, which cost nothing to move.

vLLM loads this in each of its processes. It does nothing in one that runs without the shim.
"""

import ctypes
import logging
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

# The answers that the shim takes.
DROPPED, BUSY, FAILED = 0, 1, 2
# The engine has one more step to take after a request's last token has left.
SETTLING_SECONDS = 0.5
DROP_CACHE = object()

logger = logging.getLogger(__name__)


def register() -> None:
    shim = ctypes.CDLL(None)
    if not hasattr(shim, "cuwake_wait_for_cache_request"):
        return
    from vllm.v1.engine.core import DPEngineCoreProc, EngineCoreProc

    def with_listener(run_busy_loop: Callable[[Any], Any]) -> Callable[[Any], Any]:
        def run(engine: Any) -> Any:
            threading.Thread(target=listen, args=(shim, asker(engine)), name="cuwake", daemon=True).start()
            return run_busy_loop(engine)

        return run

    for kind in (EngineCoreProc, DPEngineCoreProc):
        kind.run_busy_loop = with_listener(kind.run_busy_loop)


def asker(engine: Any) -> Callable[[], int]:
    """The drop goes through the engine's own queue, so that no request can begin in the middle of it."""
    handle_client_request = engine._handle_client_request

    def handle(kind: object, request: Any) -> None:
        if kind is DROP_CACHE:
            request.set_result(drop_cache(engine))
        else:
            handle_client_request(kind, request)

    def ask() -> int:
        answer: Future[int] = Future()
        engine.input_queue.put_nowait((DROP_CACHE, answer))
        return answer.result()

    engine._handle_client_request = handle
    return ask


def listen(shim: ctypes.CDLL, ask: Callable[[], int]) -> None:
    while True:
        request = shim.cuwake_wait_for_cache_request()
        deadline = time.monotonic() + SETTLING_SECONDS
        while (answer := ask()) == BUSY and time.monotonic() < deadline:
            time.sleep(0.002)
        shim.cuwake_answer_cache_request(request, answer)


def drop_cache(engine: Any) -> int:
    try:
        # Its cache is not even mapped then.
        if engine.model_executor.is_sleeping:
            return DROPPED
        # The reset fails while any block is in use. After it, no block is read before it is written.
        if engine.has_work() or not engine.reset_prefix_cache():
            return BUSY
        engine.collective_rpc(clear_cache)
    except Exception:
        logger.exception("cuwake cannot drop the KV cache")
        return FAILED
    return DROPPED


def clear_cache(worker: Any) -> None:
    import torch

    with torch.inference_mode():
        for layer in worker.model_runner.kv_caches:
            # A state-space layer has several.
            for tensor in layer if isinstance(layer, list | tuple) else [layer]:
                tensor.zero_()
    torch.cuda.synchronize()
