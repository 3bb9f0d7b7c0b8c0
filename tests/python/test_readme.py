"""The README's commands run as they are written, and the guide to moving in has the real routes."""

import re
import shlex
import subprocess

import pytest
from commands import ENVIRONMENT, trained
from paths import BUILD, ROOT
from serving import Server

README = (ROOT / "README.md").read_text()
EXAMPLES = re.findall(r"^build/penstock .*", README, re.M)
# The lines stay as they are. The variables keep a chat short, and leave port 8080 to its owner.
VARIABLES = {"HF_HUB_OFFLINE": "1", "PENSTOCK_PORT": "0", "PENSTOCK_MAX_TOKENS": "12"}
VARIABLES |= {"PENSTOCK_SEED": "1", "PENSTOCK_TEMPERATURE": "0"}
QUESTION = "What is the capital of France?"
OUTPUTS = {
    "run": r"Paris",
    "generate": r"(\w+\W+){20}",
    "embed": r"(-?0\.\d+\S*\s+){100}",
    "inspect": r"A context of 8192 tokens",
    "quantize": r"",
    "bench": r"(?s)prefill.*decode",
    "profile": r"attention",
}


def check_server(line):
    # Server adds its own arguments, which the shell leaves unused.
    start = ["sh", "-c", f"exec {line}"]
    with Server("unused", start=start, environment=VARIABLES) as server:
        assert "<html" in server.get("/").text
        question = [{"role": "user", "content": QUESTION}]
        assert "Paris" in server.post("/v1/chat/completions", {"messages": question}).text


def test_the_examples_run_in_order(tmp_path, monkeypatch):
    commands = [line.split()[1] for line in EXAMPLES]
    assert sorted(commands) == sorted([*OUTPUTS, "serve"])
    for name in re.findall(r" ([\w-]+/[\w.-]+)", "\n".join(EXAMPLES)):
        trained(name)
    (tmp_path / "build").symlink_to(BUILD)
    monkeypatch.chdir(tmp_path)
    for command, line in zip(commands, EXAMPLES, strict=True):
        if command == "serve":
            check_server(line)
            continue
        result = subprocess.run(
            line,
            shell=True,
            input=QUESTION + "\n",
            env=ENVIRONMENT | VARIABLES,
            capture_output=True,
            text=True,
            timeout=300,
        )
        assert result.returncode == 0 and re.search(OUTPUTS[command], result.stdout), result


def test_no_example_is_left_out():
    """Those that start with make are .ci/run's."""
    lines = "".join(re.findall(r"^```sh\n(.*?)^```", README, re.M | re.S)).splitlines()
    others = [shlex.split(line, comments=True) for line in lines if line not in EXAMPLES]
    assert others == [["make", "demo"], ["make", "test"]]


def test_the_table_of_docs_has_every_page():
    listed = set(re.findall(r"\(docs/([\w-]+\.md)\)", README.partition("## Docs")[2]))
    assert listed == {page.name for page in (ROOT / "docs").glob("*.md")}


@pytest.mark.parametrize("kind", ["Kept", "Missing"])
def test_the_routes_are_as_the_guide_to_moving_says(tiny, kind):
    rows = re.findall(rf"^\| {kind} \|.*", (ROOT / "docs/migrating.md").read_text(), re.M)
    assert len(rows) == 3
    for path in re.findall(r"`(/\S+)`", "\n".join(rows)):
        statuses = {tiny.get(path).status, tiny.post(path, {}).status}
        assert (statuses == {404}) == (kind == "Missing"), (path, statuses)
