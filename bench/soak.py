"""Soaks `penstock serve` on loopback, and exits with 1 if it breaks a promise. See docs/faults.md.

Other flags go to the server, as in `soak.py -m MODEL --device cuda`. Without -m or --config the
model is a tiny one with random weights. It needs Linux, and only the standard library.
"""

import argparse
import asyncio
import hashlib
import itertools
import json
import os
import random
import re
import resource
import shutil
import signal
import statistics
import sys
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path

import soak_requests as requests
from common import HERE, PENSTOCK, positive, program
from random_tokenizer import random_vocabulary, write_tokenizer
from soak_client import HANG_SECONDS, Connection, Reply, Server, Violation, started
from soak_requests import CONTEXT, Case

N_CLIENTS, N_IDLE, N_SLOTS, N_QUEUED = 64, 1000, 32, 64
N_PLACES = N_SLOTS + N_QUEUED
KINDS = {"read": 60, "read slowly": 5, "left": 14, "stalled": 1, "bad": 12, "probe": 8}
NEW_CASE_SHARE, RECENT_CASES = 1 / 12, 48
N_SAMPLES = 20
MOST_GROWTH, MOST_GROWTH_MIB, MOST_IDLE_COST = 1.02, 1, 1.15
SERVER_FLAGS = [
    *("--parallel", N_SLOTS, "--max-queue", N_QUEUED, "--ctx-size", CONTEXT),
    *("--cache-tokens", CONTEXT),
    *("--queue-timeout", 0, "--idle-timeout", 0, "--drain-timeout", HANG_SECONDS),
]


@dataclass(frozen=True)
class Size:
    """How much each part does. With `is_judged` false, no time and no memory can fail the run."""

    mix_seconds: float
    mix_requests: float
    idle_rounds: int
    round_seconds: float
    is_judged: bool


QUICK = Size(float("inf"), 400, 1, 0, is_judged=False)


def digest(case: Case, reply: Reply) -> bytes:
    return hashlib.blake2b(requests.lasting_part(case, reply.body), digest_size=8).digest()


@dataclass
class Soak:
    seed: int
    size: Size
    violations: Counter[str] = field(default_factory=Counter)
    counts: Counter[tuple[str, str]] = field(default_factory=Counter)  # by route and kind
    # By case: its replies' digests, and the most of its prompt that one found in the cache
    digests: defaultdict[int, Counter[bytes]] = field(default_factory=lambda: defaultdict(Counter))
    most_cached: Counter[int] = field(default_factory=Counter)
    n_cases: int = 1
    n_evicted: int = 0
    n_files: int = 0  # that the server has open at its start

    def require(self, condition: object, violation: str, detail: object = "") -> None:
        if not condition:
            if not self.violations[violation]:
                print(f"VIOLATION: {violation}. {detail}"[:2000])
            self.violations[violation] += 1

    def case(self, number: int) -> Case:
        return requests.make_case(self.seed, number)

    def take(self, case: Case, reply: Reply) -> bool:
        """Keeps a reply for the comparison. False for a proper refusal by a busy server."""
        if reply.status == (529 if case.route == requests.MESSAGES else 503):
            self.require(b"Retry-After: " in reply.head, "a refusal has no Retry-After")
            self.require(b"--max-queue" in reply.body, "a refusal has another cause", reply.body)
            return False
        is_good = reply.status == 200 and requests.is_whole(case, reply.body)
        self.require(is_good, "a good request failed", (case, reply.status, reply.body[-500:]))
        self.digests[case.number][digest(case, reply)] += 1
        return True

    async def run(self, connection: Connection, case: Case) -> bool:
        cached_before = self.most_cached[case.number]
        reply = await connection.ask(case.request)
        if not self.take(case, reply):
            return False
        cached = requests.cached_tokens(reply.body)
        self.n_evicted += cached < cached_before
        self.most_cached[case.number] = max(self.most_cached[case.number], cached)
        return True


async def together(jobs: Iterable[Awaitable[object]]) -> None:
    """The first failure ends the others."""
    tasks = [asyncio.ensure_future(job) for job in jobs]
    try:
        await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()


async def wait_for(what: str, condition: Callable[[], Awaitable[bool]]) -> None:
    deadline = time.monotonic() + HANG_SECONDS
    while not await condition():
        if time.monotonic() > deadline:
            raise Violation(f"it never came about that {what}")
        await asyncio.sleep(0.01)


async def wait_for_sockets(server: Server, count: int) -> None:
    async def has_them() -> bool:
        return server.open_sockets() == count

    await wait_for(f"the server had {count} sockets open", has_them)


def n_active(metrics: dict[str, float]) -> int:
    return int(metrics["vllm:num_requests_running"] + metrics["vllm:num_requests_waiting"])


# ---- The mix ----


