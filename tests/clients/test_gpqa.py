"""bench/gpqa.py through lm-eval, on model-written questions in GPQA's columns."""

import os
import socket

import pytest
from commands import ENVIRONMENT
from mock_reader import ACCEPTED, DRAFTED, QUESTIONS, MockReader, assert_failed, run_bench
from paths import PENSTOCK
from serving import write_tiny_model

HEADER = "Question,Correct Answer,Incorrect Answer 1,Incorrect Answer 2,Incorrect Answer 3\n"


@pytest.fixture
def mock(tmp_path):
    return MockReader(tmp_path)


def test_known_answers_get_their_scores(mock):
    result = mock.run("gpqa.py", QUESTIONS, "--speculate", "mtp")
    assert result.returncode == 0, result.stderr
    assert [list(row.values()) for row in result.rows] == [
        ["off", "6", "66.7%", "33.3%", "0", "", "", ""],
        ["mtp", "6", "66.7%", "33.3%", "0", "6/6", str(6 * DRAFTED), str(6 * ACCEPTED)],
    ]
    assert mock.recorded("side") == ["mtp", "off"]


def test_a_changed_reply_fails_the_run(mock):
    flags = ["--limit", 3, "-n", 3, "--server-flags=--fault differs"]
    result = mock.run("gpqa.py", QUESTIONS, *flags)
    assert_failed(result, "changed 1 of 3 replies")
    assert [row["Cut short"] for row in result.rows] == ["2", "2"]


def test_requests_go_straight_to_the_server_without_the_users_key(mock):
    with socket.socket() as proxy:  # bound but not listening, so it refuses
        proxy.bind(("127.0.0.1", 0))
        environment = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}
        environment["http_proxy"] = f"http://127.0.0.1:{proxy.getsockname()[1]}"
        environment["OPENAI_API_KEY"] = "made-up-key"
        flags = ["--limit", 1, "--parallel", 1]
        result = mock.run("gpqa.py", QUESTIONS, *flags, environment=environment)
    assert result.returncode == 0, result.stderr
    assert len(mock.recorded("headers")) == 2 and "made-up-key" not in mock.record.read_text()


@pytest.mark.parametrize(
    "text, words",
    [(HEADER, "no questions"), (HEADER + "q,a,b,c,d\nq,a,b\n", '2 has no "Incorrect Answer 2"')],
)
def test_a_bad_file_is_refused_before_a_server_starts(mock, tmp_path, text, words):
    (tmp_path / "bad.csv").write_text(text)
    assert_failed(mock.run("gpqa.py", tmp_path / "bad.csv"), "bad.csv", words)
    assert not mock.record.exists()


def run_real(folder, *flags):
    model = write_tiny_model(folder / "model")
    return run_bench("gpqa.py", model, QUESTIONS, *flags, program=PENSTOCK, environment=ENVIRONMENT)


def test_the_real_server_drafts_and_gives_the_same_replies(tmp_path):
    result = run_real(tmp_path, "--draft-model", tmp_path / "model", "--draft-min", 2, "-n", 24)
    assert result.returncode == 0, result.stderr
    _, on = result.rows
    assert on["Identical"] == "6/6" and 0 < int(on["draft_n_accepted"]) <= int(on["draft_n"])


def test_a_refused_request_fails_the_run(tmp_path):
    result = run_real(tmp_path, "--server-flags=-c 64")
    assert_failed(result, "a request failed", "400")
    assert not result.rows
