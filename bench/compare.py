"""Times Penstock and llama.cpp in turns, with random weights: on the same shapes at 4.5 bits, or on
the same GGUF file."""

import argparse
import json
import statistics
import tempfile
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from common import (
    HERE,
    PENSTOCK,
    Row,
    counts,
    positive,
    print_table,
    program,
    run_json,
    run_script,
    run_text,
    summary,
    take_turns,
)
from random_blocks import MIXES
from random_gguf import read_shape, write_model, write_usable_model

DEFAULT_SHAPES = ("granite-4.0-h-tiny", "llama-3.1-8b", "qwen3-0.6b")
WEIGHT_ALLOWANCE = 1.05  # peak memory may be this times the weights, plus cache and scratch


@dataclass
class Comparison:
    """Tokens/s of each round by test, and for llama.cpp also by its flash-attention setting."""

    shape: str
    ours: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))
    peer: dict[tuple[str, object], list[float]] = field(default_factory=lambda: defaultdict(list))
    our_rows: list[Row] = field(default_factory=list)
    peer_rows: list[Row] = field(default_factory=list)


def shared_flags(options: argparse.Namespace) -> list[object]:
    threads = ["-t", options.threads] if options.threads else []
    return ["-p", options.prompt_tokens, "-n", options.decode_tokens, *threads]


def batches(options: argparse.Namespace) -> list[int]:
    """The sizes above 1 at which decoding is timed."""
    return [size for size in options.batch if size > 1 and options.decode_tokens]


def decode_name(batch: int) -> str:
    return f"decode, batch {batch}"


def time_penstock(options: argparse.Namespace, path: Path, comparison: Comparison) -> None:
    model = ["-m", path] if options.gguf else ["--config", path, "--bits", 4, "--group-size", 64]
    run = ["--device", options.device, "--repeats", options.repeats, "--json"]
    command = [options.penstock, "bench", *model, *run, *shared_flags(options)]
    rows = run_json(command)
    if sizes := ",".join(map(str, batches(options))):
        rows += run_json([*command, "-p", 0, "--batch", sizes])
    for row in rows:
        row["name"] = decode_name(row["batch"]) if row["batch"] > 1 else row["test"]
        comparison.ours[row["name"]].append(row["tokens_per_second"])
        comparison.our_rows.append(row)


def time_peer(options: argparse.Namespace, model: Path, comparison: Comparison) -> None:
    device = ["-dev", "none", "-ngl", 0] if options.device == "cpu" else ["-dev", "CUDA0"]
    run = ["-fa", options.flash_attention, "-r", options.repeats, "-o", "json"]
    run += ["-ub", options.peer_batch, *(["--no-warmup"] if options.no_peer_warmup else [])]
    for row in run_json([options.llama_bench, "-m", model, *device, *run, *shared_flags(options)]):
        test = "prefill" if row["n_prompt"] else "decode"
        comparison.peer[test, row["flash_attn"]].append(statistics.median(row["samples_ts"]))
        comparison.peer_rows.append(row)
    if batches(options):
        time_peer_batches(options, model, device, comparison)


def time_peer_batches(
    options: argparse.Namespace, model: Path, device: Sequence[object], comparison: Comparison
) -> None:
    """Like Penstock's, each sequence starts from a prompt of one token."""
    sizes = batches(options)
    command = [options.llama_bench.with_name("llama-batched-bench"), "-m", model, *device]
    command += ["-npp", 1, "-ntg", options.decode_tokens, "--output-format", "jsonl"]
    command += ["-npl", ",".join(map(str, sizes * options.repeats))]
    command += ["-c", max(sizes) * (options.decode_tokens + 1)]
    command += ["-t", options.threads, "-tb", options.threads] if options.threads else []
    for setting in options.flash_attention.split(","):
        lines = run_text([*command, "-fa", setting]).splitlines()
        rows = [json.loads(line) for line in lines if line.startswith("{")]
        for size in sizes:
            rate = statistics.median(row["speed_tg"] for row in rows if row["pl"] == size)
            comparison.peer[decode_name(size), setting].append(rate)


