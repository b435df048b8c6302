"""Real vLLM and SGLang through cycles, with their answers checked."""

import itertools
import random
import re
import statistics
import subprocess
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from .server import SGLANG_SMALL, VLLM_FULL, VLLM_SMALL, Answer, Server, running, running_beside_twin
from .setup import (
    Cycle,
    Setup,
    cuwake,
    expect,
    helper_running,
    medians,
    output_of,
    report,
    say,
    seconds,
    stay_off,
)

TOKENS = 128


def fill_cache(server: Server) -> None:
    server.call_worker("fill_cache")
    server.open(f"/reset_prefix_cache?model={server.name}", {}).read()


def decoding_rate(server: Server) -> float:
    return 256 / seconds(lambda: server.answer(256))


def checked_cycles(server: Server, expected: Answer, rounds: range) -> list[Cycle]:
    def one() -> Cycle:
        cycle = server.cycle(stay_off)
        server.check(expected)
        return cycle

    return [one() for _ in rounds]


def against_twin(setup: Setup, ours: Server, twin: Server, expected: Answer) -> Cycle:
    """Each holds the GPU open for the other. Returns the baseline."""
    twin.answer(8)
    first, baseline = twin.cycle(), twin.cycle()
    report("driver alone, first", [first])
    report("driver alone, warm", [baseline])
    report("staged, first", checked_cycles(ours, expected, range(1)), baseline)
    report("staged, warm", checked_cycles(ours, expected, setup.times(5)), baseline)
    return baseline


def cycle_from_outside(server: Server, command: Path) -> Cycle:
    pids = [str(process["pid"]) for process in server.processes()]

    def toggle_all() -> None:
        calls = [subprocess.Popen([command, "--toggle", "--pid", pid]) for pid in pids]
        expect({call.wait() for call in calls} == {0}, "the toggle failed")

    return seconds(toggle_all), seconds(toggle_all)


def shim_cpu_nanoseconds(server: Server) -> int:
    tasks = [
        task for process in server.processes() for task in Path(f"/proc/{process['pid']}/task").iterdir()
    ]
    nanoseconds = 0
    for task in tasks:
        try:
            if (task / "comm").read_text().startswith(("cuwake-copy", "cuwake-pool")):
                nanoseconds += int((task / "schedstat").read_text().split()[0])
        except OSError:
            continue
    return nanoseconds


def vllm_staged(setup: Setup) -> None:
    with running_beside_twin(setup, "llama", f"{setup.vllm} {VLLM_SMALL}") as (ours, twin):
        for server in (ours, twin):
            fill_cache(server)
        expected = ours.reference(256)
        baseline = against_twin(setup, ours, twin, expected)
        ours.check(expected, ours.cycle)
        if setup.nvidia:
            report("from outside", [cycle_from_outside(ours, setup.nvidia) for _ in setup.times(3)], baseline)
            ours.check(expected)
        say("identical tokens and log-probabilities after each, and with a cycle in mid-stream")

        cpu_before = shim_cpu_nanoseconds(ours)
        rounds = [(decoding_rate(ours), decoding_rate(twin)) for _ in setup.times(5)]
        with_shim, without = medians(rounds)
        say(f"decoding: {with_shim:.1f} tokens/s with the shim, {without:.1f} without")
        say(f"CPU used by the shim's threads meanwhile: {shim_cpu_nanoseconds(ours) - cpu_before} ns")


def sglang(setup: Setup) -> None:
    command = f"{setup.sglang} {SGLANG_SMALL}"
    with running_beside_twin(setup, "sglang", command) as (ours, twin):
        against_twin(setup, ours, twin, ours.reference(32))
    with running(setup, "sglang", command, "--engine direct") as ours:
        report("direct, warm", checked_cycles(ours, ours.reference(32), range(4))[1:])


def capacity_and_decoding(setup: Setup, server: Server) -> None:
    capacities = re.findall(r"GPU KV cache size: (\S+) tokens", server.log.read_text()) or ["unknown"]
    rates = [decoding_rate(server) for _ in setup.times(7)]
    say(f"the cache holds {capacities[-1]} tokens; decoding: {statistics.median(rates):.1f} tokens/s")


def trace_cycle(setup: Setup, server: Server, title: str, *flags: str) -> None:
    for step, *its_flags in (("checkpoint", *flags), ("restore",)):
        trace = setup.logs / f"{server.name}-{title}-{step}.json"
        output_of("cuwake", step, server.name, *its_flags, "--trace", str(trace))
        stay_off()


def with_context_kept(setup: Setup, server: Server, count: int, expected: Answer | None = None) -> None:
    """The shim pins its copies in the second cycle, which must leave it the time."""

    def cycle(while_parked: Callable[[], object] = stay_off) -> Cycle:
        times = server.cycle(while_parked, "--keep-context")
        if expected is not None:
            server.check(expected)
        return times

    report("context kept, first", [cycle()])
    cycle(lambda: time.sleep(0.5 if setup.is_rehearsal else 2.5))
    pinned = sum(process["pool"]["pinned_bytes"] for process in server.processes() if process["pool"])
    report(f"context kept, {pinned / 2**30:.1f} GiB pinned", [cycle() for _ in setup.times(count)])


