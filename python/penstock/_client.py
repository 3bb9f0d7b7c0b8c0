"""Requests to a running server."""

import array
import base64
import ipaddress
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Self, Unpack
from urllib.parse import urlsplit

import openai

from ._options import ChatOptions, Options, request_fields
from ._replies import Ranked, Reply, Stream

Prompt = str | Sequence[int]
Messages = str | Sequence[Mapping[str, Any]]

SENT_HEADERS = {"accept", "content-length", "content-type", "host", "user-agent"}
MAX_INPUTS = 2048  # of one request to embed or rerank


def as_json(prompt: Prompt) -> str | list[int]:
    return prompt if isinstance(prompt, str) else [int(token) for token in prompt]


def is_this_machine(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host == "localhost"
    return address.is_loopback or address.is_unspecified


class Client:
    """A connection to the server at `url`. `timeout` is the longest silence, in seconds."""

    def __init__(
        self, url: str, *, api_key: str | None = None, timeout: float | None = None
    ) -> None:
        self.url = url.rstrip("/").removesuffix("/v1")
        address = urlsplit(self.url)
        if address.scheme not in ("http", "https") or not address.hostname:
            raise ValueError(f"url must be like http://127.0.0.1:8080, not {url!r}")

        # The SDK fills headers from OPENAI_* variables, whose secrets are not for this server.
        def set_headers(request: Any) -> None:
            for name in set(request.headers) - SENT_HEADERS:
                del request.headers[name]
            if api_key:
                request.headers["Authorization"] = f"Bearer {api_key}"

        http_client = openai.DefaultHttpxClient(
            trust_env=not is_this_machine(address.hostname),
            follow_redirects=False,
            event_hooks={"request": [set_headers]},
        )
        self.openai = openai.OpenAI(
            base_url=f"{self.url}/v1",
            api_key="unused",
            timeout=timeout,
            max_retries=0,
            http_client=http_client,
        )
        """The SDK's client for this server."""

    def generate(self, prompt: Prompt, **options: Unpack[Options]) -> Reply:
        """Continues a text or a list of token ids, without the chat template."""
        return self.stream_generate(prompt, **options).read()

    def chat(self, messages: Messages, **options: Unpack[ChatOptions]) -> Reply:
        """Answers a conversation. A string is one message from the user."""
        return self.stream_chat(messages, **options).read()

    def stream_generate(self, prompt: Prompt, **options: Unpack[Options]) -> Stream:
        fields = request_fields(options, Options.__optional_keys__)
        return self._stream("/completions", {"prompt": as_json(prompt), **fields})

    def stream_chat(self, messages: Messages, **options: Unpack[ChatOptions]) -> Stream:
        fields = request_fields(options, ChatOptions.__optional_keys__)
        if isinstance(messages, str):
            messages = [{"role": "user", "content": messages}]
        return self._stream("/chat/completions", {"messages": list(messages), **fields})

    def embed(
        self,
        texts: Sequence[Prompt],
        *,
        dimensions: int | None = None,
        normalize: bool = True,
        prompt_name: str | None = None,
        truncate: bool | None = None,
    ) -> list[list[float]]:
        """A vector for each text or list of token ids."""
        fields = {"dimensions": dimensions, "normalize": normalize, "encoding_format": "base64"}
        reply_parts = self._in_parts("/embeddings", "input", texts, prompt_name, truncate, fields)
        encoded = [entry["embedding"] for _, reply in reply_parts for entry in reply["data"]]
        return [array.array("f", base64.b64decode(vector)).tolist() for vector in encoded]

    def rerank(
        self,
        query: str,
        documents: Sequence[str],
        *,
        top_n: int | None = None,
        prompt_name: str | None = None,
        truncate: bool | None = None,
    ) -> list[Ranked]:
        """The documents, or the `top_n` best of them, best first."""
        fields = {"query": query, "top_n": top_n, "return_documents": False}
        ranking = []
        for start, reply in self._in_parts(
            "/rerank", "documents", documents, prompt_name, truncate, fields
        ):
            for result in reply["results"]:
                index = start + result["index"]
                ranking.append(Ranked(index, result["relevance_score"], documents[index]))
        return sorted(ranking, key=lambda ranked: -ranked.score)[: top_n or None]

    def close(self) -> None:
        self.openai.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _in_parts(
        self,
        path: str,
        key: str,
        inputs: Sequence[Prompt],
        prompt_name: str | None,
        truncate: bool | None,
        fields: Mapping[str, Any],
    ) -> Iterator[tuple[int, Any]]:
        """Where each request's inputs start, and its reply."""
        if isinstance(inputs, str):
            raise TypeError("give a list of texts, not one text")
        fields = {**fields, "prompt_name": prompt_name, "truncate": truncate}
        for start in range(0, len(inputs), MAX_INPUTS):
            part = [as_json(item) for item in inputs[start : start + MAX_INPUTS]]
            yield start, self.openai.post(path, body={**fields, key: part}, cast_to=object)

    def _stream(self, path: str, fields: dict[str, Any]) -> Stream:
        if fields.get("n", 1) != 1:
            raise ValueError("a Reply holds one choice; for n above 1, use the openai attribute")
        body = {**fields, "stream": True, "stream_options": {"include_usage": True}}
        chunks = self.openai.post(
            path, body=body, cast_to=object, stream=True, stream_cls=openai.Stream[object]
        )
        return Stream(chunks, self)
