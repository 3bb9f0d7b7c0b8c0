"""What a request gives back, whole or piece by piece."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Self

import openai


@dataclass
class ToolCall:
    id: str
    name: str
    arguments_json: str = ""

    @property
    def arguments(self) -> Any:
        return json.loads(self.arguments_json)


@dataclass
class Usage:
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int
    """Those of the prompt's tokens that came from the cache."""


@dataclass
class Delta:
    """What one step of a stream added."""

    text: str
    reasoning: str


@dataclass
class Reply:
    text: str = ""
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    finish_reason: str | None = None
    """One of "stop", "length" and "tool_calls". None, like `usage`, until a stream has ended."""
    usage: Usage | None = None

    def json(self) -> Any:
        return json.loads(self.text)

    @property
    def message(self) -> dict[str, Any]:
        """The reply as the next message of its conversation."""
        message: dict[str, Any] = {"role": "assistant", "content": self.text}
        if self.reasoning:
            message["reasoning_content"] = self.reasoning
        for call in self.tool_calls:
            function = {"name": call.name, "arguments": call.arguments_json}
            entry = {"id": call.id, "type": "function", "function": function}
            message.setdefault("tool_calls", []).append(entry)
        return message


@dataclass
class Ranked:
    """A document, with its place among those that were given."""

    index: int
    score: float
    text: str


class Stream:
    """Yields a reply's deltas, once. Leaving the loop or a `with` block cancels the request."""

    def __init__(self, chunks: openai.Stream[Any], owner: object) -> None:
        self.reply = Reply()
        """All that has been read so far."""
        self._chunks = chunks
        self._owner = owner  # a server stops when nothing refers to it

    def __iter__(self) -> Iterator[Delta]:
        if self._chunks.response.is_closed:
            return
        with self:
            for chunk in self._chunks:
                delta = self._add(chunk)
                if delta.text or delta.reasoning:
                    yield delta
        if self.reply.finish_reason is None:
            message = "The stream ended before the reply did."
            raise openai.APIConnectionError(message=message, request=self._chunks.response.request)

    def read(self) -> Reply:
        """Waits for the rest."""
        for _ in self:
            pass
        return self.reply

    def close(self) -> None:
        self._chunks.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __del__(self) -> None:
        self.close()

    def _add(self, chunk: dict[str, Any]) -> Delta:
        reply = self.reply
        if usage := chunk.get("usage"):
            cached = usage["prompt_tokens_details"]["cached_tokens"]
            reply.usage = Usage(usage["prompt_tokens"], usage["completion_tokens"], cached)
        choice = chunk["choices"][0] if chunk["choices"] else {}
        reply.finish_reason = choice.get("finish_reason") or reply.finish_reason
        delta = choice.get("delta", {})
        for call in delta.get("tool_calls") or []:
            if call["index"] == len(reply.tool_calls):
                reply.tool_calls.append(ToolCall(call["id"], call["function"]["name"]))
            reply.tool_calls[call["index"]].arguments_json += call["function"].get("arguments", "")
        text = choice.get("text") or delta.get("content") or ""
        reasoning = delta.get("reasoning_content") or ""
        reply.text += text
        reply.reasoning += reasoning
        return Delta(text, reasoning)
