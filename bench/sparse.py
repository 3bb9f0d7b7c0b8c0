"""Times sparse attention with speculation, on GLM-5's shapes with random weights.

indexer:    scoring alone for each next_n, native and flattened
throughput: decoding without speculation, and with the MTP layer at next_n 3 and 5

Caches are filled with noise, and acceptance is imposed, since random weights have none.
"""

import argparse
import json
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from statistics import geometric_mean

from common import (
    HERE,
    PENSTOCK,
    Row,
    counts,
    positive,
    print_table,
    program,
    read_json,
    run_json,
    run_script,
)

NATIVE, FLATTENED = 8, 1
# What vLLM reports over no speculation, for GLM-5 on four MI355X.
PEER_GAINS = {3: 1.36, 5: 1.48}


@dataclass(frozen=True)
class Side:
    next_n: int
    native_rows: int = NATIVE

    def __str__(self) -> str:
        way = "native" if self.native_rows == NATIVE else "flattened"
        return f"{self.next_n} {way}" if self.next_n > 1 else "Off"

    def flags(self, acceptance: float) -> list[object]:
        if self.next_n == 1:
            return []
        drafts = self.next_n - 1
        depth = ["--draft-min", drafts, "--draft-max", drafts]
        way = ["--indexer-native-max-next-n", self.native_rows]
        return ["--speculate", "mtp", "--acceptance", acceptance, *depth, *way]


OFF = Side(1)
SIDES = [OFF, *(Side(next_n, rows) for next_n in PEER_GAINS for rows in (FLATTENED, NATIVE))]


def bench(options: argparse.Namespace, config: Path, *flags: object) -> list[Row]:
    print("bench", *flags, file=sys.stderr)
    lengths = ["--prompt-tokens", 0, "--decode-tokens", 0, "--repeats", options.repeats]
    device = ["--device", options.device, "--gpu-layers", 9999, "--n-cpu-moe", 0]
    return run_json(
        [options.penstock, "bench", "--json", "--config", config, *device, *lengths, *flags]
    )


def time_indexer(options: argparse.Namespace) -> None:
    """The dense layers have the same indexers as the others, and load in a moment."""
    config = read_json(options.config)
    n_layers = config["num_hidden_layers"] = config["first_k_dense_replace"]
    step = ["--next-n", "1,2,3,4,5,6,7,8", "--batch", options.batch, "--depth", options.depth]
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "config.json")
        path.write_text(json.dumps(config))
        runs = [
            bench(options, path, *step, "--indexer-native-max-next-n", rows)
            for rows in (NATIVE, FLATTENED)
        ]
    native, flattened = ([row for row in run if row["test"] == "indexer"] for run in runs)
    print(f"One indexer, {options.batch} sequences of {options.depth:,}, {native[0]['device']}\n")
    print_table(
        ["next_n", "Native, µs", "Of bandwidth", "Over next_n 1", "Flattened, µs", "Gain"],
        [
            [
                one["tokens"],
                f"{one['step_ms'] * 1e3 / n_layers:,.0f}",
                f"{one['gb_per_second'] / one['bandwidth_gb_per_second']:.0%}",
                f"{one['step_ms'] / native[0]['step_ms']:.2f}",
                f"{other['step_ms'] * 1e3 / n_layers:,.0f}",
                f"{other['step_ms'] / one['step_ms']:.2f}",
            ]
            for one, other in zip(native, flattened, strict=True)
        ],
    )


def decode(options: argparse.Namespace, side: Side, depth: int, batches: list[int]) -> list[Row]:
    """Drops from `batches` those that memory has no room for."""
    while True:
        step = ["--synthetic", "--depth", depth, "--decode-tokens", options.tokens]
        sizes = ["--batch", ",".join(map(str, batches))]
        try:
            return bench(options, options.config, *step, *sizes, *side.flags(options.acceptance))
        except ValueError as error:
            if "not enough memory" not in str(error) or len(batches) == 1:
                raise
            batches.pop()


