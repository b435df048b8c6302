"""The commands' JSON. The manual says what each field means."""

from __future__ import annotations

from typing import Any, Literal, TypedDict

State = Literal["running", "locked", "checkpointing", "checkpointed", "restoring", "failed", "busy"]


class Report(TypedDict):
    target: str
    state: State
    changed: bool
    bytes: int | None
    seconds: float
    gb_per_second: float | None
    kept_bytes: int | None
    processes: list[dict[str, Any]]
    unchecked: list[str]
    stored: dict[str, Any] | None


# `in` is a keyword.
SwapReport = TypedDict("SwapReport", {"out": Report, "in": Report, "seconds": float})


class ProcessStatus(TypedDict):
    name: str | None
    pid: int
    uid: int
    command: str | None
    state: State
    path: Literal["direct", "staged", "driver"]
    gpus: list[str]
    gpu_bytes: int | None
    direct_bytes: int | None
    image_bytes: int | None
    keeps_context: bool
    wakes_by_itself: bool
    parked: dict[str, str] | None
    pool: dict[str, Any] | None
    last_cycle: dict[str, Any] | None
    shim_version: str | None
    hazards: list[str]
    notes: list[str]