async def leave(connection: Connection, case: Case, generator: random.Random) -> None:
    """While sending, at once, a moment later, or after a piece of the reply."""
    moment = generator.randrange(4)
    cut = generator.randrange(len(case.request)) if moment == 0 else None
    await connection.send(case.request[:cut])
    if moment == 2:
        await asyncio.sleep(generator.random() / 10)
    elif moment == 3:
        async with asyncio.timeout(HANG_SECONDS):
            await connection.receive()
    connection.close(resets=generator.random() < 0.5)


async def client(soak: Soak, server: Server, number: int, turns: Iterator[object]) -> None:
    generator = random.Random(f"{soak.seed} client {number}")
    with Connection(server.port) as connection, Connection(server.port, is_slow=True) as slow:
        for _ in turns:
            (kind,) = generator.choices(list(KINDS), list(KINDS.values()))
            soak.n_cases += generator.random() < NEW_CASE_SHARE
            case = soak.case(
                generator.randrange(max(1, soak.n_cases - RECENT_CASES), soak.n_cases + 1)
            )
            route = case.route
            if kind == "bad":
                route, request, status = generator.choice(requests.BAD)
                reply = await connection.ask(request)
                is_busy = reply.status in (503, 529) and b"--max-queue" in reply.body
                detail = request[:200], reply.status
                soak.require(is_busy or reply.status == status, "a wrong status", detail)
            elif kind == "probe":
                route, request = "other", generator.choice(requests.PROBES)
                soak.require(
                    (await connection.ask(request)).status == 200, "a probe failed", request
                )
            elif kind == "left":
                await leave(connection, case, generator)
            elif kind == "stalled":
                await slow.send(case.request)
                await asyncio.sleep(generator.random() * (2 if soak.size.is_judged else 0.2))
                slow.close()
            elif not await soak.run(slow if kind == "read slowly" else connection, case):
                kind = "shed"
            soak.counts[route, kind] += 1


def print_counts(counts: Counter[tuple[str, str]]) -> None:
    kinds = [*KINDS, "shed"]
    print(f"{'':21}" + "".join(f"{kind:>12}" for kind in kinds))
    for route in [*requests.FEATURES, "other"]:
        print(f"{route:21}" + "".join(f"{counts[route, kind]:12,}" for kind in kinds))


def judge_memory(soak: Soak, samples: list[float]) -> None:
    """The first quarter is for the allocator and the caches to fill."""
    quarter = len(samples) // 4
    early, late = map(statistics.median, [samples[quarter : 2 * quarter], samples[-quarter:]])
    print(f"resident memory: {early:.1f} MiB in the second quarter, {late:.1f} in the last")
    soak.require(late <= early * MOST_GROWTH + MOST_GROWTH_MIB, "memory grew")


async def mix(soak: Soak, server: Server) -> None:
    size, start = soak.size, time.monotonic()
    samples: list[float] = []

    def goes_on(turn: int) -> bool:
        return turn < size.mix_requests and time.monotonic() - start < size.mix_seconds

    async def sample() -> None:
        for index in range(1, N_SAMPLES + 1 if size.is_judged else 0):
            await asyncio.sleep(start + index * size.mix_seconds / N_SAMPLES - time.monotonic())
            samples.append(server.resident_mib())
            print(
                f"{time.monotonic() - start:5.0f} s: {soak.counts.total():9,} requests,"
                f" {samples[-1]:.1f} MiB resident, {server.open_files()} open files"
            )

    # Case 0 is in the cache before the crowd comes, and is asked for again when it has gone.
    with Connection(server.port) as connection:
        for _ in range(2):
            await soak.run(connection, soak.case(0))
        turns = itertools.takewhile(goes_on, itertools.count())
        await together([sample(), *(client(soak, server, i, turns) for i in range(N_CLIENTS))])
        await soak.run(connection, soak.case(0))

    metrics = await server.metrics()
    n_preempted = metrics["vllm:num_preemptions_total"]
    print(f"mix: {soak.counts.total():,} requests in {time.monotonic() - start:.0f} s")
    print_counts(soak.counts)
    print(f"tokens generated: {metrics['vllm:generation_tokens_total']:,.0f}")
    print(f"pre-emptions: {n_preempted:,.0f}; prompts found evicted: {soak.n_evicted:,}")
    soak.require(n_preempted and soak.n_evicted, "the cache never was too small")
    if size.is_judged:
        judge_memory(soak, samples)


