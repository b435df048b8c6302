#!/usr/bin/env python3
"""Times a server's first token from a snapshot, and checks that its answer is the one from before. Run it as root.

save   saves it twice, with requests in between, and ends it
start  starts it from the snapshot, then checkpoints and ends it
bare   does both with CRIU and the driver alone, for a server without the shim whose log is opened to append
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from served import Server, output_of, seconds

TOKENS = 32
CRIU_FLAGS = "--shell-job --tcp-established --network-lock=skip --file-locks --link-remap --ghost-limit=1G"


def cuwake(*arguments: str) -> Any:
    return json.loads(output_of("cuwake", *arguments, "--json"))


def tree(pid: int) -> list[int]:
    children = [
        child
        for task in Path(f"/proc/{pid}/task").iterdir()
        for child in (task / "children").read_text().split()
    ]
    return [pid, *(below for child in children for below in tree(int(child)))]


def end(root: int) -> None:
    # Killing a restored process that holds the GPU is reported to freeze some hosts.
    cuwake("checkpoint", str(root))
    for pid in tree(root):
        os.kill(pid, signal.SIGKILL)
    time.sleep(2)


def remember_answer(server: Server, reference: Path) -> None:
    # The first request fills the prefix cache, which changes the bits of later ones.
    server.answer(8)
    reference.write_text(json.dumps(server.answer(TOKENS)))


def check_answer(server: Server, reference: Path, since: float) -> None:
    server.answer(1)
    print(f"first token after {time.perf_counter() - since:.2f} s", flush=True)
    if json.dumps(server.answer(TOKENS)) != reference.read_text():
        sys.exit("the answer differs")
    print("identical tokens and log-probabilities", flush=True)


def save(server: Server, store: Path, reference: Path) -> None:
    remember_answer(server, reference)
    for flags in ([], ["--end"]):
        for _ in range(3):
            server.answer(TOKENS)
        report = cuwake("snapshot", "save", server.target, "timed", "--store", str(store), *flags)
        sizes = ", ".join(f"{key} {value / 2**30:.3f} GiB" for key, value in report.items() if "bytes" in key)
        print(f"saved in {report['seconds']:.1f} s: {sizes}", flush=True)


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


def start(server: Server, store: Path, reference: Path, is_cold: bool) -> None:
    if is_cold:
        print(f"reading the store takes {time_to_read(store):.2f} s", flush=True)
    # The server keeps the command's stdout.
    command = ["cuwake", "snapshot", "start", "timed", "--store", str(store), "--detach", "--json"]
    with reference.with_suffix(".log").open("w+") as log:
        started = time.perf_counter()
        subprocess.run(command, check=True, stdin=subprocess.DEVNULL, stdout=log)
    text = reference.with_suffix(".log").read_text()
    report = json.JSONDecoder().raw_decode(text, text.index('{\n  "snapshot"'))[0]
    try:
        check_answer(server, reference, started)
        print(
            ", ".join(f"{key} {value:.2f}" for key, value in report.items() if "seconds" in key), flush=True
        )
    finally:
        end(report["pid"])


def bare(server: Server, images: Path, reference: Path) -> None:
    def criu(*action: str) -> None:
        (images / "no-plugins").mkdir(parents=True, exist_ok=True)
        places = ["--images-dir", str(images), "--libdir", str(images / "no-plugins")]
        subprocess.run(["criu", *action, *CRIU_FLAGS.split(), *places], check=True, stdin=subprocess.DEVNULL)

    remember_answer(server, reference)
    pids = tree(int(server.target))
    cuwake("checkpoint", server.target)
    criu("dump", "--tree", server.target)
    while any(Path(f"/proc/{pid}").exists() for pid in pids):
        time.sleep(0.1)
    started = time.perf_counter()
    criu("restore", "--restore-detached")
    try:
        print(f"CRIU took {time.perf_counter() - started:.2f} s", flush=True)
        cuwake("restore", server.target)
        check_answer(server, reference, started)
    finally:
        end(int(server.target))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("task", choices=["save", "start", "bare"])
    parser.add_argument("target", help="the server's name, or its pid for bare")
    parser.add_argument("port", type=int)
    parser.add_argument("store", type=Path, help="a directory; the expected answer is kept beside it")
    parser.add_argument(
        "--cold", action="store_true", help="first time a plain read of the store from its disk"
    )
    arguments = parser.parse_args()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("terminated"))
    server, store = Server(arguments.target, arguments.port), arguments.store
    reference = store.with_suffix(".json")
    if arguments.task == "start":
        start(server, store, reference, arguments.cold)
    else:
        {"save": save, "bare": bare}[arguments.task](server, store, reference)


if __name__ == "__main__":
    main()
