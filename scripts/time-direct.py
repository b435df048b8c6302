#!/usr/bin/env python3
"""Times and checks an OpenAI-compatible server that fills the GPU, and so has no twin beside it.

cycles  the first and the warm cycle, what is left on the GPU, and that the answer stays the same
load    cycles under one stream, whose every answer must be the same, then under eight at once
decode  tokens a second in one stream
"""

import argparse
import statistics
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from served import Answer, Server, output_of, seconds

TOKENS = 128


def reference(server: Server) -> Answer:
    # The first request fills the prefix cache, which changes the bits of later ones.
    server.answer(8)
    return server.answer(TOKENS)


def cycles(server: Server, count: int) -> None:
    expected, times, left = reference(server), [], set()

    def note_what_is_left() -> None:
        left.add(output_of("nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader").strip())

    for _ in range(1 + count):
        times.append(server.cycle(note_what_is_left))
        if len(expected) != TOKENS or server.answer(TOKENS) != expected:
            sys.exit("the answer differs after a cycle")
    print("each cycle:", ", ".join(f"{out:.2f} + {back:.2f}" for out, back in times))
    out, back = (statistics.median(way) for way in zip(*times[1:] or times, strict=True))
    print(f"median of {count} warm: {out:.3f} + {back:.3f} s; identical answers; left on the GPU: {left}")
    print(output_of("cuwake", "status", server.target))


def load(server: Server, count: int) -> None:
    expected = reference(server)

    def stream(done: threading.Event) -> list[Answer]:
        answers = []
        while not done.is_set():
            answers.append(server.answer(TOKENS))
        return answers

    # Streams that share a batch get other bits, with or without a cycle.
    for streams, rounds in [(1, count), (8, count // 5)]:
        done = threading.Event()
        with ThreadPoolExecutor(streams) as threads:
            running = [threads.submit(stream, done) for _ in range(streams)]
            try:
                for _ in range(rounds):
                    time.sleep(0.15)
                    server.cycle()
            finally:
                done.set()
        answers = [answer for thread in running for answer in thread.result()]
        complete, same = sum(len(answer) == TOKENS for answer in answers), answers.count(expected)
        print(
            f"{streams} streams, {rounds} cycles: {len(answers)} answers, {complete} complete, {same} identical"
        )
        if complete != len(answers) or (streams == 1 and same != len(answers)):
            sys.exit("an answer is wrong")


def decode(server: Server, count: int) -> None:
    reference(server)
    rates = [256 / seconds(lambda: server.answer(256)) for _ in range(count)]
    print(f"decoding: {statistics.median(rates):.1f} tokens/s ({min(rates):.1f} to {max(rates):.1f})")


def main() -> None:
    tasks = {"cycles": cycles, "load": load, "decode": decode}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("task", choices=tasks)
    parser.add_argument("target", help="the server's name or pid")
    parser.add_argument("port", type=int)
    parser.add_argument("count", type=int, help="of warm cycles, or of answers to time")
    arguments = parser.parse_args()
    tasks[arguments.task](Server(arguments.target, arguments.port), arguments.count)


if __name__ == "__main__":
    main()
