"""Times a GPU on the headline workloads, and sets each beside the hardware's limit.

The limit of a step is the larger of its bytes over the measured read bandwidth and its FLOPs over
the card's peak. The program's self-test runs first, and nothing is timed unless it passes.
"""

import argparse
import json
import sys
from dataclasses import dataclass
from pathlib import Path

from chart import Bar, draw_chart
from common import (
    HERE,
    PENSTOCK,
    Row,
    positive,
    print_table,
    program,
    run_json,
    run_script,
    run_text,
)

# By card. FLOP/s are of PyTorch's BF16 product of two random matrices of 8,192 by 8,192.
PEAK_TFLOPS = {"H100 80GB HBM3": 798, "H200": 788}
PEER_CARD = "H100 80GB HBM3"


@dataclass(frozen=True)
class Workload:
    shape: str
    name: str
    flags: tuple[object, ...]
    peer_rate: float | None = None  # llama.cpp 1fd6dfe9f on PEER_CARD, in tok/s


def decode(shape: str, peer_rate: float | None, name: str = "decode", *flags: object) -> Workload:
    return Workload(shape, name, ("-p", 0, *flags), peer_rate)


def prefill(shape: str, peer_rate: float) -> Workload:
    return Workload(shape, "prefill of 2,048", ("-p", 2048, "-n", 0), peer_rate)


WORKLOADS = [
    decode("llama-3.1-8b", 328),
    decode("llama-3.1-8b", 277, "decode at depth 8,192", "--depth", 8192),
    decode("llama-3.1-8b", 1209, "decode, batch 8", "--batch", 8),
    decode("llama-3.1-8b", 3354, "decode, batch 32", "--batch", 32),
    decode("llama-3.1-8b", 4773, "decode, batch 64", "--batch", 64),
    decode("llama-3.1-8b", None, "decode in BF16", "--bits", 16),
    prefill("llama-3.1-8b", 11687),
    decode("qwen3-0.6b", 831),
    prefill("qwen3-0.6b", 56040),
    decode("granite-4.0-h-tiny", 322),
    prefill("granite-4.0-h-tiny", 15309),
    decode("nemotron-3-nano", 356),
    prefill("nemotron-3-nano", 11760),
]
# Each has ten times the context or the clients of the one before it.
GROWTH = [
    [
        decode("llama-3.1-8b", None, f"decode at depth {n:,}", "--depth", n, "--synthetic")
        for n in (800, 8000, 80000)
    ],
    [
        Workload("llama-3.1-8b", f"prefill of {n:,}", ("-p", n, "-n", 0, "--repeats", 1))
        for n in (3200, 32000)
    ],
    [
        decode("llama-3.1-8b", None, f"decode, batch {n:,}", "--batch", n, "-n", 32)
        for n in (1, 10, 100, 1000)
    ],
]


@dataclass(frozen=True)
class Result:
    workload: Workload
    rate: float  # tok/s
    spread: float
    limit: float  # tok/s
    bound: str


def measure(options: argparse.Namespace, workload: Workload) -> Result:
    print(f"{workload.shape}: {workload.name}", file=sys.stderr)
    model = ["--config", options.shapes / f"{workload.shape}.json", "--bits", 4]
    run = ["--device", options.device, "--repeats", options.repeats, "--json"]
    (row,) = run_json([options.penstock, "bench", *model, *run, *workload.flags])
    if row["idle"] != "clean":
        print(f"  that run is {row['idle']}: {row['idle_reason']}", file=sys.stderr)
    return judge(workload, row, options.peak_tflops)


def judge(workload: Workload, row: Row, peak_tflops: float) -> Result:
    share, bound = max(
        (row["gb_per_second"] / row["bandwidth_gb_per_second"], "bytes"),
        (row["gflop_per_second"] / (1e3 * peak_tflops), "FLOPs"),
    )
    rate = row["tokens_per_second"]
    return Result(workload, rate, row["spread"], rate / share, bound)


def print_growth(series: list[list[Result]]) -> None:
    rows = []
    for results in series:
        for before, result in zip([None, *results], results, strict=False):
            growth = ["", ""]
            if before:
                growth = [f"{before.rate / result.rate:.3f}", f"{before.limit / result.limit:.3f}"]
            speed = [f"{result.rate:,.0f}", f"{result.rate / result.limit:.0%}"]
            rows.append([result.workload.name, *speed, *growth])
    ratios = ["Time per token, over the row above", "The limit's"]
    print_table(["Work", "tok/s", "Of the limit", *ratios], rows)


def print_speeds(results: list[Result], bars: list[Bar]) -> None:
    rows = []
    for result, bar in zip(results, bars, strict=True):
        peer = f"{bar.peer_rate:,.0f}" if bar.peer_rate else ""
        speeds = [f"{result.rate:,.0f}", f"{result.spread:.0%}", peer]
        limit = [f"{result.limit:,.0f}", result.bound, f"{result.rate / result.limit:.0%}"]
        rows.append([result.workload.shape, result.workload.name, *speeds, *limit])
    sides = ["Penstock, tok/s", "Spread", "llama.cpp"]
    print_table(["Shape", "Work", *sides, "Limit", "Set by", "Of the limit"], rows)


def check_device(options: argparse.Namespace) -> str:
    """Returns the device's name, once its self-test has passed."""
    report = json.loads(
        run_text([options.penstock, "selftest", "--device", options.device, "--json"])
    )
    device: str = report["device"]
    print(f"{device}: the self-test's {len(report['checks'])} checks pass\n")
    known = [peak for card, peak in PEAK_TFLOPS.items() if card in device]
    if not (options.peak_tflops or known):
        raise ValueError(f"the peak of {device} is not known: give --peak-tflops")
    options.peak_tflops = options.peak_tflops or known[0]
    return device


def report(options: argparse.Namespace) -> None:
    device = check_device(options)
    results = [measure(options, workload) for workload in WORKLOADS]
    bars = [
        Bar(
            f"{result.workload.shape}, {result.workload.name}",
            result.rate,
            result.workload.peer_rate if PEER_CARD in device else None,
            result.limit,
        )
        for result in results
    ]
    print_speeds(results, bars)
    if options.chart:
        options.chart.write_text(draw_chart(f"Tokens a second: {device}", bars), "utf-8")
    if options.growth:
        print(flush=True)
        print_growth([[measure(options, workload) for workload in series] for series in GROWTH])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--penstock", type=program, default=PENSTOCK)
    add("--device", choices=["cuda", "hip"], default="cuda")
    add("--shapes", type=Path, default=HERE / "shapes", help="the folder of the configs")
    add("--repeats", type=positive, default=5, help="timings of a workload, whose median counts")
    add("--peak-tflops", type=positive, help="of float16 products (known for the H100 and H200)")
    add("--chart", type=Path, help="an SVG file to write")
    add("--growth", action="store_true", help="also ten times the context, and the clients")
    report(parser.parse_args())


if __name__ == "__main__":
    run_script(main)