def with_cache_unused(setup: Setup, server: Server) -> None:
    expected = server.reference(TOKENS)
    report("cache unused, first", checked_cycles(server, expected, range(1)))
    report("cache unused, warm", checked_cycles(server, expected, setup.times(5)))
    server.cycle(lambda: say(f"left on the GPU: {setup.used_on_gpu()}"))
    trace_cycle(setup, server, "alone")
    with helper_running():
        report("the same, with the helper", checked_cycles(server, expected, setup.times(5)))
        server.cycle(lambda: say(f"left on the GPU: {setup.used_on_gpu()}"))
        trace_cycle(setup, server, "helped")
    with_context_kept(setup, server, 5, expected)
    server.cycle(lambda: say(f"left on the GPU: {setup.used_on_gpu()}"), "--keep-context")
    trace_cycle(setup, server, "kept", "--keep-context")
    last = cuwake("checkpoint", server.name, "--keep-context")["processes"]
    cuwake("restore", server.name)
    data = sum(process["unchanged_bytes"] + process["copied_bytes"] for process in last)
    saved = sum(process["saved_by_packing_bytes"] for process in last)
    say(f"{data / 2**30:.2f} GiB of data takes {1 - saved / data:.3f} of that in host memory")
    report("a plain cycle, which unpins", checked_cycles(server, expected, range(1)))
    capacity_and_decoding(setup, server)


def vllm_one_queue(setup: Setup) -> None:
    command = f"env CUDA_DEVICE_MAX_CONNECTIONS=1 {setup.vllm} {VLLM_FULL}"
    with running(setup, "one-queue", command, "--engine direct") as server:
        with_cache_unused(setup, server)


def vllm_direct(setup: Setup) -> None:
    with running(setup, "llama", f"{setup.vllm} {VLLM_FULL}", "--engine direct") as server:
        with_cache_unused(setup, server)
        with_cache_filled(setup, server)


def with_cache_filled(setup: Setup, server: Server) -> None:
    fill_cache(server)
    digest = server.call_worker("digest_memory")
    report("all of the cache changed", [server.cycle(stay_off)])
    report("cache filled and unchanged", [server.cycle(stay_off) for _ in setup.times(3)])
    with helper_running():
        report("the same, with the helper", [server.cycle(stay_off) for _ in setup.times(3)])
    with_context_kept(setup, server, 3)
    expect(server.call_worker("digest_memory") == digest, "the weights or the cache have changed")
    say("identical answers after each cycle with the cache unused, and digests after the others")
    if not setup.is_rehearsal:
        dropping_the_cache(server)


def dropping_the_cache(server: Server) -> None:
    """vLLM must have the cuwake wheel beside it."""
    expected, cycles = server.reference(TOKENS), []
    with helper_running():
        for _ in range(3):
            fill_cache(server)
            cycles.append(server.cycle(stay_off, "--drop-cache"))
            expect(server.reference(TOKENS) == expected, "the answer differs")
    report("cache filled and dropped, with the helper", cycles)


def vllm_plain(setup: Setup) -> None:
    with running(setup, "plain", f"{setup.vllm} {VLLM_FULL}", None) as server:
        expected = server.reference(TOKENS)
        capacity_and_decoding(setup, server)
        report("driver alone, first", checked_cycles(server, expected, range(1)))


def vllm_load(setup: Setup) -> None:
    with running(setup, "llama", f"{setup.vllm} {VLLM_FULL}", "--engine direct") as server:
        under_load(server, 1, len(setup.times(100)))
        under_load(server, 8, len(setup.times(5)))


def mixed_cycles(server: Server, count: int, dice: random.Random) -> None:
    """Each has one checkpoint, or two of which the second goes further."""
    kinds = [[""], ["--free 8MiB"], ["--keep-context"], ["--free 60GiB"], ["--keep-context", ""]]
    for kind in itertools.islice(itertools.cycle(kinds), count):
        time.sleep(dice.uniform(0.02, 0.15))
        for flags in kind:
            output_of("cuwake", "checkpoint", str(server.pid), *flags.split())
        if kind == ["--keep-context"]:
            # The restore comes while the shim pins its copies, or after.
            time.sleep(dice.uniform(0.3, 0.6))
        output_of("cuwake", "restore", str(server.pid))


def under_load(server: Server, streams: int, count: int) -> None:
    """That many cycles without the helper, and as many with it."""
    expected, done, dice = server.reference(TOKENS), threading.Event(), random.Random(0)

    def stream() -> list[Answer]:
        answers = []
        while not done.is_set():
            answers.append(server.answer(TOKENS))
        return answers

    with ThreadPoolExecutor(streams) as threads:
        clients = [threads.submit(stream) for _ in range(streams)]
        try:
            mixed_cycles(server, count, dice)
            with helper_running():
                mixed_cycles(server, count, dice)
        finally:
            done.set()
    answers = [answer for client in clients for answer in client.result()]
    complete, same = sum(len(answer) == TOKENS for answer in answers), answers.count(expected)
    say(f"{streams} streams, {2 * count} cycles: {len(answers)} answers, {same} identical")
    # Streams that share a batch get other bits, with or without a cycle.
    expect(complete == len(answers) and (streams > 1 or same == complete), "an answer is wrong")
