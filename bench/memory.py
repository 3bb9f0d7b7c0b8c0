"""Compares the memory estimate, before its two factors, with the peak that `bench` measures."""

import argparse
import json
import tempfile
from pathlib import Path

from common import HERE, PENSTOCK, positive, print_table, program, read_json, run_json, run_script

# GLM-5's layers are cut down until they fit a small machine.
SHAPES: dict[str, dict[str, int]] = {
    "qwen3-0.6b": {},
    "granite-4.0-h-tiny": {},
    "glm-5": {"num_hidden_layers": 3, "first_k_dense_replace": 1, "n_routed_experts": 16},
}


def compare(options: argparse.Namespace, name: str, folder: Path) -> list[object]:
    config = folder / "config.json"
    shape = read_json(HERE / "shapes" / f"{name}.json")
    config.write_text(json.dumps(shape | SHAPES[name]))
    tests = ["-p", options.prompt_tokens, "-n", 8, "--batch", options.batch, "--repeats", 1]
    device = ["--device", options.device, "--idle-retries", 0]
    row = run_json([options.penstock, "bench", "--json", "--config", config, *tests, *device])[0]
    estimate, peak = row["estimate_bytes"], row["peak_bytes"]
    sizes = [f"{estimate / 1e6:,.0f}", f"{peak / 1e6:,.0f}", f"{estimate / peak - 1:+.1%}"]
    return [name, row["device"], *sizes]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--penstock", type=program, default=PENSTOCK)
    parser.add_argument("--device", default="auto")
    parser.add_argument("-p", "--prompt-tokens", type=positive, default=512)
    parser.add_argument("--batch", type=positive, default=1)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        rows = (compare(options, name, Path(folder)) for name in SHAPES)
        print_table(["Shape", "Device", "Estimate, MB", "Peak, MB", "Error"], rows)


if __name__ == "__main__":
    run_script(main)
