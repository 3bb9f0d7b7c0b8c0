"""Limits of the server that only a large request or a stalled client reaches."""

import json
import socket

from serving import END, HELLO, TIMEOUT, Server, write_tiny_model
from tokenizers import Tokenizer

CHAT, COMPLETION = "/v1/chat/completions", "/completion"


def head(size):
    return f"POST {CHAT} HTTP/1.1\r\nContent-Length: {size}\r\n\r\n".encode()


def test_what_the_choices_of_a_request_may_hold(scripted):
    """1,024 replies of 8,191 tokens to a prompt of one are 2 ** 23 tokens."""
    body = {"prompt": [1], "n": 1024, "n_predict": 8191}
    scripted.script("")
    assert scripted.post(COMPLETION, body).status == 200
    reply = scripted.post(COMPLETION, body | {"n_predict": 8192})
    assert reply.status == 400 and "the limit is 8388608; lower max_tokens" in reply.text


def test_a_grammars_size_times_its_choices(scripted):
    body = {"prompt": "a", "n_predict": 1, "grammar": 'root ::= "a" #' + "x" * 2**16}
    assert scripted.post(COMPLETION, body | {"n": 2}).status == 200
    reply = scripted.post(COMPLETION, body | {"n": 1024})
    assert reply.status == 400 and f"1024 choices pass the limit of {2**26}" in reply.text


def test_the_nesting_of_a_body(scripted):
    for n_levels, status in [(128, 200), (129, 400)]:
        lists = b"[" * (n_levels - 1) + b"]" * (n_levels - 1)
        assert scripted.post("/tokenize", b'{"content": "a", "b": %b}' % lists).status == status


def test_bodies_share_their_memory(tiny_model):
    """Text counts four times, so two of these don't fit."""
    body = {"messages": HELLO, "padding": "x" * 150_000}
    with Server(tiny_model, "--body-memory-mib", 1, scripted=True) as server:
        server.script("Hello", stalls=True)
        with server.stream(CHAT, body) as first:
            assert first.response.status == 200
            reply = server.post(CHAT, body)
            assert reply.status == 503 and "--body-memory-mib" in reply.text
            server.script("Hello")
            assert list(first)[-1].data == "[DONE]"
        assert server.post(CHAT, body).status == 200

        with socket.create_connection((server.host, server.port), TIMEOUT) as arriving:
            arriving.sendall(head(2**21).ljust(2**20 + 1))
            assert arriving.recv(12) == b"HTTP/1.1 413"
        assert server.post(CHAT, body).status == 200


def test_a_stream_is_closed_when_too_much_of_it_is_unread(tiny_model):
    body = {"messages": HELLO, "stream": True, "n": 16, "logprobs": True, "top_logprobs": 20}
    text = json.dumps(body).encode()
    with Server(tiny_model, "--idle-timeout", 0, scripted=True) as server:
        server.script("la ", repeats=True)
        with socket.create_connection((server.host, server.port), TIMEOUT) as connection:
            connection.sendall(head(len(text)) + text)
            server.wait_for(lambda: " 499 " in server.log)
        assert server.metric("vllm:num_requests_running") == 0


def test_a_reply_past_its_grammar_when_an_end_token_is_beyond_the_vocabulary(tiny_model, tmp_path):
    end = Tokenizer.from_file(str(tiny_model / "tokenizer.json")).token_to_id(END)
    body = {"prompt": "a", "grammar": 'root ::= "b"', "ignore_eos": True, "n_predict": 4}
    with Server(write_tiny_model(tmp_path, eos_token_id=[2_000_000_000, end])) as server:
        reply = server.post(COMPLETION, body | {"return_tokens": True})
        assert reply.json["tokens"] == [ord("b"), end, end, end]


def test_only_a_real_zero_in_a_key_is_refused(scripted):
    """The pass that sizes a body has to tell its strings from its structure."""
    for text in [
        rb'"\\u0000": 1',
        rb'"a": "\u0000:", "b\"": "\\", "c": 1',
        rb'"\ud800": "' + b"'\"",
    ]:
        assert scripted.post("/tokenize", b'{"content": "a", %b}' % text).status == 200
    reply = scripted.post("/tokenize", rb'{"a\\": 1, "content\u0000x": "a"}')
    assert reply.status == 400 and "U+0000" in reply.text
    for cut in [b'{"', b'{"a\\', b'{"a\\u00', b"{'content': 'a'}"]:
        assert "invalid JSON" in scripted.post("/tokenize", cut).text
    halves = scripted.post("/tokenize", rb'{"content": "\ud83d\ude00\ud83d"}').json
    assert halves["tokens"] == scripted.encode("😀\ufffd")