def needed_acceptance(n_tokens: float, next_n: int) -> float | None:
    """The chance for each draft at which a step gives `n_tokens`, to a hundredth."""
    chances = (hundredths / 100 for hundredths in range(101))
    return next((p for p in chances if sum(p**i for i in range(next_n)) >= n_tokens), None)


def time_workload(options: argparse.Namespace, n_in: int, n_out: int) -> dict[Side, list[Row]]:
    batches = sorted(options.concurrency)
    # The last side takes the most memory.
    runs = {side: decode(options, side, n_in + n_out // 2, batches) for side in reversed(SIDES)}
    prompt = ["--prompt-tokens", n_in, "--repeats", 1]
    plain, with_mtp = (
        n_in / bench(options, options.config, *prompt, *flags)[0]["tokens_per_second"]
        for flags in ([], ["--speculate", "mtp"])
    )
    for side, rows in runs.items():
        del rows[len(batches) :]
        for row in rows:
            seconds = (plain if side == OFF else with_mtp) + n_out / row["tokens_per_second"]
            row["with_prompts"] = n_out / seconds
    print(f"{n_in:,} in, {n_out:,} out, {runs[OFF][0]['device']}. Decoded tokens/s at an imposed")
    print(f"acceptance of {options.acceptance}. A prompt takes {plain:.2f} s,", end=" ")
    print(f"and {with_mtp:.2f} with the MTP layer.\n")
    print_table(
        ["Concurrency", *SIDES],
        [
            [batch, *(f"{runs[side][i]['tokens_per_second']:,.0f}" for side in SIDES)]
            for i, batch in enumerate(batches)
        ],
    )
    print(flush=True)
    return runs


def time_throughput(options: argparse.Namespace) -> None:
    workloads = [time_workload(options, *lengths) for lengths in options.workloads]

    def over_off(side: Side, field: str) -> float:
        return geometric_mean(
            row[field] / plain[field]
            for runs in workloads
            for row, plain in zip(runs[side], runs[OFF], strict=True)
        )

    def summary(side: Side) -> list[object]:
        cost, goal = over_off(side, "step_ms"), PEER_GAINS[side.next_n]
        needed = needed_acceptance(goal * cost, side.next_n)
        gains = (over_off(side, "tokens_per_second"), over_off(side, "with_prompts"), cost)
        verdict = (
            f"{needed} for {goal}" if needed is not None else f"1 gives {side.next_n / cost:.2f}"
        )
        return [side, *(f"{gain:.2f}" for gain in gains), verdict]

    print(f"Geometric means over Off, at an imposed acceptance of {options.acceptance}\n")
    print_table(
        ["next_n", "Decoding", "With prompts", "A step's cost", "Acceptance needed"],
        [summary(side) for side in SIDES[1:]],
    )


def lengths(text: str) -> tuple[int, int]:
    n_in, n_out = text.split(":")
    return positive(n_in), positive(n_out)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("part", choices=["indexer", "throughput"])
    add("--penstock", type=program, default=PENSTOCK)
    add("--config", type=Path, default=HERE / "shapes/glm-5.json")
    add("--device", default="auto")
    add("--repeats", type=positive, default=3)
    add("--batch", type=positive, default=32, help="sequences that the indexer scores")
    add("--depth", type=positive, default=60000, help="and their length")
    add(
        "--workloads",
        type=lengths,
        nargs="+",
        default=[(8000, 1000), (60000, 600)],
        metavar="IN:OUT",
    )
    add("--concurrency", type=counts, default=[4, 8, 16, 32, 64, 128, 256])
    add("--tokens", type=positive, default=64, help="timed in each sequence, halfway through")
    add("--acceptance", type=float, default=0.8, help="of each draft, if those before it stand")
    options = parser.parse_args()
    (time_indexer if options.part == "indexer" else time_throughput)(options)


if __name__ == "__main__":
    run_script(main)
