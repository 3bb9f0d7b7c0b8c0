"""GPQA Diamond through lm-eval against `penstock serve`, with speculation off and on.

The data set is gated, so this reads your copy of gpqa_diamond.csv. The prompt and the scoring are
those of lm-eval's gpqa_diamond_cot_zeroshot. The exit status is 1 if speculation changed a reply or
drafted nothing. Run it as: scripts/python.sh clients bench/gpqa.py MODEL FILE
"""

import argparse
import csv
import logging
import os
import random
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from common import Row, positive, print_table, run_script
from evals import (
    CHAT_ROUTE,
    OFF,
    Comparison,
    Reply,
    make_parser,
    parse_with_drafter,
    request_fields,
    serving,
)

try:
    import datasets
    import lm_eval.tasks
    from aiohttp import ClientError
    from lm_eval.models.openai_completions import LocalChatCompletion
    from lm_eval.tasks._yaml_loader import load_yaml
except ImportError as error:
    sys.exit(f"gpqa.py: {error}. Run it as: scripts/python.sh clients bench/gpqa.py MODEL FILE")

TASK = "gpqa_diamond_cot_zeroshot"
TASK_FILE = Path(lm_eval.tasks.__file__).parent / "gpqa" / "cot_zeroshot" / f"{TASK}.yaml"
COLUMNS = ["Question", "Correct Answer", *(f"Incorrect Answer {n}" for n in (1, 2, 3))]
TIMEOUT_SECONDS = 24 * 3600  # lm-eval's five minutes would end a long reply


class Recorder(LocalChatCompletion):  # type: ignore[misc]
    """lm-eval's chat client, which also keeps each reply's tokens and timings."""

    def __init__(self, port: int, options: argparse.Namespace) -> None:
        super().__init__(
            model=options.model,
            base_url=f"http://127.0.0.1:{port}{CHAT_ROUTE}",
            header={"Content-Type": "application/json"},  # in place of OPENAI_API_KEY
            num_concurrent=options.parallel,
            max_retries=1,
            timeout=TIMEOUT_SECONDS,
        )
        self.replies: list[Reply] = []

    def parse_generations(self, outputs: Row, **_: Any) -> list[str]:
        self.replies.append(Reply.read(outputs))
        return [self.replies[-1].text]


@dataclass(frozen=True)
class Result:
    metrics: Row
    replies: list[Reply]  # by prompt, since they arrive in any order

    def cells(self) -> list[object]:
        filters = ["flexible-extract", "strict-match"]
        scores = [f"{self.metrics[f'exact_match,{name}']:.1%}" for name in filters]
        return [len(self.replies), *scores, sum(reply.is_cut_short for reply in self.replies)]


def read_questions(file: Path) -> list[Row]:
    with file.open(newline="", encoding="utf-8-sig") as lines:
        try:
            rows = list(csv.DictReader(lines))
        except (csv.Error, UnicodeError) as error:
            raise ValueError(f"{file} is not a CSV file: {error}") from error
    if not rows:
        raise ValueError(f"{file} has no questions")
    for number, row in enumerate(rows, 1):
        if missing := [column for column in COLUMNS if not row.get(column)]:
            raise ValueError(f'{file}: question {number} has no "{missing[0]}"')
    return [{column: row[column] for column in COLUMNS} for row in rows]


def make_task(questions: list[Row], seed: int) -> Row:
    """lm-eval's task, with each question's choices shuffled once. Left to itself, it shuffles data
    in memory at every reading, and so would score a reply against another order than was asked."""
    task: Row = load_yaml(TASK_FILE)
    random.seed(seed)
    shuffled = task.pop("process_docs")(datasets.Dataset.from_list(questions))
    return task | {"custom_dataset": lambda **_: datasets.DatasetDict(train=shuffled)}


def evaluate(options: argparse.Namespace, drafter: str, questions: list[Row]) -> Result:
    print(f"{drafter}: {len(questions)} questions", file=sys.stderr)
    with serving(options, drafter, "--parallel", options.parallel) as port:
        client = Recorder(port, options)
        try:
            results = lm_eval.simple_evaluate(
                model=client,
                tasks=[make_task(questions, options.seed)],
                task_manager=lm_eval.tasks.TaskManager(include_defaults=False),
                apply_chat_template=True,
                gen_kwargs=request_fields(options),
                torch_random_seed=None,
            )
        except ClientError as error:
            raise ValueError(f"a request failed: {error}") from error
    return Result(results["results"][TASK], sorted(client.replies, key=lambda r: r.prompt_ids))


def main() -> None:
    parser = make_parser(__doc__, max_tokens=4096)
    add = parser.add_argument
    add("file", type=Path, help="gpqa_diamond.csv")
    add("--limit", type=positive, help="ask only the first so many questions")
    add("--parallel", type=positive, default=8, help="requests at once (default: 8)")
    options = parse_with_drafter(parser)
    # lm-eval would send its requests for loopback through the environment's proxy.
    os.environ["no_proxy"] = "127.0.0.1," + os.getenv("no_proxy", os.getenv("NO_PROXY", ""))
    # One failed request abandons the others, whose tracebacks would bury its cause.
    logging.getLogger("asyncio").setLevel(logging.CRITICAL)

    questions = read_questions(options.file)[: options.limit]
    on = evaluate(options, options.speculate, questions)
    off = evaluate(options, OFF, questions)
    both = Comparison(off.replies, on.replies)
    headings = ["Speculation", "Questions", "Flexible", "Strict", "Cut short", *Comparison.HEADINGS]
    blanks = [""] * len(Comparison.HEADINGS)
    rows = [[OFF, *off.cells(), *blanks], [options.speculate, *on.cells(), *both.cells()]]
    print_table(headings, rows)
    both.check()


if __name__ == "__main__":
    run_script(main)
