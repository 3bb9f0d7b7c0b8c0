"""Starts a Penstock server or connects to one, to generate, chat, embed and rerank."""

from openai import APIError

from ._client import Client
from ._options import ChatOptions, Options
from ._replies import Delta, Ranked, Reply, Stream, ToolCall, Usage
from ._server import Server, StartError

__all__ = [
    "APIError",
    "ChatOptions",
    "Client",
    "Delta",
    "Options",
    "Ranked",
    "Reply",
    "Server",
    "StartError",
    "Stream",
    "ToolCall",
    "Usage",
]
