"""A filled cache that is larger than the host's free memory, on its way to a store and back."""

import mmap
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from .engines import fill_cache
from .server import VLLM_FULL, Server, running
from .setup import Lacks, Setup, cuwake, expect, output_of, say

LEFT_FREE = 16 << 30
MADV_POPULATE_WRITE = 23


def free_bytes() -> int:
    return int(re.findall(r"MemAvailable: +(\d+) kB", Path("/proc/meminfo").read_text())[0]) << 10


@contextmanager
def host_filled() -> Iterator[None]:
    with mmap.mmap(-1, max(free_bytes() - LEFT_FREE, mmap.PAGESIZE), mmap.MAP_PRIVATE) as filler:
        filler.madvise(mmap.MADV_HUGEPAGE)
        filler.madvise(MADV_POPULATE_WRITE)
        yield


def through_a_store(setup: Setup, server: Server) -> None:
    fill_cache(server)
    digest = server.call_worker("digest_memory")
    with tempfile.TemporaryDirectory(dir=setup.disk) as store, host_filled():
        free = free_bytes()
        say(f"{free / 2**30:.1f} GiB of host memory is free")
        out = cuwake("checkpoint", str(server.pid), "--to", store)
        stored = out["stored"]["written_bytes"]
        say(f"{stored / 2**30:.1f} GiB went to the store in {out['seconds']:.1f} s")
        say(f"it came back in {cuwake('restore', str(server.pid))['seconds']:.1f} s")
    expect(stored > free, "it would have fitted in host memory")
    expect(server.call_worker("digest_memory") == digest, "the weights or the cache have changed")
    say("the digest of the weights and the cache is the same")


def vllm(setup: Setup) -> None:
    setup.needs_gpu()
    if "free on the host" not in output_of("cuwake", "doctor"):
        raise Lacks("a host without a cgroup's memory limit, which filling it would exceed")
    with running(setup, "llama", f"{setup.vllm} {VLLM_FULL}", "--engine direct") as server:
        through_a_store(setup, server)
