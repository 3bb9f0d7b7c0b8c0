"""The keyword arguments of a request. One that is left out takes the server's default."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypedDict


class Options(TypedDict, total=False):
    max_tokens: int
    stop: str | Sequence[str]
    ignore_eos: bool
    seed: int
    temperature: float
    top_k: int
    """Keeps every token at 0 or below, and at or above the size of the vocabulary."""
    top_p: float
    min_p: float
    typical_p: float
    top_n_sigma: float
    repeat_penalty: float
    repeat_last_n: int
    frequency_penalty: float
    presence_penalty: float
    dry_multiplier: float
    dry_base: float
    dry_allowed_length: int
    dry_penalty_last_n: int
    dry_sequence_breakers: Sequence[str]
    xtc_probability: float
    xtc_threshold: float
    logit_bias: Mapping[int, float]
    schema: Mapping[str, Any]
    """A JSON Schema that the reply follows."""
    grammar: str
    """A GBNF grammar that the reply follows."""
    extra: Mapping[str, Any]
    """Further fields of the request, sent as they are."""


class ChatOptions(Options, total=False):
    tools: Sequence[Mapping[str, Any]]
    tool_choice: Literal["auto", "none", "required"] | Mapping[str, Any]
    parallel_tool_calls: bool
    reasoning_effort: str
    chat_template_kwargs: Mapping[str, Any]


def request_fields(options: Mapping[str, Any], known: frozenset[str]) -> dict[str, Any]:
    # The server ignores a field that it doesn't know, so a slip has to be caught here.
    if unknown := sorted(options.keys() - known):
        raise TypeError(f"unknown option: {', '.join(unknown)}")
    fields = {name: value for name, value in options.items() if value is not None}
    if "schema" in fields:
        schema = {"name": "reply", "schema": fields.pop("schema")}
        fields["response_format"] = {"type": "json_schema", "json_schema": schema}
    extra = fields.pop("extra", {})
    return {**fields, **extra}
