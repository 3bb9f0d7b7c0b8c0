"""Times `penstock serve` through HTTP, on a shape with random 4.5-bit weights.

overhead: decoding through HTTP, beside `penstock bench` at the same batch and depth
schema:   decoding under a JSON Schema, beside free decoding
peer:     throughput and time to the first token of two chat turns, beside llama-server

Only the last needs more than the standard library.
"""

import argparse
import json
import random
import shlex
import statistics
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from common import (
    HERE,
    PENSTOCK,
    counts,
    positive,
    print_table,
    program,
    read_json,
    run_json,
    run_script,
    running_server,
    summary,
    take_turns,
)
from random_tokenizer import Vocabulary, random_vocabulary, write_tokenizer
from streams import Json, Stream, decode_rate, run_streams, throughput

TEMPLATE_TOKENS = 64  # at least what the template adds to two turns
FOLLOW_UP_WORDS = 16
RECORD = {
    "name": {"type": "string", "maxLength": 40},
    "age": {"type": "integer", "minimum": 0, "maximum": 120},
    "role": {"enum": ["author", "editor", "reader"]},
    "active": {"type": "boolean"},
    "tags": {"type": "array", "items": {"type": "string", "maxLength": 16}, "maxItems": 3},
}
# Random weights seldom end a string, so the bounds are what moves a reply through the structure.
SCHEMA = {
    "type": "array",
    "minItems": 64,
    "items": {
        "type": "object",
        "properties": RECORD,
        "required": list(RECORD),
        "additionalProperties": False,
    },
}


@dataclass
class Run:
    options: argparse.Namespace
    folder: Path
    vocabulary: Vocabulary
    generator: random.Random = field(default_factory=lambda: random.Random(0))
    # Each round's figure, by test, measure and side
    figures: defaultdict[str, defaultdict[str, defaultdict[str, list[float]]]] = field(
        default_factory=lambda: defaultdict(lambda: defaultdict(lambda: defaultdict(list)))
    )

    def message(self, role: str, words: int) -> Json:
        text = "".join(self.generator.choices(self.vocabulary.words, k=words))
        return {"role": role, "content": text}

    def chats(self, count: int, words: int) -> list[Json]:
        limit = {"max_tokens": self.options.decode_tokens, "ignore_eos": True}
        return [{"messages": [self.message("user", words)], **limit} for _ in range(count)]

    def context(self) -> int:
        longest = max(self.options.prompt_tokens, self.options.depth)
        return int(longest + self.options.decode_tokens + 2 * FOLLOW_UP_WORDS + TEMPLATE_TOKENS)

    def penstock(self, command: str) -> list[object]:
        model = ["--config", self.folder / "config.json", "--bits", 4, "--group-size", 64]
        threads = ["-t", self.options.threads] if self.options.threads else []
        return [self.options.penstock, command, *model, "--device", self.options.device, *threads]

    def penstock_serve(self, slots: int) -> list[object]:
        return [*self.penstock("serve"), "--parallel", slots, "--ctx-size", self.context()]

    def llama_server(self, slots: int) -> list[object]:
        options = self.options
        device = ["-dev", "none", "-ngl", 0] if options.device == "cpu" else ["-dev", "CUDA0"]
        threads = ["-t", options.threads] if options.threads else []
        size = ["-np", slots, "-c", slots * self.context(), *shlex.split(options.peer_flags)]
        return [options.llama_server, "-m", self.folder / "model.gguf", *device, *threads, *size]


@contextmanager
def serving(run: Run, command: list[object]) -> Iterator[int]:
    """Yields the port of a server that has answered one request."""
    with running_server(command) as port:
        run_streams(port, [run.chats(1, 8)[0] | {"max_tokens": 4}])
        yield port


def whole_streams(port: int, bodies: list[Json]) -> list[Stream]:
    streams = run_streams(port, bodies)
    for stream, body in zip(streams, bodies, strict=True):
        if stream.reply_tokens != body["max_tokens"]:
            raise ValueError(f"a reply had {stream.reply_tokens} tokens of {body['max_tokens']}")
    return streams


def time_overhead(run: Run) -> None:
    options, figures = run.options, run.figures["overhead"]
    depths: dict[int, int] = {}
    slots = max(options.streams)

    def time_streams(port: int, cache: str) -> None:
        for count in options.streams:
            streams = whole_streams(port, run.chats(count, options.depth))
            depths[count] = streams[0].prompt_tokens
            figures[f"{count} streams, {cache} cache, tok/s"]["HTTP"].append(decode_rate(streams))

    def through_http() -> None:
        """RAM is mapped at its first use, which `penstock bench` leaves to its warm-up."""
        with serving(run, run.penstock_serve(slots)) as port:
            time_streams(port, "new")
            fillers = run.chats(slots, run.context() - TEMPLATE_TOKENS)
            run_streams(port, [chat | {"max_tokens": 8} for chat in fillers])
            time_streams(port, "used")

    def directly() -> None:
        for count, depth in depths.items():
            test = ["-p", 0, "-n", options.decode_tokens - 1, "--depth", depth, "--batch", count]
            (row,) = run_json([*run.penstock("bench"), *test, "--repeats", 1, "--json"])
            for cache in ("new", "used"):
                sides = figures[f"{count} streams, {cache} cache, tok/s"]
                sides["penstock bench"].append(row["tokens_per_second"])

    for time_side in take_turns("overhead", [through_http, directly], options.rounds):
        time_side()