async def check_rest(soak: Soak, server: Server, n_sockets: int) -> None:
    async def is_idle() -> bool:
        return n_active(await server.metrics()) == 0

    await wait_for_sockets(server, n_sockets)
    n_files = server.open_files()
    await wait_for("the server was idle", is_idle)
    held = (await server.metrics())["vllm:kv_cache_usage_perc"]
    print(f"at rest: {held:.0%} of the pages held, {n_files} open files ({soak.n_files} at first)")
    soak.require(n_files <= soak.n_files, "files were left open")
    soak.require(held == 0, "pages were not returned")
    filling = {"prompt": [1 + i % 97 for i in range(CONTEXT - 1)], "max_tokens": 1}
    reply = await server.ask(requests.post(requests.COMPLETIONS, filling))
    soak.require(reply.status == 200, "a prompt that needs every page failed", reply.body)


# ---- Idle connections, overload and SIGTERM ----


def long_case(soak: Soak, turn: int) -> Case:
    return soak.case(-1 - turn % N_CLIENTS)


async def time_round(soak: Soak, server: Server) -> tuple[float, float]:
    """Requests a second, and the server's CPU milliseconds for one. Every client asks once, and
    then again until the round's time is up."""
    start, cpu_start, n_done = time.monotonic(), server.cpu_seconds(), 0

    async def repeat(case: Case) -> None:
        nonlocal n_done
        with Connection(server.port) as connection:
            while True:
                soak.require(await soak.run(connection, case), "a request with room was refused")
                n_done += 1
                if time.monotonic() - start >= soak.size.round_seconds:
                    return

    await together(repeat(long_case(soak, turn)) for turn in range(N_CLIENTS))
    return n_done / (time.monotonic() - start), 1e3 * (server.cpu_seconds() - cpu_start) / n_done


async def idle_connections(soak: Soak, server: Server, n_sockets: int) -> float:
    """Returns the requests a second without them. CPU time is judged, since other programs change
    it least."""
    rounds: dict[int, list[tuple[float, float]]] = {0: [], N_IDLE: []}
    for index in range(soak.size.idle_rounds):
        for n_idle in sorted(rounds, reverse=index % 2 == 1):
            with ExitStack() as idle:
                for _ in range(n_idle):
                    await idle.enter_context(Connection(server.port)).open()
                await wait_for_sockets(server, n_sockets + n_idle)
                rounds[n_idle].append(await time_round(soak, server))
                await wait_for_sockets(server, n_sockets + n_idle)
    rates = {n: statistics.median(rate for rate, _ in times) for n, times in rounds.items()}
    costs = {n: statistics.median(cost for _, cost in times) for n, times in rounds.items()}
    for n in rounds:
        print(f"{n:,} idle connections: {rates[n]:.1f} streams/s, {costs[n]:.2f} ms of CPU each")
    if soak.size.is_judged:
        soak.require(costs[N_IDLE] <= MOST_IDLE_COST * costs[0], "idle connections slowed it")
    return rates[0]


def report_overload(soak: Soak, name: str, admitted: list[bool]) -> None:
    n_admitted, n_shed = admitted.count(True), admitted.count(False)
    print(f"{name}: {n_shed:,} shed ({n_shed / len(admitted):.0%}), {n_admitted:,} answered")
    soak.require(n_shed, "no load was shed")
    soak.require(n_admitted >= N_PLACES, "a request with room was refused")


async def burst(soak: Soak, server: Server, n_sockets: int) -> None:
    """The server is stopped while they are sent, so that they arrive at once on any machine."""
    cases = [long_case(soak, turn) for turn in range(3 * N_PLACES)]
    with ExitStack() as stack:
        connections = [stack.enter_context(Connection(server.port)) for _ in cases]
        await together(connection.open() for connection in connections)
        await wait_for_sockets(server, n_sockets + len(cases))
        server.process.send_signal(signal.SIGSTOP)
        await together(c.send(case.request) for c, case in zip(connections, cases, strict=True))
        server.process.send_signal(signal.SIGCONT)
        replies = await asyncio.gather(*(connection.reply() for connection in connections))
    report_overload(
        soak, f"{len(cases)} at once for {N_PLACES} places", [*map(soak.take, cases, replies)]
    )


async def overload(soak: Soak, server: Server, capacity: float) -> None:
    """Requests come on a timetable, whatever becomes of those before them."""
    count = max(round(3 * capacity * 4 * soak.size.round_seconds), 6 * N_PLACES)
    admitted: list[bool] = []

    async def ask(turn: int) -> None:
        with Connection(server.port) as connection:
            admitted.append(await soak.run(connection, long_case(soak, turn)))

    start = time.monotonic()
    async with asyncio.TaskGroup() as tasks:
        for turn in range(count):
            await asyncio.sleep(start + turn / (3 * capacity) - time.monotonic())
            tasks.create_task(ask(turn))
        seconds = time.monotonic() - start
    name = f"{count / seconds / capacity:.1f} times its rate for {seconds:.0f} s"
    report_overload(soak, name, admitted)


