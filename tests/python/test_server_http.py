"""Who may use the server, and its limits on connections and bodies."""

import json
import socket
import ssl
import subprocess
import time
import urllib.request

import pytest
from commands import penstock
from serving import HELLO, TIMEOUT, Server

CHAT, MESSAGES = "/v1/chat/completions", "/v1/messages"
BODY = {"messages": HELLO, "max_tokens": 9}


def says_hello(server, headers=None):
    reply = server.post(CHAT, BODY, headers)
    return reply.status == 200 and reply.json["choices"][0]["message"]["content"] == "Hello"


def connect(server):
    return socket.create_connection((server.host, server.port), TIMEOUT)


def raw_post(body, version="1.1", more=""):
    text = json.dumps(body)
    return f"POST {CHAT} HTTP/{version}\r\n{more}Content-Length: {len(text)}\r\n\r\n{text}".encode()


def read_to_end(connection):
    return b"".join(iter(lambda: connection.recv(1 << 16), b""))


# ---- Access ----


@pytest.mark.shows_effect("api-key", "api-key-file")
def test_keys(tiny_model, tmp_path):
    (tmp_path / "my keys").write_bytes(b"\xef\xbb\xbfthird\r\n# note\r\n\r\n fourth \r\n")
    flags = ["--api-key", "first, second", "--api-key-file", tmp_path / "my keys"]
    with Server(tiny_model, *flags, scripted=True) as server:
        for key in ["first", "second", "third", "fourth"]:
            assert says_hello(server, {"Authorization": f"Bearer {key}"})
            assert says_hello(server, {"x-api-key": key})
        for key in ["", "firs", "first1", "first, second", "# note"]:
            assert server.post(CHAT, BODY, {"Authorization": f"Bearer {key}"}).status == 401
        assert server.post(CHAT, BODY).json["error"]["type"] == "authentication_error"
        refusal = server.post(MESSAGES, BODY).json
        assert (refusal["type"], refusal["error"]["type"]) == ("error", "authentication_error")
        statuses = {"/": 200, "/health": 200, "/v1/models": 200}
        statuses |= {"/props": 401, "/slots": 401, "/metrics": 401}
        assert {path: server.get(path).status for path in statuses} == statuses


def test_a_key_file_without_keys_opens_nothing(tiny_model, tmp_path):
    (tmp_path / "keys").write_text("# none yet\n")
    result = penstock("serve", "-m", tiny_model, "--port", 0, "--api-key-file", tmp_path / "keys")
    assert result.returncode and b"holds no key" in result.stderr


def test_other_origins_and_hosts_are_kept_out(scripted):
    assert scripted.host == "127.0.0.1"
    for origin in ["http://other.example", "null", f"http://127.0.0.1:{scripted.port + 1}"]:
        for method in ["POST", "OPTIONS"]:
            reply = scripted.request(method, CHAT, BODY, {"Origin": origin})
            assert reply.status == 403 and "Access-Control-Allow-Origin" not in reply.headers
    renamed = {"Host": "other.example", "Origin": "http://other.example"}
    assert "--allowed-hosts" in scripted.post(CHAT, BODY, renamed).json["error"]["message"]
    assert says_hello(scripted, {"Origin": scripted.url})
    assert says_hello(scripted, {"Host": "localhost:1", "Origin": "http://localhost:1"})


@pytest.mark.shows_effect("allowed-origins", "allowed-hosts")
def test_listed_origins_and_hosts_are_let_in(tiny_model):
    flags = ["--allowed-origins", "http://a.example/, http://B.example", "--allowed-hosts", "proxy"]
    with Server(tiny_model, *flags, "--api-key", "key", scripted=True) as server:
        for origin in ["http://a.example", "http://b.example"]:
            asks = {"Origin": origin, "Access-Control-Request-Headers": "x-api-key"}
            reply = server.request("OPTIONS", CHAT, None, asks)
            assert (reply.status, reply.headers["Access-Control-Allow-Origin"]) == (204, origin)
            assert reply.headers["Access-Control-Allow-Headers"] == "x-api-key"
            assert says_hello(server, {"Origin": origin, "x-api-key": "key"})
        assert says_hello(server, {"Host": "proxy:443", "x-api-key": "key"})
        assert server.post(CHAT, BODY, {"Origin": "http://a.example.org"}).status == 403


@pytest.mark.shows_effect("ssl-key-file", "ssl-cert-file")
def test_tls(tiny_model, tmp_path):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    make = "openssl req -x509 -newkey ed25519 -nodes -subj /CN=test -addext".split()
    files = ["subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", certificate]
    subprocess.run([*make, *files], check=True, capture_output=True)
    context = ssl.create_default_context(cafile=certificate)
    handlers = urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=context)
    opener = urllib.request.build_opener(*handlers)

    flags = ["--ssl-key-file", key, "--ssl-cert-file", certificate]
    with Server(tiny_model, *flags, scripted=True, wait=False) as server:
        server.wait_for(lambda: "serving" in server.log)
        with pytest.raises(ConnectionError):
            server.get("/health")
        with opener.open(server.url + CHAT, json.dumps(BODY | {"stream": True}).encode()) as reply:
            assert server.url.startswith("https:") and reply.read().endswith(b"data: [DONE]\n\n")

    for bad, words in [(flags[:2], "both"), ([*flags[:3], key], "--ssl-cert-file")]:
        result = penstock("serve", "-m", tiny_model, "--port", 0, *bad)
        assert result.returncode and words in result.stderr.decode()


