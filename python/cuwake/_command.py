"""Runs the command, and turns its exit codes into exceptions."""

from __future__ import annotations

import json
import logging
import os
import re
import shutil
import subprocess
from collections.abc import Sequence
from functools import cache
from importlib import metadata
from typing import Any


class Error(Exception):
    """The base of the others. Its text names the cause, and the state of each process."""


class Failed(Error):
    """A step has failed, or there is no such target."""


class UsageError(Error, ValueError):
    """An argument or a setting is wrong."""


class Refused(Error):
    """A check has refused it, as for lack of room. Nothing has changed."""


@cache
def program() -> str:
    """The wheel's own command, since its environment need not be on PATH."""
    files = [file for package in metadata.distributions(name="cuwake") for file in package.files or []]
    own = [str(file.locate()) for file in files if file.name == "cuwake"]
    found = own[0] if own else shutil.which("cuwake")
    if found is None:
        raise Failed("the cuwake command is not installed; install the wheel, or put it on PATH")
    return found


def run(verb: str, targets: Sequence[object], **flags: object) -> Any:
    """A flag that is True stands alone, and one that is False or None is left out."""
    given = {"--" + name.replace("_", "-"): value for name, value in flags.items()}
    words = [
        flag if value is True else f"{flag}={value}"
        for flag, value in given.items()
        if value is not None and value is not False
    ]
    # With the shim, the command would count as a process of the target that it runs below.
    preloads = [
        entry for entry in re.split("[: ]", os.environ.get("LD_PRELOAD", "")) if "libcuwake" not in entry
    ]
    done = subprocess.run(
        [program(), verb, "--json", *words, "--", *map(str, targets)],
        env={**os.environ, "LD_PRELOAD": ":".join(preloads)},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        encoding="utf-8",
        errors="replace",
        check=False,
    )
    said = done.stderr.strip().removeprefix("cuwake: ")
    if done.returncode != 0:
        kinds: dict[int, type[Error]] = {2: UsageError, 3: Refused}
        raise kinds.get(done.returncode, Failed)(said or f"cuwake {verb} ended with code {done.returncode}")
    if said:
        logging.getLogger("cuwake").warning("%s", said)
    return json.loads(done.stdout)
