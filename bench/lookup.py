"""Times `--speculate lookup` against `off` on real weights, through `penstock serve`.

repeat: the model copies a passage from its prompt, which shows the gain
fresh:  it writes a new text, which shows the cost

The exit status is 1 if speculation changed a reply or drafted nothing.
"""

import argparse
import statistics
from collections import defaultdict
from collections.abc import Sequence

from common import positive, print_table, run_script, summary, take_turns
from evals import OFF, Comparison, Reply, chat, make_parser, serving

LOOKUP = "lookup"
# Model-written.
PASSAGE = (
    "The village of Harrow Ford built its first dam in a dry summer, when the river was low enough "
    "to wade. Masons cut the stone from a quarry two miles upstream, and horses dragged it down on "
    "sledges. A pipe of riveted iron carried the water from the lake to a small wheel beside the "
    "mill. At first the wheel lit only the school and the doctor's house. Within ten years there "
    "were lamps along every street, and the baker had sold his wood pile. The keeper walked the "
    "wall each morning with a notebook, looking for damp patches and listening for any change in "
    "the sound of the gates. In spring he raked branches from the screens, and in winter he broke "
    "the ice with a long pole. His daughter took over the work when his knees gave out. She added "
    "a ladder for the salmon, replaced the bearings, and taught the children to read the gauge. "
    "When the great flood came, neighbours stood on the bank all night with lanterns, expecting "
    "the worst. The water rose to within a hand of the top, stayed there until noon, and slowly "
    "fell. Nobody has doubted the masons since, and their names are now carved above the door."
)
TASKS = {
    "repeat": f"Repeat the following text exactly, word for word.\n\n{PASSAGE}",
    "fresh": "Explain in detail how a hydroelectric power station works.",
}
WARM_UP = "Name three rivers."
RUN_TOKENS = 4


def repeated_share(reply: Reply) -> float:
    """The share of the reply's tokens that end a run of RUN_TOKENS which came earlier too."""
    ids = reply.prompt_ids + reply.ids
    first_ends: dict[tuple[int, ...], int] = {}
    n_repeated = 0
    for end in range(RUN_TOKENS, len(ids) + 1):
        first_end = first_ends.setdefault(tuple(ids[end - RUN_TOKENS : end]), end)
        n_repeated += first_end < end and end > len(reply.prompt_ids)
    return n_repeated / len(reply.ids)


def measure(options: argparse.Namespace) -> dict[str, Comparison]:
    """Each run has a new server, so that one model is in memory and no run learns from another."""
    replies: defaultdict[tuple[str, str], list[Reply]] = defaultdict(list)
    for side in take_turns(LOOKUP, [LOOKUP, OFF], options.rounds):
        with serving(options, side, "--parallel", 1) as port:
            chat(port, WARM_UP, options)
            for task, prompt in TASKS.items():
                replies[task, side].append(chat(port, prompt, options))
    return {task: Comparison(replies[task, OFF], replies[task, LOOKUP]) for task in TASKS}


def rates(replies: Sequence[Reply]) -> list[float]:
    if any(len(reply.ids) < 2 for reply in replies):
        raise ValueError("a reply ended with its first token, so there is no decoding to time")
    return [reply.tokens_per_second for reply in replies]


def row(task: str, both: Comparison) -> list[object]:
    reply, off, on = both.off[0], rates(both.off), rates(both.on)
    speeds = [summary(off), summary(on), f"{statistics.median(on) / statistics.median(off):.2f}"]
    return [task, len(reply.ids), f"{repeated_share(reply):.0%}", *speeds, *both.cells()]


def main() -> None:
    parser = make_parser(__doc__, max_tokens=256)
    parser.add_argument("--rounds", type=positive, default=5, help="for each side (default: 5)")
    options = parser.parse_args()

    tasks = measure(options)
    speeds = ["Off, tok/s", "Spread", "Lookup, tok/s", "Spread", "Ratio"]
    headings = ["Task", "Tokens", "Repeated", *speeds, *Comparison.HEADINGS]
    print_table(headings, [row(task, both) for task, both in tasks.items()])
    off = [reply for both in tasks.values() for reply in both.off]
    on = [reply for both in tasks.values() for reply in both.on]
    Comparison(off, on).check()


if __name__ == "__main__":
    run_script(main)
