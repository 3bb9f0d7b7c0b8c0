"""Requests to a running server."""

import ipaddress
from collections.abc import Mapping, Sequence
from typing import Any, Self, Unpack
from urllib.parse import urlsplit

import openai

from ._options import ChatOptions, Options, request_fields
from ._replies import Reply, Stream

Prompt = str | Sequence[int]
Messages = str | Sequence[Mapping[str, Any]]

SENT_HEADERS = {"accept", "content-length", "content-type", "host", "user-agent"}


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
        prompt = prompt if isinstance(prompt, str) else [int(token) for token in prompt]
        return self._stream("/completions", {"prompt": prompt, **fields})

    def stream_chat(self, messages: Messages, **options: Unpack[ChatOptions]) -> Stream:
        fields = request_fields(options, ChatOptions.__optional_keys__)
        if isinstance(messages, str):
            messages = [{"role": "user", "content": messages}]
        return self._stream("/chat/completions", {"messages": list(messages), **fields})

    def close(self) -> None:
        self.openai.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _stream(self, path: str, fields: dict[str, Any]) -> Stream:
        if fields.get("n", 1) != 1:
            raise ValueError("a Reply holds one choice; for n above 1, use the openai attribute")
        body = {**fields, "stream": True, "stream_options": {"include_usage": True}}
        chunks = self.openai.post(
            path, body=body, cast_to=object, stream=True, stream_cls=openai.Stream[object]
        )
        return Stream(chunks, self)