async def terminate(soak: Soak, server: Server) -> None:
    cases = [long_case(soak, turn) for turn in range(N_CLIENTS)]

    async def count_accepted() -> int:
        metrics = await server.metrics()
        return n_active(metrics) + int(metrics["vllm:request_success_total"])

    async def has_all() -> bool:
        return await count_accepted() >= n_before + len(cases)

    n_before = await count_accepted()
    with ExitStack() as stack:
        connections = [
            stack.enter_context(Connection(server.port, n % 8 == 0)) for n in range(N_CLIENTS)
        ]
        await together(c.send(case.request) for c, case in zip(connections, cases, strict=True))
        await wait_for("the server had every stream", has_all)
        server.process.send_signal(signal.SIGTERM)
        replies = await asyncio.gather(*(connection.reply() for connection in connections))
        status = server.process.wait(HANG_SECONDS)
    n_whole = sum(map(requests.is_whole, cases, (reply.body for reply in replies)))
    for case, reply in zip(cases, replies, strict=True):
        soak.take(case, reply)
    found = re.search(rb"shutting down: (\d+)", server.log.read_bytes())
    n_open = int(found[1]) if found else 0
    print(f"SIGTERM: {n_whole} of {len(cases)} streams whole, {n_open} under way; status {status}")
    soak.require(n_whole == len(cases), "SIGTERM cut a stream")
    soak.require(status == 0, "the server didn't end cleanly", server.log.read_bytes()[-1500:])
    soak.require(n_open or not soak.size.is_judged, "no stream was under way at SIGTERM")


# ---- The whole ----


async def crowd(soak: Soak, server: Server) -> None:
    with Connection(server.port) as connection:  # by its reply, earlier probes have been closed
        await connection.ask(requests.PROBES[0])
        n_sockets = server.open_sockets() - 1
        soak.n_files = server.open_files() - 1
    await mix(soak, server)
    await check_rest(soak, server, n_sockets)
    capacity = await idle_connections(soak, server, n_sockets)
    await burst(soak, server, n_sockets)
    if soak.size.is_judged:
        await overload(soak, server, capacity)
    await check_rest(soak, server, n_sockets)
    await terminate(soak, server)


async def compare_alone(soak: Soak, server: Server) -> None:
    n_equal, solos = 0, set()
    with Connection(server.port) as connection:
        for number, digests in soak.digests.items():
            case = soak.case(number)
            reply = await connection.ask(
                requests.post(case.route, case.body | {"cache_prompt": False})
            )
            solo = digest(case, reply)
            soak.require(set(digests) == {solo}, "a reply differs from its solo run", case)
            n_equal += digests[solo]
            solos.add(solo)
    n_replies = sum(digests.total() for digests in soak.digests.values())
    print(f"equal to their solo runs: {n_equal:,} of {n_replies:,} replies", end="")
    print(f" to {len(soak.digests):,} requests, of which {len(solos):,} had replies of their own")
    soak.require(2 * len(solos) > len(soak.digests), "the replies are too alike to show anything")


def write_tiny_model(folder: Path) -> list[object]:
    """Returns the flags that serve it."""
    config = {"model_type": "llama", "vocab_size": 512, "eos_token_id": 511, "hidden_size": 64}
    config |= {"intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    (folder / "config.json").write_text(json.dumps(config | {"max_position_embeddings": CONTEXT}))
    write_tokenizer(random_vocabulary(512), folder)
    shutil.copy(HERE.parent / "tests/templates/chatml.jinja", folder / "chat_template.jinja")
    return ["--config", folder / "config.json", "--device", "cpu", "--threads", 1]


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("--penstock", type=program, default=PENSTOCK)
    parser.add_argument("--seconds", type=positive, default=1200, help="of the mix; default: 1200")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--quick", action="store_true", help="a short run that judges no figure")
    options, flags = parser.parse_known_args()
    full = Size(options.seconds, float("inf"), 6, min(options.seconds / 60, 5), is_judged=True)
    soak = Soak(options.seed, QUICK if options.quick else full)
    os.environ.setdefault("PENSTOCK_KEEP_ALIVE_SECONDS", "0.1")
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # ends the server too
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))

    with tempfile.TemporaryDirectory() as folder:
        has_model = any(flag.split("=")[0] in ("-m", "--model", "--config") for flag in flags)
        model = [] if has_model else write_tiny_model(Path(folder))
        command = [options.penstock, "serve", *model, *SERVER_FLAGS, *flags]
        try:
            with started(command) as server:
                asyncio.run(crowd(soak, server))
            with started([*command, "--parallel", 1]) as server:
                asyncio.run(compare_alone(soak, server))
        except Violation as violation:
            soak.require(False, "the soak couldn't go on")
            print(violation)
    print(f"FAILED: {dict(soak.violations)}" if soak.violations else "Passed")
    return 1 if soak.violations else 0


if __name__ == "__main__":
    sys.exit(main())
