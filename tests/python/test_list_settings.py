"""Settings that are lists, in the ways that people type them."""

import json
import re

import penstock
import pytest
from commands import ENVIRONMENT
from paths import PENSTOCK
from serving import Server
from test_settings import listed, run


@pytest.mark.parametrize(
    "name, typed, value",
    [
        ("allowed-origins", '["http://a", "http://[::1]:5"]', "http://a,http://[::1]:5"),
        ("allowed-hosts", ' ["a","b"]\r', "a,b"),
        ("allowed-hosts", "[::1]", "[::1]"),
        ("unfused", '["moe", "ssm"]', "ssm,moe"),
        ("batch", "[1, 8]", [1, 8]),
        ("next-n", "[2]", [2]),
        ("dry-sequence-breaker", r'["\n", ",", "\\n"]', ["\n", ",", "\\n"]),
        *[("dry-sequence-breaker", text, [text]) for text in ["[]", "[0]", '["', '[""]']],
        ("text", '["a", "b"]', ['["a", "b"]']),
        ("alias", '["a"]', '["a"]'),
    ],
)
def test_a_json_list_is_read_where_a_list_is_wanted(name, typed, value):
    assert listed(f"--{name}", typed)[0][name]["value"] == value


def test_a_json_list_of_bad_values_is_refused():
    for flag, typed in [("--batch", "[0]"), ("--batch", "[1.5]"), ("--unfused", '["all"]')]:
        result = run("settings", flag, typed)
        assert result.returncode == 2 and f"invalid {flag}=" in result.stderr


def test_the_server_takes_json_lists_and_names_what_nothing_can_match(tiny_model):
    good = ["http://a", "HTTPS://b:1/", "http://[::1]:5", "null", "chrome-extension://c"]
    bad = ["a", "localhost:3000", "[http://a]", "['http://a'", "http://a/chat", "https://*.a"]
    flags = ["--allowed-origins", json.dumps(good + bad), "--api-key", '["one", "two"]']
    hosts = {"PENSTOCK_ALLOWED_HOSTS": '["proxy", "b:1", "[::1]", "http://d", "[d]"]'}
    with Server(tiny_model, *flags, environment=hosts) as server:
        headers = {"Origin": "http://a", "Host": "proxy", "x-api-key": "two"}
        assert server.get("/props", headers).status == 200
        for other, status in [("Origin", 403), ("Host", 403), ("x-api-key", 401)]:
            assert server.get("/props", headers | {other: "other"}).status == status
        assert re.findall(r"no request can match (\S+);", server.log) == [*bad, "http://d", "[d]"]


def test_the_python_package_passes_whole_lists(tiny_model, monkeypatch):
    for name, value in (ENVIRONMENT | {"PENSTOCK_API_KEY": '["one", "two"]'}).items():
        monkeypatch.setenv(name, value)
    origins = ["http://a", "b", "c"]  # the log shows that the last two arrived
    with penstock.Server(tiny_model, binary=PENSTOCK, allowed_origins=origins) as server:
        assert server.generate("x", max_tokens=1).usage.prompt_tokens == 1
        assert re.findall(r"no request can match (\S+);", server.log) == origins[1:]
