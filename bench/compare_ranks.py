"""Checks that several ranks give one rank's log-probabilities, on a config's shape with random
weights. It needs only the standard library and MPI."""

import argparse
import json
import statistics
import tempfile
from pathlib import Path

from common import PENSTOCK, Row, positive, post, program, read_json, run_script, running_server
from random_tokenizer import random_vocabulary, write_tokenizer

# At a released width the prompt takes a GPU's long sums. The reply takes its graphs.
N_PROMPT, N_GENERATED = 200, 16
# Of the median gap. Rounding explains under a tenth of it, and a wrong exchange gives about 1.
LIMIT = 0.05


def score(options: argparse.Namespace, config: Path, vocab_size: int, n_ranks: int) -> Row:
    command: list[object] = [options.penstock, "serve", "--config", config, "--tp", n_ranks]
    command += ["--device", options.device, "--parallel", 1, "--ctx-size", 256]
    request = {
        "prompt": [(7 * i * i + 3 * i) % vocab_size for i in range(N_PROMPT)],
        "max_tokens": N_GENERATED,
        "temperature": 0,
        "ignore_eos": True,
        "echo": True,
        "logprobs": 0,
    }
    with running_server(command) as port:
        reply = post(port, "/v1/completions", request)
    scores: Row = reply["choices"][0]["logprobs"]
    return scores


def median_gaps(one: Row, several: Row) -> dict[str, float]:
    """Generated tokens are comparable up to the first that differs."""
    gaps = []
    for i in range(1, len(one["tokens"])):
        gaps.append(abs(one["token_logprobs"][i] - several["token_logprobs"][i]))
        if i >= N_PROMPT and one["tokens"][i] != several["tokens"][i]:
            break
    parts = {"prompt": gaps[: N_PROMPT - 1], "generated": gaps[N_PROMPT - 1 :]}
    return {name: statistics.median(part) for name, part in parts.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config", type=Path)
    parser.add_argument("--tp", type=positive, default=2)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--penstock", type=program, default=PENSTOCK)
    options = parser.parse_args()
    shape = read_json(options.config)
    vocab_size = shape["vocab_size"]
    with tempfile.TemporaryDirectory() as folder:
        config = Path(folder, "config.json")
        config.write_text(json.dumps(shape))
        write_tokenizer(random_vocabulary(vocab_size), Path(folder))
        gaps = median_gaps(*(score(options, config, vocab_size, n) for n in (1, options.tp)))
    print(json.dumps(gaps))
    if not all(gap < LIMIT for gap in gaps.values()):
        raise ValueError(f"the log-probabilities differ from one rank's: {gaps}")


if __name__ == "__main__":
    run_script(main)
