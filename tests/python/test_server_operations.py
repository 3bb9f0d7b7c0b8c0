"""The server as an operator sees it: a full queue, clients that leave, signals and failures."""

import contextlib
import re
import signal

import pytest
from claims import case
from commands import penstock
from serving import HELLO, TIMEOUT, Server

CHAT, MESSAGES, RESPONSES = "/v1/chat/completions", "/v1/messages", "/v1/responses"
STEPS = "llamacpp:n_decode_total"
LONG = {"messages": HELLO, "max_tokens": 10000}
BODIES = {CHAT: LONG, MESSAGES: LONG, RESPONSES: {"input": "Hello"}, "/completion": {"prompt": "a"}}


def wait_for_load(server, running, waiting=0):
    names = "vllm:num_requests_running", "vllm:num_requests_waiting"
    server.wait_for(lambda: tuple(map(server.metric, names)) == (running, waiting))


def is_failure(event):
    return event.name in ("error", "response.failed") or "error" in event.data


@contextlib.contextmanager
def busy_server(model, *flags):
    """Its one slot has a stream, which must outlast whatever is refused."""
    with Server(model, "--parallel", 1, *flags, scripted=True) as server:
        server.script("la ", repeats=True, step_ms=20)
        with server.stream(CHAT, LONG) as running:
            next(running)
            yield server
            assert not is_failure(next(running))
            assert server.metric("vllm:num_requests_running") == 1
        wait_for_load(server, 0)
        assert server.post(CHAT, LONG | {"max_tokens": 2}).status == 200


@pytest.mark.shows_effect("parallel", "max-queue")
def test_a_full_queue_gets_503(tiny_model):
    with busy_server(tiny_model, "--max-queue", 1) as server, server.stream(CHAT, LONG):
        wait_for_load(server, 1, 1)
        reply = server.post(CHAT, LONG)
        assert reply.status == 503 and "--max-queue" in reply.text
        assert int(reply.headers["Retry-After"]) > 0
        assert server.post(MESSAGES, LONG).json["error"]["type"] == "overloaded_error"
        assert server.get("/health").status == 200


@pytest.mark.shows_effect("queue-timeout")
def test_a_long_wait_gets_503(tiny_model):
    with busy_server(tiny_model, "--queue-timeout", 1) as server:
        reply = server.post(CHAT, LONG | {"stream": True})
        assert reply.status == 503 and "--queue-timeout" in reply.text
        assert int(reply.headers["Retry-After"]) > 0


@pytest.fixture(scope="module")
def one_slot(tiny_model):
    with Server(tiny_model, "--parallel", 1, "--step-tokens", 16, scripted=True) as server:
        yield server


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("stage", ["queue", "prompt", "reply"])
def test_work_stops_when_its_client_leaves(one_slot, stage, stream):
    """The long prompt takes 500 steps or more, and the reply 10000."""
    server, start = one_slot, len(one_slot.log)
    server.script("la ", repeats=True, step_ms=20)
    prompt = f"{stream}" * (2000 if stage == "prompt" else 1)
    body = {"prompt": prompt, "max_tokens": 10000, "stream": stream}
    with server.send("POST", "/v1/completions", body):
        wait_for_load(server, 1)
        if stage == "queue":
            with server.send("POST", "/v1/completions", body):
                wait_for_load(server, 1, 1)
            wait_for_load(server, 1)
        n_steps = server.metric(STEPS)
        server.wait_for(lambda: server.metric(STEPS) >= n_steps + 3)
    n_steps = server.metric(STEPS)
    wait_for_load(server, 0)
    assert server.metric(STEPS) - n_steps < 100
    assert server.metric("vllm:kv_cache_usage_perc") == 0
    left = server.wait_for(lambda: re.search(r" 499 .*generated=(\d+)", server.log[start:]))
    assert int(left[1]) in (range(1, 1000) if stage == "reply" else [0])
    after = server.post("/v1/completions", {"prompt": "x", "max_tokens": 2})
    assert after.json["choices"][0]["text"] == "la"


@pytest.fixture
def hangups():
    """Sets what servers inherit for SIGHUP, since the tests themselves may run under nohup."""
    before = signal.signal(signal.SIGHUP, signal.SIG_DFL)
    yield lambda action: signal.signal(signal.SIGHUP, action)
    signal.signal(signal.SIGHUP, before)


def test_under_nohup_the_server_goes_on(tiny_model, hangups):
    hangups(signal.SIG_IGN)
    with Server(tiny_model, scripted=True) as server:
        server.process.send_signal(signal.SIGHUP)
        assert server.post(CHAT, LONG).status == 200 and server.get("/health").status == 200


