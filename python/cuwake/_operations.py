"""The operations. Times are in seconds, and a keyword means what the command's flag of that name does."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Union, cast

from cuwake._command import run
from cuwake._reports import ProcessStatus, Report, SwapReport

Target = Union[str, int]
"""A name or a pid, with every CUDA process below it, or what `myself` returns."""


def myself(*, children: bool = True) -> Target:
    """This process. Without `children`, a server that it has spawned is a target of its own."""
    return os.getpid() if children else f"@{os.getpid()}"


def _time(seconds: float | None) -> str | None:
    return None if seconds is None else f"{seconds:f}"


def _pairs(device_map: Mapping[str, str] | None) -> str | None:
    return ",".join(f"{old}={new}" for old, new in (device_map or {}).items()) or None


def checkpoint(
    target: Target,
    *,
    keep_context: bool = False,
    free: int | None = None,
    to: str | os.PathLike[str] | None = None,
    drop_cache: bool = False,
    lock_timeout: float | None = None,
    timeout: float | None = None,
    force: bool = False,
) -> Report:
    """Takes the target off the GPU. Its CUDA calls wait until it is restored. `free` is in bytes."""
    report = run(
        "checkpoint",
        [target],
        keep_context=keep_context,
        free=None if free is None else f"{free}B",
        to=None if to is None else os.fspath(to),
        drop_cache=drop_cache,
        lock_timeout=_time(lock_timeout),
        timeout=_time(timeout),
        force=force,
    )
    return cast(Report, report)


def restore(
    target: Target,
    *,
    wait: float = 0,
    device_map: Mapping[str, str] | None = None,
    timeout: float | None = None,
    force: bool = False,
) -> Report:
    """Brings the target back, and waits up to `wait` for room."""
    report = run(
        "restore",
        [target],
        wait=_time(wait),
        device_map=_pairs(device_map),
        timeout=_time(timeout),
        force=force,
    )
    return cast(Report, report)


def swap(
    leaving: Target,
    arriving: Target,
    *,
    free_all: bool = False,
    drop_cache: bool = False,
    wait: float = 0,
    device_map: Mapping[str, str] | None = None,
    lock_timeout: float | None = None,
    timeout: float | None = None,
    force: bool = False,
) -> SwapReport:
    """Checkpoints one target to make room for another. If that cannot be restored, the first comes back."""
    report = run(
        "swap",
        [leaving, arriving],
        free_all=free_all,
        drop_cache=drop_cache,
        wait=_time(wait),
        device_map=_pairs(device_map),
        lock_timeout=_time(lock_timeout),
        timeout=_time(timeout),
        force=force,
    )
    return cast(SwapReport, report)


def status(target: Target | None = None) -> list[ProcessStatus]:
    """Of the target's processes, or of all that have the shim."""
    return cast(list[ProcessStatus], run("status", [] if target is None else [target])["processes"])


@contextmanager
def off_gpu(target: Target, *, keep_context: bool = False, wait: float = 30) -> Iterator[Report]:
    """Keeps the target off the GPU for a block, and then restores it, after an exception too.

    One that a person had checkpointed before stays so. If it is this process, a CUDA call inside the block never returns.
    """
    was_in_use = any(it["state"] != "checkpointed" or it["wakes_by_itself"] for it in status(target))
    report = checkpoint(target, keep_context=keep_context)
    try:
        yield report
    finally:
        if was_in_use:
            restore(target, wait=wait)