def compare(options: argparse.Namespace, config: Path) -> Comparison:
    comparison = Comparison(f"{config.stem}-{options.gguf}" if options.gguf else config.stem)
    with tempfile.TemporaryDirectory() as folder:
        model = (options.keep_models or Path(folder)) / f"{comparison.shape}.gguf"
        if not model.exists():
            unfinished = model.with_suffix(".part")
            if options.gguf:
                write_usable_model(config, unfinished, options.gguf)
            else:
                write_model(read_shape(config), unfinished)
            unfinished.rename(model)
        turns = [(time_penstock, model if options.gguf else config), (time_peer, model)]
        for time_engine, path in take_turns(config.stem, turns, options.rounds):
            time_engine(options, path, comparison)
    return comparison


def print_speeds(comparisons: list[Comparison]) -> None:
    rows = []
    for comparison in comparisons:
        for test, ours in comparison.ours.items():
            settings = [rates for (name, _), rates in comparison.peer.items() if name == test]
            peer = max(settings, key=statistics.median)
            ratio = statistics.median(ours) / statistics.median(peer)
            share = statistics.median(
                row["gb_per_second"] / row["bandwidth_gb_per_second"]
                for row in comparison.our_rows
                if row["name"] == test
            )
            speeds = [summary(ours), summary(peer), f"{ratio:.2f}", f"{share:.0%}"]
            rows.append([comparison.shape, test, *speeds])
    sides = ["Penstock, tok/s", "Spread", "llama.cpp, tok/s", "Spread"]
    print_table(["Shape", "Test", *sides, "Ratio", "Read"], rows)


def print_memory(comparisons: list[Comparison]) -> None:
    rows = []
    for comparison in comparisons:
        row = max(comparison.our_rows, key=lambda row: row["peak_bytes"])
        weights, cache, scratch, peak = (
            row[f"{name}_bytes"] for name in ("weights", "cache", "scratch", "peak")
        )
        bound = WEIGHT_ALLOWANCE * weights + cache + scratch
        sizes = [f"{size / 1e6:,.0f}" for size in (weights, cache, scratch, bound, peak)]
        rows.append([comparison.shape, *sizes, "yes" if peak < bound else "NO"])
    headings = ["Shape", "Weights, MB", "Cache", "Scratch", "Bound", "Peak", "Within the bound"]
    print_table(headings, rows)


def print_devices(comparison: Comparison) -> None:
    ours, peer = comparison.our_rows[0], comparison.peer_rows[0]
    bandwidth = statistics.median(row["bandwidth_gb_per_second"] for row in comparison.our_rows)
    print(f"Penstock: {ours['device']}, which reads {bandwidth:.1f} GB/s")
    hardware = peer["gpu_info"] or peer["cpu_info"]
    print(f"llama.cpp: build {peer['build_commit']}, {hardware}, {peer['n_threads']} threads")
    for row in comparison.our_rows:
        if row["idle"] != "clean":
            print(f"A round of {row['test']} is {row['idle']}: {row['idle_reason']}")


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    shapes = [HERE / "shapes" / f"{name}.json" for name in DEFAULT_SHAPES]
    add("llama_bench", type=Path, help="llama.cpp's llama-bench program")
    add("shapes", type=Path, nargs="*", default=shapes, help="configs (default: three shapes)")
    add("--penstock", type=program, default=PENSTOCK)
    add("--device", choices=["cpu", "cuda"], default="cpu")
    add("--gguf", choices=MIXES, help="give both one file of this mix")
    add("-t", "--threads", type=positive, help="for both (default: each engine's own)")
    add("-p", "--prompt-tokens", type=int, default=512, help="0 skips the test")
    add("-n", "--decode-tokens", type=int, default=128, help="0 skips the test")
    add("--batch", type=counts, default=[], help="also decode so many at once, such as 8,32")
    add("--rounds", type=positive, default=3, help="turns that each engine gets")
    add("--repeats", type=positive, default=1, help="timings in a turn, whose median counts")
    add("--flash-attention", default="on,off", help="llama.cpp's settings; the fastest counts")
    add("--peer-batch", type=positive, default=512, help="llama.cpp's rows in a step")
    add("--no-peer-warmup", action="store_true", help="for tests that take minutes")
    add("--keep-models", type=Path, help="a folder for llama.cpp's models, reused by name")
    options = parser.parse_intermixed_args()
    options.llama_bench = options.llama_bench.resolve()
    return options


def main() -> None:
    options = parse_options()
    comparisons = [compare(options, config) for config in options.shapes]
    print_devices(comparisons[0])
    print()
    print_speeds(comparisons)
    print()
    print_memory(comparisons)


if __name__ == "__main__":
    run_script(main)
