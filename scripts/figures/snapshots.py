"""The time from a snapshot to the first token, with the answer checked."""

import ctypes
import json
import os
import subprocess
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from .engines import fill_cache
from .server import SGLANG_SMALL, VLLM_FULL, VLLM_SMALL, Answer, Server, end_restored, running, tree
from .setup import Lacks, Setup, cuwake, say, seconds

TOKENS = 32
PR_SET_CHILD_SUBREAPER = 36
READY_FOR_CRIU = "--engine direct --for-snapshot"
# `cuwake snapshot` passes these too, so the baseline does the same work.
CRIU_FLAGS = (
    "--shell-job --tcp-established --skip-in-flight --network-lock=skip --file-locks --link-remap "
    "--manage-cgroups=ignore --ghost-limit=1G"
)


@contextmanager
def new_store(setup: Setup, parent: Path = Path("/dev/shm")) -> Iterator[Path]:
    if not setup.criu or os.geteuid() != 0:
        raise Lacks("--criu, and root")
    with tempfile.TemporaryDirectory(dir=parent) as store:
        yield Path(store)


def save(server: Server, store: Path, *flags: str) -> None:
    saved = cuwake("snapshot", "save", server.name, "timed", "--store", str(store), *flags)
    sizes = ", ".join(f"{key} {value / 2**30:.3f} GiB" for key, value in saved.items() if "bytes" in key)
    say(f"saved in {saved['seconds']:.1f} s: {sizes}")


def first_token(server: Server, expected: Answer, since: float) -> None:
    server.answer(1)
    took = time.perf_counter() - since
    server.check(expected)
    say(f"first token after {took:.2f} s, and an identical answer")


@contextmanager
def started(server: Server, store: Path, *flags: str, name: str = "timed") -> Iterator[dict[str, float]]:
    """Gives the command's report."""
    # The server keeps the command's stdout.
    command = ["cuwake", "snapshot", "start", name, "--store", str(store), "--detach", "--json", *flags]
    output = server.log.with_suffix(f".{server.port}.started")
    with output.open("w") as log:
        subprocess.run(command, check=True, stdin=subprocess.DEVNULL, stdout=log)
    text = output.read_text()
    report = json.JSONDecoder().raw_decode(text, text.index('{\n  "snapshot"'))[0]
    try:
        yield report
    finally:
        end_restored(report["pid"])


def start(server: Server, store: Path, expected: Answer, *flags: str, name: str = "timed") -> None:
    since = time.perf_counter()
    with started(server, store, *flags, name=name) as report:
        first_token(server, expected, since)
        say(", ".join(f"{key} {value:.2f}" for key, value in report.items() if "seconds" in key))


def two_copies(server: Server, store: Path, expected: Answer, name: str = "timed") -> None:
    copies = [replace(server, port=server.port + 20 + number) for number in range(2)]
    with started(copies[0], store, "--port", str(copies[0].port), name=name):
        with (
            started(copies[1], store, "--port", str(copies[1].port), name=name),
            ThreadPoolExecutor() as threads,
        ):
            list(threads.map(lambda copy: copy.check(expected), copies))
        copies[0].check(expected)
    say("two copies answer alike at once, and one after the other has ended")


def time_to_read(store: Path) -> float:
    """What it takes to read every stored byte from a cold cache, and do nothing with it."""

    def forget() -> None:
        os.sync()
        for chunk in chunks:
            with chunk.open("rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

    chunks = list(store.glob("chunks/*/*"))
    forget()
    with ThreadPoolExecutor(16) as threads:
        took = seconds(lambda: sum(threads.map(lambda chunk: len(chunk.read_bytes()), chunks)))
    forget()
    return took


def resident(server: Server) -> str:
    pages = sum(int(Path(f"/proc/{pid}/statm").read_text().split()[1]) for pid in tree(server.pid))
    return f"{pages * os.sysconf('SC_PAGESIZE') / 2**30:.2f} GiB"


def large(setup: Setup) -> None:
    with new_store(setup) as memory, new_store(setup, setup.disk) as disk:
        with running(setup, "llama", f"{setup.vllm} {VLLM_FULL}", READY_FOR_CRIU) as server:
            expected, before = server.reference(TOKENS), resident(server)
            out = cuwake("checkpoint", server.name, "--to", str(disk))
            say(f"the processes' memory: {before} before, {resident(server)} while parked on the disk")
            back = cuwake("restore", server.name)["seconds"]
            say(f"parking: {out['seconds']:.2f} + {out['stored']['seconds']:.2f} s, and {back:.2f} s back")
            save(server, memory)
            for _ in range(3):
                server.check(expected)
            save(server, memory)
            save(server, disk, "--end")
        for _ in range(2):
            start(server, memory, expected)
        say(f"reading the store on the disk takes {time_to_read(disk):.2f} s")
        start(server, disk, expected)


def sglang(setup: Setup) -> None:
    with new_store(setup) as store:
        with running(setup, "sglang", f"{setup.sglang} {SGLANG_SMALL}", READY_FOR_CRIU) as server:
            expected = server.reference(TOKENS)
            save(server, store, "--end")
        for _ in range(2):
            start(server, store, expected)


def against_bare(setup: Setup) -> None:
    command = f"{setup.vllm} {VLLM_SMALL}"
    with new_store(setup) as store:
        with running(setup, "llama", command, READY_FOR_CRIU) as server:
            fill_cache(server)
            expected = server.reference(TOKENS)
            save(server, store, "--end")
        start(server, store, expected)
        two_copies(server, store, expected)

    def criu(*action: str) -> None:
        places = ["--images-dir", str(images), "--libdir", str(images)]
        subprocess.run(["criu", *action, *CRIU_FLAGS.split(), *places], check=True, stdin=subprocess.DEVNULL)

    say("CRIU and the driver alone:")
    # CRIU needs the old pids free, and pid 1 of a container may not reap the orphans that a dump leaves.
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    with new_store(setup) as images:
        # cuwake only turns io_uring off for this one.
        with running(setup, "bare", f"env -u LD_PRELOAD {command}", "--for-snapshot") as server:
            fill_cache(server)
            expected, pids = server.reference(TOKENS), tree(server.pid)
            cuwake("checkpoint", str(server.pid))
            criu("dump", "--tree", str(server.pid))
        for pid in pids:
            with suppress(ChildProcessError):
                os.waitpid(pid, 0)
        started = time.perf_counter()
        criu("restore", "--restore-detached")
        try:
            say(f"CRIU took {time.perf_counter() - started:.2f} s")
            cuwake("restore", str(server.pid))
            first_token(server, expected, started)
        finally:
            end_restored(server.pid)
