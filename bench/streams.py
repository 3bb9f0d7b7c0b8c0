"""Times many chat streams at once. While they run it only stores what arrives, and when."""

import bisect
import itertools
import json
import selectors
import socket
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

SILENCE_SECONDS = 3600

Json = dict[str, Any]
Arrivals = list[tuple[float, bytes]]


@dataclass(frozen=True)
class Stream:
    sent: float
    times: list[float]  # of the frames that hold text
    prompt_tokens: int
    cached_tokens: int
    reply_tokens: int  # a few more than the frames, since a character may span tokens

    def tokens_between(self, start: float, end: float) -> float:
        frames = bisect.bisect(self.times, end) - bisect.bisect(self.times, start)
        return frames * self.reply_tokens / len(self.times)


def frames_of(arrivals: Arrivals) -> Iterator[tuple[float, bytes]]:
    """The frames of a chunked reply, each with the time at which it was whole."""
    data = b"".join(piece for _, piece in arrivals)
    ends = list(itertools.accumulate(len(piece) for _, piece in arrivals))
    head, _, body = data.partition(b"\r\n\r\n")
    if not head.startswith(b"HTTP/1.1 200") or b"chunked" not in head.lower():
        raise ValueError(f"the server answered {head[:40]!r} {body[:400]!r}")
    at, pending = len(head) + 4, b""
    while size := int(data[at : (line_end := data.index(b"\r\n", at))], 16):
        at = line_end + 2 + size + 2
        *frames, pending = (pending + data[line_end + 2 : at - 2]).split(b"\n\n")
        arrived = arrivals[bisect.bisect_left(ends, at - 2)][0]
        yield from ((arrived, frame) for frame in frames)


def read_stream(sent: float, arrivals: Arrivals) -> Stream:
    times: list[float] = []
    usage: Json = {}
    for arrived, frame in frames_of(arrivals):
        if not frame.startswith(b"data: {"):
            continue
        chunk = json.loads(frame.removeprefix(b"data: "))
        if "error" in chunk:
            raise ValueError(f"a stream failed: {chunk['error']}")
        usage = chunk.get("usage") or usage
        if any(choice["delta"].get("content") for choice in chunk["choices"]):
            times.append(arrived)
    if not usage or not times:
        raise ValueError("a stream ended without text or usage")
    cached = usage["prompt_tokens_details"]["cached_tokens"]
    return Stream(sent, times, usage["prompt_tokens"], cached, usage["completion_tokens"])


def encode_request(port: int, body: Json) -> bytes:
    text = json.dumps(body | {"stream": True, "stream_options": {"include_usage": True}})
    return (
        f"POST /v1/chat/completions HTTP/1.1\r\nHost: 127.0.0.1:{port}\r\nConnection: close\r\n"
        f"Content-Type: application/json\r\nContent-Length: {len(text)}\r\n\r\n{text}"
    ).encode()


def run_streams(port: int, bodies: list[Json]) -> list[Stream]:
    """Sends all the requests at once to the server on loopback, and reads them to their ends."""
    records: list[tuple[float, Arrivals]] = []
    with selectors.DefaultSelector() as selector:
        for request in [encode_request(port, body) for body in bodies]:
            records.append((time.perf_counter(), []))
            connection = socket.create_connection(("127.0.0.1", port))
            connection.sendall(request)
            selector.register(connection, selectors.EVENT_READ, (connection, records[-1][1]))
        while selector.get_map():
            ready = selector.select(SILENCE_SECONDS)
            if not ready:
                raise ValueError(f"the server was silent for {SILENCE_SECONDS} s")
            now = time.perf_counter()
            for key, _ in ready:
                connection, arrivals = key.data
                if piece := connection.recv(1 << 16):
                    arrivals.append((now, piece))
                else:
                    selector.unregister(connection)
                    connection.close()
    return [read_stream(sent, arrivals) for sent, arrivals in records]


def decode_rate(streams: list[Stream]) -> float:
    """Tokens/s of all streams, while every one of them was decoding."""
    start = max(stream.times[0] for stream in streams)
    end = min(stream.times[-1] for stream in streams)
    if end <= start:
        raise ValueError("the streams never all decoded at once: raise --decode-tokens")
    return sum(stream.tokens_between(start, end) for stream in streams) / (end - start)


def throughput(streams: list[Stream]) -> float:
    """Reply tokens/s, from the first request to the last token."""
    seconds = max(stream.times[-1] for stream in streams) - min(stream.sent for stream in streams)
    return sum(stream.reply_tokens for stream in streams) / seconds