def time_schema(run: Run) -> None:
    options, figures = run.options, run.figures["schema"]
    form = {"type": "json_schema", "json_schema": {"name": "people", "schema": SCHEMA}}
    sides: dict[str, Json] = {"JSON Schema": {"response_format": form}, "Free": {}}
    for side in take_turns("schema", list(sides), options.rounds):
        # A new server, so that no round finds the masks of the one before.
        with serving(run, run.penstock_serve(max(options.streams))) as port:
            for count in options.streams:
                bodies = [chat | sides[side] for chat in run.chats(count, options.depth)]
                rate = decode_rate(whole_streams(port, bodies))
                figures[f"{count} streams, tok/s"][side].append(rate)


def time_chats(run: Run, side: str, command: list[object]) -> None:
    figures = run.figures["peer"]
    with serving(run, command) as port:
        for count in run.options.clients:
            chats = run.chats(count, run.options.prompt_tokens)
            for turn in (1, 2):
                streams = whole_streams(port, chats)
                name = f"{count} clients, turn {turn}"
                waits = [1000 * (stream.times[0] - stream.sent) for stream in streams]
                figures[f"{name}, tok/s"][side].append(throughput(streams))
                figures[f"{name}, median ms to first token"][side].append(statistics.median(waits))
                if turn == 2:
                    cached = statistics.mean(stream.cached_tokens for stream in streams)
                    figures[f"{name}, cached tokens"][side].append(cached)
                # Random tokens don't survive being text, so a made-up reply serves as well.
                for chat in chats:
                    reply = run.message("assistant", FOLLOW_UP_WORDS)
                    chat["messages"] += [reply, run.message("user", FOLLOW_UP_WORDS)]


def time_peer(run: Run) -> None:
    from random_gguf import read_shape, write_model

    write_model(read_shape(run.options.shape), run.folder / "model.gguf", run.vocabulary)
    slots = max(run.options.clients)
    commands = {"Penstock": run.penstock_serve(slots), "llama-server": run.llama_server(slots)}
    for side in take_turns("peer", list(commands), run.options.rounds):
        time_chats(run, side, commands[side])


TESTS = {"overhead": time_overhead, "schema": time_schema, "peer": time_peer}


def print_figures(title: str, measures: dict[str, defaultdict[str, list[float]]]) -> None:
    first, second = next(iter(measures.values()))
    rows = []
    for measure, sides in measures.items():
        base = statistics.median(sides[second])
        ratio = f"{statistics.median(sides[first]) / base:.2f}" if base else ""
        rows.append([measure, summary(sides[first]), summary(sides[second]), ratio])
    print_table([title, first, "Spread", second, "Spread", "Ratio"], rows)
    print(flush=True)


def prepare(options: argparse.Namespace, folder: Path) -> Run:
    config = read_json(options.shape)
    vocabulary = random_vocabulary(config["vocab_size"])
    write_tokenizer(vocabulary, folder)
    config["eos_token_id"] = config["vocab_size"] - 1
    (folder / "config.json").write_text(json.dumps(config))
    return Run(options, folder, vocabulary)


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("shape", type=Path, nargs="?", default=HERE / "shapes" / "qwen3-0.6b.json", help="a config")
    add("--tests", nargs="+", choices=TESTS, help="default: all that can run")
    add("--llama-server", type=program, help="llama.cpp's program, for the peer test")
    add("--peer-flags", default="", help="more flags for it, as in --peer-flags='-fa off'")
    add("--penstock", type=program, default=PENSTOCK)
    add("--device", choices=["cpu", "cuda"], default="cpu")
    add("-t", "--threads", type=positive, help="for both (default: each engine's own)")
    add("--streams", type=counts, default=[1, 32], help="for overhead and schema (default: 1,32)")
    add("--depth", type=positive, default=8, help="tokens in their messages")
    add("--clients", type=counts, default=[1, 8, 32], help="for peer (default: 1,8,32)")
    add("-p", "--prompt-tokens", type=positive, default=128, help="tokens in their first messages")
    add("-n", "--decode-tokens", type=positive, default=64, help="tokens in each reply")
    add("--rounds", type=positive, default=3, help="turns that each side gets")
    options = parser.parse_args()
    options.tests = options.tests or [t for t in TESTS if t != "peer" or options.llama_server]
    if "peer" in options.tests and not options.llama_server:
        parser.error("the peer test needs --llama-server")
    return options


def main() -> None:
    options = parse_options()
    with tempfile.TemporaryDirectory() as folder:
        run = prepare(options, Path(folder))
        for test in options.tests:
            TESTS[test](run)
            print_figures(f"{options.shape.stem}, {options.device}", run.figures[test])


if __name__ == "__main__":
    run_script(main)
