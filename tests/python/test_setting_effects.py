"""What a setting changes, for those that no test of a feature claims. See claims.py."""

import json
import os
import socket
import subprocess
import threading

import pytest
from claims import case
from commands import penstock_json
from hybrids import GRANITE
from mock_hub import MockHub
from paths import PENSTOCK
from serving import HELLO, Server

shows_effect = pytest.mark.shows_effect


# ---- Measuring ----


def bench(model, *flags):
    usual = ["-p", 0, "-n", 2, "--repeats", 1, "--device-memory", "32MiB"]
    (row,) = penstock_json("bench", "-m", model, *usual, *flags)
    return row


@pytest.fixture(scope="module")
def usual_row(tiny_model):
    return bench(tiny_model)


@pytest.mark.parametrize(
    ("flags", "key", "shown"),
    [
        case("prompt-tokens", "--prompt-tokens 9 -n 0", "tokens", "9"),
        case("decode-tokens", "--decode-tokens 7", "tokens", "7"),
        case("depth", "--depth 33", "depth", "33"),
        case("batch", "--batch 3", "batch", "3"),
        case("next-n", "--next-n 4 -n 0", "test", "verify"),
        case("device", "--device ref", "device", "ref"),
        case("threads", "--threads 2", "device", "2 threads"),
        case("kernels", "--kernels portable", "device", "portable"),
    ],
)
def test_the_benchmark_reports_what_ran(tiny_model, usual_row, flags, key, shown):
    assert shown in str(bench(tiny_model, *flags.split())[key])
    assert shown not in str(usual_row[key])


@shows_effect("config", "unfused", "no-trace")
@pytest.mark.usefixtures("small_device")
def test_what_a_profile_records(tmp_path):
    config = tmp_path / "config.json"
    config.write_text(json.dumps(GRANITE))
    profile = ["profile", "--config", config, "-n", 2, "--repeats", 1]
    fused = penstock_json(*profile, "-o", tmp_path / "traced")["units"]["ssm"]
    unfused = penstock_json(*profile, "--unfused", "ssm")["units"]["ssm"]
    assert unfused["dispatches_per_token"] == 3 * fused["dispatches_per_token"] > 0
    penstock_json(*profile, "--no-trace", "-o", tmp_path / "plain")
    assert os.listdir(tmp_path / "plain") == ["run.json"] != os.listdir(tmp_path / "traced")


# ---- The server, beside one without the flag ----


@shows_effect("host", "port", "api-prefix", "alias", "no-webui")
def test_where_a_server_is_and_what_it_is_called(tiny_model, scripted):
    with socket.create_server(("127.0.0.2", 0)) as free:
        port = free.getsockname()[1]
    flags = ["--host", "127.0.0.2", "--port", port, "--api-prefix", "/llm", "--alias", "mine"]
    with Server(tiny_model, *flags, "--no-webui", wait=False) as server:
        assert (server.host, server.port) == ("127.0.0.2", port)
        server.wait_for(lambda: server.get("/llm/health").status == 200)
        assert server.get("/llm/v1/models").json["data"][0]["id"] == "mine"
        assert (server.get("/props").status, scripted.get("/props").status) == (404, 200)
        assert (server.get("/llm/").status, scripted.get("/").status) == (404, 200)


@pytest.mark.parametrize(
    ("flag", "value", "ending"),
    [
        case("chat-template", "--chat-template", "{{ messages[0].content }}!", "Hello!"),
        case("chat-template-file", "--chat-template-file", "{{ messages[0].content }}?", "Hello?"),
        case("reasoning", "--reasoning", "off", "</think>\n\n"),
    ],
)
def test_a_flag_changes_the_prompt(tiny_model, scripted, tmp_path, flag, value, ending):
    def prompt(server):
        return server.post("/apply-template", {"messages": HELLO}).json["prompt"]

    if flag.endswith("-file"):
        (tmp_path / "template").write_text(value)
        value = tmp_path / "template"
    with Server(tiny_model, flag, value) as server:
        assert prompt(server).endswith(ending) and not prompt(scripted).endswith(ending)


@shows_effect("reasoning-format")
def test_reasoning_can_stay_in_the_answer(tiny_model, scripted):
    def answer(server):
        server.script("<think>hm</think>Hi")
        reply = server.post("/v1/chat/completions", {"messages": HELLO})
        return reply.json["choices"][0]["message"]["content"]

    with Server(tiny_model, "--reasoning-format", "none", scripted=True) as server:
        assert (answer(server), answer(scripted)) == ("<think>hm</think>Hi", "Hi")


# ---- The model hub ----


@pytest.fixture
def hub():
    hub = MockHub()
    hub.publish("a/b", {"config.json": b"{}", "tokenizer.json": b"{}", "model.safetensors": b"w"})
    yield hub
    hub.close()


@pytest.fixture
def download(hub, tmp_path):
    def run(**variables):
        variables = {"HOME": str(tmp_path / "home"), "HF_ENDPOINT": hub.url} | variables
        command = [PENSTOCK, "download", "a/b"]
        return subprocess.run(command, env=variables, capture_output=True, text=True, timeout=60)

    return run


@pytest.mark.parametrize(
    ("variable", "below"),
    [
        case("user-home", "HOME", ".cache/huggingface/hub"),
        case("user-cache", "XDG_CACHE_HOME", "huggingface/hub"),
        case("hub-home", "HF_HOME", "hub"),
        case("hub-cache", "HF_HUB_CACHE", ""),
    ],
)
def test_a_variable_moves_the_downloads(download, tmp_path, variable, below):
    result = download(**{variable: str(tmp_path / "moved")})
    assert result.stdout.startswith(str(tmp_path / "moved" / below / "models--a--b"))


@shows_effect("hub-endpoint", "hub-offline")
def test_the_hub_is_asked_unless_offline(hub, download):
    assert download(HF_HUB_OFFLINE="yes").returncode == 1 and not hub.requests
    assert download().returncode == 0 and hub.requests


@shows_effect("hub-token", "hub-token-path")
def test_a_token_opens_a_gated_model(hub, download, tmp_path):
    hub.required_token = "hf_example"
    (tmp_path / "token").write_text("hf_example")
    assert "gated" in download().stderr
    for variables in [{"HF_TOKEN": "hf_example\r"}, {"HF_TOKEN_PATH": str(tmp_path / "token")}]:
        assert download(HF_HUB_CACHE=str(tmp_path / next(iter(variables))), **variables).stdout


@shows_effect("hub-timeout")
def test_a_silent_hub_is_given_up_on_after_the_timeout(hub, download):
    has_ended = threading.Event()
    hub.tamper = lambda request, reply: has_ended.wait(20)  # less than the default timeout
    result = download(HF_HUB_DOWNLOAD_TIMEOUT="1")
    has_ended.set()
    assert result.returncode == 1 and "Timeout" in result.stderr
