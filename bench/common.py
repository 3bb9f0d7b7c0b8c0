"""What the benchmarks share."""

import json
import shlex
import statistics
import subprocess
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parent

Row = dict[str, Any]


def run_json(command: list[object]) -> list[Row]:
    words = [str(word) for word in command]
    result = subprocess.run(words, capture_output=True, text=True, errors="replace")
    if result.returncode:
        raise ValueError(f"{shlex.join(words)} failed:\n{result.stderr.strip()}")
    rows: list[Row] = json.loads(result.stdout)
    return rows


def summary(rates: list[float]) -> str:
    median = statistics.median(rates)
    return f"{median:,.1f} | {(max(rates) - min(rates)) / (median or 1):.0%}"


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError
    return int(text)
