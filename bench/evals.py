"""What needle.py, gpqa.py and lookup.py share: two servers that differ only in speculation."""

import argparse
import shlex
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Self

from common import PENSTOCK, Row, positive, post, program, running_server

OFF = "off"
CHAT_ROUTE = "/v1/chat/completions"


@dataclass(frozen=True)
class Reply:
    text: str
    prompt_ids: list[int]
    ids: list[int]  # with any reasoning, which the text leaves out
    is_cut_short: bool
    tokens_per_second: float
    draft_n: int
    draft_n_accepted: int

    @classmethod
    def read(cls, body: Row) -> Self:
        """From the answer to a chat request that had `return_token_ids`."""
        (choice,), timings = body["choices"], body["timings"]
        return cls(
            text=choice["message"]["content"] or "",
            prompt_ids=body["prompt_token_ids"],
            ids=choice["token_ids"],
            is_cut_short=choice["finish_reason"] == "length",
            tokens_per_second=timings["predicted_per_second"],
            draft_n=timings.get("draft_n", 0),
            draft_n_accepted=timings.get("draft_n_accepted", 0),
        )


@dataclass(frozen=True)
class Comparison:
    """Replies to the same requests, in the same order."""

    off: Sequence[Reply]
    on: Sequence[Reply]

    HEADINGS = ("Identical", "draft_n", "draft_n_accepted")

    @property
    def n_identical(self) -> int:
        pairs = zip(self.off, self.on, strict=True)
        return sum((off.prompt_ids, off.ids) == (on.prompt_ids, on.ids) for off, on in pairs)

    @property
    def draft_n(self) -> int:
        return sum(reply.draft_n for reply in self.on)

    def cells(self) -> list[object]:
        accepted = sum(reply.draft_n_accepted for reply in self.on)
        return [f"{self.n_identical}/{len(self.on)}", self.draft_n, accepted]

    def check(self) -> None:
        if n_different := len(self.on) - self.n_identical:
            raise ValueError(f"speculation changed {n_different} of {len(self.on)} replies")
        if not self.draft_n:
            raise ValueError("no token was drafted, so the replies say nothing about speculation")


def serving(
    options: argparse.Namespace, drafter: str, *flags: object
) -> AbstractContextManager[int]:
    """The port of a new server that speculates with `drafter`, which may be OFF."""
    settings = {"--device": options.device, "--threads": options.threads, "--speculate": drafter}
    if drafter != OFF:
        settings |= {"--draft-min": options.draft_min, "--draft-max": options.draft_max}
    if drafter == "draft":
        settings |= {"--draft-model": options.draft_model}
    given = [f"{flag}={value}" for flag, value in settings.items() if value is not None]
    command = [options.penstock, "serve", "-m", options.model, *given, *flags]
    return running_server([*command, *options.server_flags])


def request_fields(options: argparse.Namespace) -> Row:
    return {
        "max_tokens": options.max_tokens,
        "temperature": options.temperature,
        "seed": options.seed,
        "return_token_ids": True,
    }


def conversation(prompt: str) -> Row:
    return {"messages": [{"role": "user", "content": prompt}]}


def chat(port: int, prompt: str, options: argparse.Namespace) -> Reply:
    return Reply.read(post(port, CHAT_ROUTE, conversation(prompt) | request_fields(options)))


def make_parser(description: str, max_tokens: int) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("model", help="a folder or a hub name, with a chat template")
    add("--penstock", type=program, default=PENSTOCK)
    add("--device", help="as in penstock serve, like the next three")
    add("-t", "--threads", type=positive)
    add("--draft-min", type=int, choices=range(8), metavar="K")
    add("--draft-max", type=int, choices=range(1, 8), metavar="K")
    add("--server-flags", type=shlex.split, default=[], help="as in --server-flags='-c 8192'")
    add("-n", "--max-tokens", type=positive, default=max_tokens, help="default: %(default)s")
    add("--temperature", type=float, default=0, help="default: 0")
    add("--seed", type=positive, default=1, help="default: 1")
    return parser


def parse_with_drafter(parser: argparse.ArgumentParser) -> argparse.Namespace:
    """The options, with a choice of the drafter."""
    add = parser.add_argument
    add("--speculate", choices=["mtp", "draft", "lookup"], help="default: lookup")
    add("--draft-model", help="a smaller model with the same vocabulary; implies --speculate draft")
    options = parser.parse_args()
    options.speculate = options.speculate or ("draft" if options.draft_model else "lookup")
    if (options.speculate == "draft") != bool(options.draft_model):
        parser.error("--speculate draft and --draft-model go together")
    return options