def test_the_log_has_a_line_for_each_request_and_none_of_its_text(scripted):
    scripted.script("private answer")
    start = len(scripted.log)
    question = {"messages": [{"role": "user", "content": "private question"}]}
    usage = scripted.post(CHAT + "?key=private", question).json["usage"]
    scripted.post(CHAT, question | {"top_p": "private"})
    scripted.get("/a%0Ab")
    scripted.wait_for(lambda: "404" in scripted.log[start:])
    lines = scripted.log[start:].splitlines()[-3:]
    assert lines[0].startswith(f"POST {CHAT} 200 prompt={usage['prompt_tokens']} cached=")
    assert lines[1].startswith(f"POST {CHAT} 400 ") and lines[2].startswith("GET /a%0Ab 404 ")
    assert "private" not in scripted.log


# ---- HTTP ----


def test_unknown_routes_and_methods(scripted):
    assert scripted.get("/v1/nothing").json["error"]["type"] == "not_found_error"
    reply = scripted.get(CHAT)
    assert (reply.status, reply.headers["Allow"]) == (405, "POST")
    reply = scripted.request("HEAD", "/health")
    assert (reply.status, reply.body) == (200, b"")


def test_pipelined_requests_and_an_old_clients_stream(scripted):
    scripted.script("Hello", step_ms=2)
    with connect(scripted) as connection:
        connection.sendall(raw_post(BODY))
        time.sleep(0.004)  # so that the rest arrives while the first is being answered
        connection.sendall(raw_post(BODY) + raw_post(BODY, more="Connection: close\r\n"))
        assert read_to_end(connection).count(b'"Hello"') == 3
    with connect(scripted) as connection:
        connection.sendall(raw_post(BODY | {"stream": True}, "1.0", "Connection: keep-alive\r\n"))
        assert read_to_end(connection).endswith(b"data: [DONE]\n\n")


@pytest.mark.parametrize(
    "text",
    [
        b"nonsense\r\n\r\n",
        b"POST / HTTP/1.1\r\nContent-Length: -1\r\n\r\n",
        b"GET /" + b"a" * 70000,
    ],
    ids=["words", "length", "long line"],
)
def test_broken_http(scripted, text):
    with connect(scripted) as connection:
        connection.sendall(text)
        assert connection.recv(12) in (b"HTTP/1.1 400", b"HTTP/1.1 413")
    assert says_hello(scripted)


# ---- Limits ----


@pytest.mark.shows_effect("max-body-mib", "body-memory-mib")
def test_the_size_and_nesting_of_a_body(tiny_model):
    flags = ["--max-body-mib", 1, "--body-memory-mib", 16]
    with Server(tiny_model, *flags, scripted=True) as server:
        assert server.post(CHAT, BODY | {"padding": "x" * 1_000_000}).status == 200
        for route in [CHAT, MESSAGES]:
            reply = server.post(route, BODY | {"padding": "x" * 1_100_000})
            assert reply.status == 413 and "--max-body-mib" in reply.json["error"]["message"]
        reply = server.post(CHAT, BODY | {"padding": [{}] * 200_000})
        assert reply.status == 413 and "--body-memory-mib" in reply.text
        reply = server.post(CHAT, b'{"padding": ' + b"[" * 20000 + b"]" * 20000 + b"}")
        assert reply.status == 400 and "nest" in reply.text
        with connect(server) as connection:  # refused from its headers alone
            connection.sendall(b"POST /completion HTTP/1.1\r\nContent-Length: 999999999\r\n\r\n")
            assert connection.recv(12) == b"HTTP/1.1 413"
        assert says_hello(server)


@pytest.mark.shows_effect("max-connections")
def test_the_number_of_connections(tiny_model):
    with Server(tiny_model, "--max-connections", 3, scripted=True, wait=False) as server:
        server.wait_for(lambda: "serving" in server.log)  # a probe would take a connection
        idle = [connect(server) for _ in range(3)]
        reply = server.post(CHAT, BODY)
        assert reply.status == 503 and "--max-connections" in reply.text
        assert int(reply.headers["Retry-After"]) > 0
        for connection in idle:
            connection.close()
        server.wait_for(lambda: says_hello(server))


@pytest.mark.shows_effect("idle-timeout")
def test_idle_connections_close_but_not_one_that_waits_for_its_reply(tiny_model):
    with Server(tiny_model, "--idle-timeout", 0.3, scripted=True) as server:
        with connect(server) as silent, connect(server) as unfinished:
            unfinished.sendall(raw_post(BODY)[:-5])
            server.script("Hello", step_ms=100)
            assert says_hello(server)
            assert read_to_end(silent) == read_to_end(unfinished) == b""


def test_a_client_that_stops_reading_is_dropped(tiny_model):
    with Server(tiny_model, "--idle-timeout", 0.3, scripted=True) as server:
        server.script("la ", repeats=True)
        body = {"messages": HELLO, "stream": True, "n": 16, "logprobs": True, "top_logprobs": 20}
        with connect(server) as connection:
            connection.sendall(raw_post(body))
            server.wait_for(lambda: " 499 " in server.log)
        assert server.metric("vllm:num_requests_running") == 0