@pytest.mark.parametrize("host", ["127.0.0.1:1234", "http://127.0.0.1", "[::1]:1234"])
def test_a_host_is_no_url(tmp_path, host):
    result = penstock("serve", "-m", tmp_path, "--host", host, "--port", 0)
    assert result.returncode == 2 and b"the port with --port" in result.stderr


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
def test_a_signal_lets_running_and_queued_requests_finish(tiny_model, hangups, number):
    with Server(tiny_model, "--parallel", 1, scripted=True) as server:
        server.script("Hello", stalls=True)
        with server.stream(CHAT, LONG) as running, server.send("POST", CHAT, LONG) as queued:
            wait_for_load(server, 1, 1)
            server.process.send_signal(number)
            server.wait_for(lambda: server.get("/health").status == 503)
            server.process.send_signal(signal.SIGHUP)
            assert server.post(CHAT, LONG).status == 503
            server.script("Hello")
            assert list(running)[-1].data == "[DONE]"
            assert b'"Hello"' in queued.response.read()
        assert server.process.wait(TIMEOUT) == 0


@pytest.mark.shows_effect("drain-timeout")
def test_the_drain_has_a_limit(tiny_model):
    with Server(tiny_model, "--drain-timeout", 0.2, scripted=True) as server:
        server.script("la ", repeats=True, step_ms=20)
        with server.stream(CHAT, LONG) as stream:
            next(stream)
            server.process.send_signal(signal.SIGTERM)
            assert "--drain-timeout" in list(stream)[-1].data["error"]["message"]
        assert server.process.wait(TIMEOUT) == 0


@pytest.mark.parametrize(
    ("fault", "words"), [("fails", "has failed"), case("step-timeout", "stalls", "has stalled")]
)
def test_a_failed_device_fails_its_requests_and_ends_the_server(tiny_model, fault, words):
    with Server(tiny_model, "--step-timeout", 1, scripted=True) as server:
        server.script("la ", repeats=True, step_ms=5)
        streams = [server.stream(route, body) for route, body in BODIES.items()]
        with server.send("POST", CHAT, LONG) as whole:
            wait_for_load(server, len(streams) + 1)
            server.script("la ", repeats=True, **{fault: True})
            assert whole.response.status == 500 and words in whole.response.read().decode()
        for stream in streams:
            with stream:
                last = list(stream)[-1]
            assert is_failure(last) and words in str(last.data)
        assert server.process.wait(TIMEOUT) == 1 and words in server.log


def test_a_server_that_cannot_start_says_why(scripted, tmp_path):
    result = penstock("serve", "-m", scripted.model, "--port", scripted.port)
    assert result.returncode == 1 and b"choose another with --port" in result.stderr
    result = penstock("serve", "-m", tmp_path, "--port", 0)
    assert result.returncode == 1 and b"config.json" in result.stderr


# ---- llama-server's command lines ----


def test_llama_servers_flags_and_variables(tiny_model):
    flags = "-c 512 -np 3 -ngl 99 -fa on --jinja --metrics --no-mmap -b 2048 --temp 0.5 -cb".split()
    variables = {"LLAMA_ARG_ALIAS": "mine", "LLAMA_ARG_CTX_SIZE": "256", "LLAMA_ARG_MLOCK": "1"}
    variables |= {"LLAMA_ARG_N_PREDICT": "4", "LLAMA_API_KEY": "key"}
    with Server(tiny_model, *flags, environment=variables) as server:
        key = {"x-api-key": "key"}
        assert server.get("/props").status == 401
        props = server.get("/props", key).json
        defaults = props["default_generation_settings"]
        assert (props["total_slots"], defaults["n_ctx"]) == (3, 512)
        assert defaults["params"]["temperature"] == 0.5
        reply = server.post(CHAT, {"messages": HELLO, "ignore_eos": True}, key).json
        assert (reply["model"], reply["usage"]["completion_tokens"]) == ("mine", 4)
        ignored = set(re.findall(r"ignoring (\S+):", server.log))
        assert ignored == {"-fa", "--no-mmap", "-b", "LLAMA_ARG_MLOCK"}


@pytest.mark.parametrize(
    "flags", ["--lora a", "-ctk q4_0", "--context-shift", "--mirostat 2", "--chat-template llama3"]
)
def test_a_flag_whose_meaning_would_be_lost_is_refused(tiny_model, flags):
    result = penstock("serve", "-m", tiny_model, "--port", 0, *flags.split())
    assert result.returncode == 2
    assert re.search(f"{flags.split()[0]}.* is not supported: ", result.stderr.decode())
