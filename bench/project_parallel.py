"""Projects GLM-5's speed on several cards from the times of one rank's shard on one card.

measure: times the first rank's steps with few layers, and prints them as JSON
project: turns that file into a table, for links of stated speeds and latencies

The table is a projection: no step of it has run on more than one card.
"""

import argparse
import json
import random
import sys
import tempfile
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from common import (
    BUILD,
    HERE,
    Row,
    counts,
    positive,
    print_table,
    program,
    read_json,
    run_json,
    run_script,
)

SPARSE_LAYERS = (1, 4)  # timed, each after the model's dense layers
FLOAT_BYTES = 4
WEIGHT_BYTES = 4.5 / 8  # 4 bits in groups of 64, with a scale and a bias
MOST_GATHERED_BYTES = 1 << 20  # PS_GPU_MOST_GATHERED_FLOATS: a longer sum takes two moves


@dataclass(frozen=True)
class Link:
    name: str
    bytes_per_second: float  # that one card receives
    latency_seconds: float  # of one collective

    def move(self, n_ranks: int, own_bytes: float) -> float:
        return self.latency_seconds + (n_ranks - 1) * own_bytes / self.bytes_per_second

    def add_up(self, n_ranks: int, own_bytes: float) -> float:
        if own_bytes <= MOST_GATHERED_BYTES:
            return self.move(n_ranks, own_bytes)
        return 2 * self.move(n_ranks, own_bytes / n_ranks)


def link(text: str) -> Link:
    name, gigabytes, microseconds = text.rsplit(":", 2)
    if not (float(gigabytes) > 0 and float(microseconds) >= 0):
        raise ValueError
    return Link(name, float(gigabytes) * 1e9, float(microseconds) * 1e-6)


# Assumed: 80% of the nominal 450 and 64 GB/s each way, and round figures for the latencies.
LINKS = [link("NVLink 4:360:15"), link("PCIe 5 x16:51:30")]


def measure(options: argparse.Namespace) -> None:
    config = read_json(options.config)
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "config.json")
        for n_ranks in options.ranks:
            for n_sparse in SPARSE_LAYERS:
                n_layers = config["first_k_dense_replace"] + n_sparse
                path.write_text(json.dumps(config | {"num_hidden_layers": n_layers}))
                print(f"{n_ranks} ranks, {n_layers} layers", file=sys.stderr)
                command = [options.program, "config", path, "tp", n_ranks, "bits", 4]
                command += ["batch", ",".join(map(str, options.batch)), "depth", options.depth]
                command += ["prompt-tokens", options.prompt, "decode-tokens", options.tokens]
                rows += [row | {"ranks": n_ranks, "layers": n_layers} for row in run_json(command)]
    print(json.dumps({"config": config, "rows": rows}, indent=1))


@cache
def extra_experts(n_experts: int, n_chosen: int, n_shared: int, n_ranks: int, n_rows: int) -> float:
    """How many more experts the busiest rank reads than the first, on average, if all are as
    likely. Every layer waits for that rank."""
    draw, n_trials, extra = random.Random(0), 2000 // n_rows + 50, 0
    for _ in range(n_trials):
        used = set(range(n_experts, n_experts + n_shared))
        for _ in range(n_rows):
            used.update(draw.sample(range(n_experts), n_chosen))
        held = [sum(expert % n_ranks == rank for expert in used) for rank in range(n_ranks)]
        extra += max(held) - held[0]
    return extra / n_trials


def extend(short: Row, long: Row, field: str, n_layers: int) -> float:
    per_layer = (long[field] - short[field]) / (long["layers"] - short["layers"])
    return float(long[field] + per_layer * (n_layers - long["layers"]))


def table_row(config: Row, short: Row, long: Row, options: argparse.Namespace) -> list[object]:
    n_ranks, n_layers, width = long["ranks"], options.layers, config["hidden_size"]
    is_prompt = long["test"] == "prefill"
    n_rows = long["tokens"] if is_prompt else long["batch"]
    kernels = extend(short, long, "ms", n_layers) / 1e3
    rule = (config[key] for key in ("n_routed_experts", "num_experts_per_tok", "n_shared_experts"))
    expert_bytes = 3 * width * config["moe_intermediate_size"] * WEIGHT_BYTES
    n_extra = extra_experts(*rule, n_ranks, n_rows) * (n_layers - config["first_k_dense_replace"])
    waiting = n_extra * expert_bytes / long["bandwidth"]

    work = f"A prompt of {n_rows:,}" if is_prompt else f"{n_rows} at depth {long['depth']:,}"
    weights = extend(short, long, "weights_bytes", n_layers)
    cells = [n_ranks, f"{weights / 1e9:.0f}", work, f"{kernels * 1e3:.1f}", f"{waiting * 1e3:.1f}"]
    for way in options.links:
        # A sum follows the embedding, and each layer's attention and MLP.
        moves = (1 + 2 * n_layers) * way.add_up(n_ranks, n_rows * width * FLOAT_BYTES)
        moves += way.move(n_ranks, long["batch"] * config["vocab_size"] / n_ranks * FLOAT_BYTES)
        cells += [f"{moves * 1e3:.1f}", f"{n_rows / (kernels + waiting + moves):,.0f}"]
    return cells


def project(options: argparse.Namespace) -> None:
    times = read_json(options.times)
    pairs: dict[tuple[int, str, int], list[Row]] = {}
    for row in times["rows"]:
        pairs.setdefault((row["ranks"], row["test"], row["batch"]), []).append(row)
    device = times["rows"][0]["device"]
    print(f"**A projection**, not a measurement: {options.layers} layers at 4 bits, from one rank")
    print(f"on {device}. The links are assumed to give:\n")
    header = ["Cards", "GB of weights each", "Rows", "Kernels, ms", "Waiting, ms"]
    for way in options.links:
        speed, latency = way.bytes_per_second / 1e9, way.latency_seconds * 1e6
        print(f"- {way.name}: {speed:g} GB/s into each card, and {latency:g} µs a collective")
        header += [f"{way.name}, ms", "Tokens/s"]
    print()
    rows = [table_row(times["config"], short, long, options) for short, long in pairs.values()]
    print_table(header, rows)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parts = parser.add_subparsers(dest="part", required=True)
    add = parts.add_parser("measure").add_argument
    add("--program", type=program, default=BUILD / "tests" / "shard_times")
    add("--config", type=Path, default=HERE / "shapes/glm-5.json")
    add("--ranks", type=counts, default=[4, 8])
    add("--batch", type=counts, default=[1, 8, 32])
    add("--depth", type=positive, default=8000)
    add("--prompt", type=positive, default=2048, help="tokens, in one step")
    add("--tokens", type=positive, default=64, help="timed in each sequence")
    add = parts.add_parser("project").add_argument
    add("times", type=Path)
    add("--layers", type=positive, default=78)
    add("--links", type=link, nargs="+", default=LINKS, metavar="NAME:GB/S:MICROSECONDS")
    options = parser.parse_args()
    (measure if options.part == "measure" else project)(options)


if __name__ == "__main__":
    run_script(main)
