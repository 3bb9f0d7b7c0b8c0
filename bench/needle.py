"""Needle in a haystack against `penstock serve`, with speculation off and on.

Each prompt hides a six-digit code among made-up sentences, and then asks for it. The exit status is
1 if speculation changed a reply or drafted nothing.
"""

import argparse
import bisect
import itertools
import random
import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass

from common import counts, positive, post, print_table, run_script
from evals import (
    OFF,
    Comparison,
    Reply,
    chat,
    conversation,
    make_parser,
    parse_with_drafter,
    serving,
)

# A sentence of hay takes a phrase from each list. None has a digit.
PHRASES = [
    ["The keeper", "A surveyor", "The miller", "An engineer", "The ferryman", "A young farmer"],
    ["painted", "inspected", "walked past", "repaired", "sketched", "asked about", "measured"],
    ["the old bridge", "a wooden barge", "the spillway", "a stone wall", "the pump house"],
    ["before dawn.", "in the rain.", "after lunch.", "last autumn.", "once again.", "at dusk."],
]
MIN_SENTENCE_TOKENS = 5  # fewer than the words of the shortest
PLACES = ["north gate", "boat shed", "turbine hall", "signal tower", "tool room", "lower lock"]


@dataclass(frozen=True)
class Case:
    length: int  # the most tokens in the prompt, with its template
    depth: int  # the percentage of the hay that comes before the needle
    code: str
    prompt: str

    def is_answered_by(self, reply: Reply) -> bool:
        return self.code in re.findall(r"\d+", reply.text)


def count_tokens(port: int, prompt: str) -> int:
    text = post(port, "/apply-template", conversation(prompt))["prompt"]
    return len(post(port, "/tokenize", {"content": text})["tokens"])


def make_case(port: int, length: int, depth: int, seed: str) -> Case:
    """With as many sentences as fit in `length` of the server's tokens."""
    generator = random.Random(seed)
    place, code = generator.choice(PLACES), str(generator.randrange(100_000, 1_000_000))
    hay = [" ".join(map(generator.choice, PHRASES)) for _ in range(length // MIN_SENTENCE_TOKENS)]

    def prompt(n_sentences: int) -> str:
        at = round(n_sentences * depth / 100)
        needle = f"The secret code for the {place} is {code}."
        text = " ".join([*hay[:at], needle, *hay[at:n_sentences]])
        return f"Read this text.\n\n{text}\n\nWhat is the secret code for the {place}?"

    too_many = bisect.bisect(range(len(hay)), length, key=lambda n: count_tokens(port, prompt(n)))
    if not too_many:
        raise ValueError(f"the needle and the question alone are longer than {length} tokens")
    return Case(length, depth, code, prompt(too_many - 1))


def make_cases(port: int, options: argparse.Namespace) -> list[Case]:
    grid = itertools.product(options.lengths, options.depths, range(options.samples))
    return [
        make_case(port, length, depth, f"{options.seed} {length} {depth} {sample}")
        for length, depth, sample in grid
    ]


def ask(port: int, side: str, cases: list[Case], options: argparse.Namespace) -> list[Reply]:
    replies: list[Reply] = []
    for length, group in itertools.groupby(cases, lambda case: case.length):
        print(f"{side}: {length} tokens", file=sys.stderr)
        replies += [chat(port, case.prompt, options) for case in group]
    return replies


def report(cases: list[Case], both: Comparison, options: argparse.Namespace) -> None:
    def found(replies: Sequence[Reply], among: list[int]) -> str:
        return f"{sum(cases[i].is_answered_by(replies[i]) for i in among)}/{len(among)}"

    rows: list[list[object]] = []
    for length in options.lengths:
        every = [i for i, case in enumerate(cases) if case.length == length]
        columns = [[i for i in every if cases[i].depth == depth] for depth in options.depths]
        part = Comparison([both.off[i] for i in every], [both.on[i] for i in every])
        for side, replies in (OFF, both.off), (options.speculate, both.on):
            scores = [found(replies, column) for column in [*columns, every]]
            rest = [""] * len(Comparison.HEADINGS) if side == OFF else part.cells()
            rows.append([f"{length:,}", side, *scores, *rest])
    depths = [f"{depth}%" for depth in options.depths]
    print_table(["Tokens", "Speculation", *depths, "Found", *Comparison.HEADINGS], rows)


def percentages(text: str) -> list[int]:
    values = [int(word) for word in text.split(",")]
    if not all(0 <= value <= 100 for value in values):
        raise ValueError
    return values


def main() -> None:
    parser = make_parser(__doc__, max_tokens=48)
    add = parser.add_argument
    add("--lengths", type=counts, default="512,1024,2048,4096", help="default: %(default)s")
    add("--depths", type=percentages, default="0,25,50,75,100", help="default: %(default)s")
    add("--samples", type=positive, default=4, help="for each length and depth (default: 4)")
    options = parse_with_drafter(parser)
    options.lengths, options.depths = sorted({*options.lengths}), sorted({*options.depths})

    flags = ["--parallel", 1, "--ctx-size", options.lengths[-1] + options.max_tokens]
    # The side that the server may refuse goes first.
    with serving(options, options.speculate, *flags) as port:
        cases = make_cases(port, options)
        on = ask(port, options.speculate, cases, options)
    with serving(options, OFF, *flags) as port:
        both = Comparison(ask(port, OFF, cases, options), on)
    report(cases, both, options)
    both.check()


if __name__ == "__main__":
    run_script(main)
