"""The penstock package in python/."""

import http.server
import os
import re
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import openai
import penstock
import pytest
from commands import CHAT_MODEL, ENVIRONMENT, trained
from paths import PENSTOCK, ROOT
from serving import HELLO, TIMEOUT

WEATHER = {"type": "object", "properties": {"city": {"type": "string"}}}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": WEATHER}}]


@pytest.fixture(autouse=True)
def environment(monkeypatch):
    for name, value in (ENVIRONMENT | {"PENSTOCK_BINARY": str(PENSTOCK)}).items():
        monkeypatch.setenv(name, value)


@pytest.fixture
def client(scripted):
    with penstock.Client(scripted.url) as client:
        yield client


@pytest.fixture
def recorder():
    """A server that keeps each request's headers and answers with an empty stream."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            server.heard.append(self.headers)
            self.send_response(200)
            self.end_headers()

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.heard, server.url = [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def command_line(pid):
    """Empty once the process has ended."""
    try:
        return Path(f"/proc/{pid}/cmdline").read_text().split("\0")[:-1]
    except OSError:
        return []


def test_the_installed_package_runs_the_manuals_examples(tmp_path):
    trained(CHAT_MODEL)
    before = sorted((ROOT / "python").rglob("*"))
    offline = ["--no-deps", "--no-index", "--no-build-isolation", "--disable-pip-version-check"]
    pip = [sys.executable, "-m", "pip", "install", *offline, "--target", tmp_path, ROOT / "python"]
    subprocess.run(pip, check=True)
    assert sorted((ROOT / "python").rglob("*")) == before
    assert (tmp_path / "penstock" / "py.typed").exists()

    examples = re.findall(r"```python\n(.*?)```", (ROOT / "docs/python.md").read_text(), re.DOTALL)
    run = [sys.executable, "-W", "error", "-c", "\n".join(examples)]
    result = subprocess.run(run, cwd=tmp_path, capture_output=True, text=True, timeout=300)
    assert (result.returncode, result.stderr) == (0, "")
    assert re.search(r"Paris.*\{'salty': (True|False)\}\nUsage\(", result.stdout, re.DOTALL)


def test_a_reply_has_reasoning_calls_and_usage_and_goes_back_as_a_message(client, scripted):
    call = '<tool_call>\n{"name": "weather", "arguments": {"city": "%s"}}\n</tool_call>'
    said = f"<think>\nhm\n</think>\n\nWait 😀\n{call % 'Oslo'}\n{call % 'Rome'}"
    scripted.script(said)
    stream = client.stream_chat("Hello", tools=TOOLS)
    deltas, reply = list(stream), stream.reply
    assert len(deltas) > 4
    assert "".join(delta.text for delta in deltas) == reply.text == "Wait 😀"
    assert "".join(delta.reasoning for delta in deltas) == reply.reasoning == "hm"
    calls = [(call.name, call.arguments) for call in reply.tool_calls]
    assert calls == [("weather", {"city": "Oslo"}), ("weather", {"city": "Rome"})]
    assert reply.finish_reason == "tool_calls"

    usage = scripted.post("/v1/chat/completions", {"messages": HELLO, "tools": TOOLS}).json["usage"]
    assert reply.usage.prompt_tokens == usage["prompt_tokens"]
    assert reply.usage.completion_tokens == usage["completion_tokens"]
    assert client.chat(HELLO, tools=TOOLS).usage.cached_tokens > 0
    messages = [*HELLO, reply.message, *HELLO]
    assert said in scripted.post("/apply-template", {"messages": messages}).json["prompt"]


def test_options_shape_the_reply(client, scripted):
    scripted.script("one two")
    assert client.generate("x", stop=[" "], seed=None).text == "one"
    cut = client.generate(scripted.encode("xy"), max_tokens=2)
    assert (cut.text, cut.finish_reason, cut.usage) == ("on", "length", penstock.Usage(2, 2, 0))
    assert client.generate("x", extra={"n_predict": 1}).text == "o"
    assert client.generate("x", grammar='root ::= "no"').text == "no"
    scripted.script("[2]")
    assert client.chat("x", schema={"const": [1]}).json() == [1]
    with pytest.raises(TypeError, match="temprature"):
        client.chat("x", temprature=0)


@pytest.mark.parametrize("name", sorted(penstock.ChatOptions.__optional_keys__ - {"extra"}))
def test_the_server_reads_every_option(client, name):
    wrong = {name: 0.5 if name in ("stop", "schema") else [[0.5]]}
    tools = {"tools": TOOLS} if "tool_" in name else {}
    with pytest.raises(openai.BadRequestError, match=name):
        client.chat("x", **wrong | tools)


def test_a_top_k_at_or_above_the_vocabulary_keeps_every_token(tiny):
    size = tiny.get("/v1/models").json["data"][0]["meta"]["n_vocab"]
    flat = {"temperature": 100, "top_p": 1, "min_p": 0, "seed": 1, "ignore_eos": True}
    with penstock.Client(tiny.url + "/v1/") as client:
        texts = [
            client.generate("x", top_k=top_k, max_tokens=100, **flat).text
            for top_k in [0, size, size + 1, 1_000_000, size - 30]
        ]
    assert texts[0] == texts[1] == texts[2] == texts[3] != texts[4]


def test_leaving_a_stream_cancels_it(client, scripted):
    def wait_until_running(count):
        scripted.wait_for(lambda: scripted.metric("vllm:num_requests_running") == count)

    scripted.script("la ", repeats=True, step_ms=50)
    stream = client.stream_chat("Sing")
    for _ in stream:
        wait_until_running(1)
        break
    wait_until_running(0)
    assert (stream.read().text, stream.reply.finish_reason) == ("l", None)
    with client.stream_generate("Sing") as stream:
        wait_until_running(1)
    wait_until_running(0)


@pytest.mark.parametrize("key", [None, "mine"])
def test_the_sdks_variables_are_not_sent_and_a_cut_stream_raises(recorder, monkeypatch, key):
    for name in ["API_KEY", "ADMIN_KEY", "ORG_ID", "PROJECT_ID"]:
        monkeypatch.setenv(f"OPENAI_{name}", "private")
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "Authorization: Bearer private\nX-Key: private")
    with penstock.Client(recorder.url, api_key=key) as client:
        with pytest.raises(penstock.APIError, match="ended before"):
            client.chat("x")
    [headers] = recorder.heard
    assert "private" not in str(headers) and headers["Authorization"] == (key and "Bearer mine")


def test_a_server_takes_flags_and_a_key_and_no_proxy(tiny_model, recorder, monkeypatch):
    for name in ["http_proxy", "all_proxy", "no_proxy"]:
        for spelling in [name, name.upper()]:
            monkeypatch.setenv(spelling, "" if name == "no_proxy" else recorder.url)
    monkeypatch.delenv("PENSTOCK_BINARY")
    monkeypatch.setenv("PATH", str(PENSTOCK.parent))
    flags = {"alias": "-a b", "ctx_size": 64, "no_webui": True, "no_slots": False, "seed": None}
    with penstock.Server(tiny_model, api_key="sesame", api_prefix="llm/", **flags) as server:
        assert "--no-webui" in command_line(server.pid)
        assert "sesame" not in str(command_line(server.pid))
        assert server.openai.models.list().data[0].id == "-a b"
        with pytest.raises(openai.BadRequestError, match="64"):
            server.generate("x" * 100)
        with penstock.Client(server.url) as stranger, pytest.raises(openai.AuthenticationError):
            stranger.generate("x")
        unfinished = server.stream_generate("x", ignore_eos=True)
    assert not command_line(server.pid) and not recorder.heard
    unfinished.close()


def test_a_failed_start_says_why(tiny_model, tmp_path):
    with pytest.raises(penstock.StartError, match="config.json"):
        penstock.Server(tmp_path)
    with pytest.raises(penstock.StartError, match="did you mean --ctx-size"):
        penstock.Server(tiny_model, ctx_sise=1)
    with pytest.raises(penstock.StartError, match="PENSTOCK_BINARY"):
        penstock.Server(tiny_model, binary=tmp_path / "absent")

    stuck = tmp_path / "stuck"
    stuck.write_text("#!/bin/sh\nexec sleep 600\n")
    stuck.chmod(0o700)
    with pytest.raises(penstock.StartError, match="start_timeout"):
        penstock.Server(tiny_model, binary=stuck, start_timeout=0.1)


def test_a_long_log_blocks_nothing(tiny_model, tmp_path):
    noisy = tmp_path / "noisy"
    noisy.write_text(f'#!/bin/sh\nseq 50000 >&2\nexec "{PENSTOCK}" "$@"\n')
    noisy.chmod(0o700)
    with penstock.Server(tiny_model, binary=noisy) as server:
        assert len(server.log.splitlines()) == 200 and "listening on" in server.log


def test_a_server_lives_as_long_as_its_stream(tiny_model):
    server = penstock.Server(tiny_model)
    pid, stream = server.pid, server.stream_generate("x", max_tokens=3, ignore_eos=True)
    del server
    assert stream.read().usage.completion_tokens == 3 and command_line(pid)
    del stream
    assert not command_line(pid)


@pytest.mark.parametrize("is_killed", [False, True])
def test_no_server_outlives_python(tiny_model, is_killed):
    code = f"import penstock; s = penstock.Server({str(tiny_model)!r}); print(s.pid); input()"
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "cwd": ROOT / "python"}
    with subprocess.Popen([sys.executable, "-uBc", code], **options) as python:
        pid = int(python.stdout.readline())
        assert command_line(pid)
        python.kill() if is_killed else python.communicate(b"\n")
    deadline = time.monotonic() + TIMEOUT
    while command_line(pid):
        if time.monotonic() > deadline:
            os.kill(pid, signal.SIGKILL)
            pytest.fail("the server is still running")
        time.sleep(0.01)
