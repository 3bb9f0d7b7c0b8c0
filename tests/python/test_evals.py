"""bench/needle.py and bench/lookup.py: their arithmetic on a mock, and runs on the real server."""

import re

import pytest
from commands import ENVIRONMENT
from mock_reader import ACCEPTED, DRAFTED, MockReader, assert_failed, render, run_bench
from paths import PENSTOCK

SMALL = {
    "needle.py": ["--lengths", 200, "--depths", "0,100", "--samples", 1],
    "lookup.py": ["--rounds", 1],
}


@pytest.fixture
def mock(tmp_path):
    return MockReader(tmp_path)


def run_real(script, model, *flags):
    return run_bench(script, model, *flags, program=PENSTOCK, environment=ENVIRONMENT)


def test_needles_are_scored_by_length_and_depth(mock):
    result = mock.run("needle.py", "--lengths", "800,200,400", "--depths", "0,50,100")
    assert result.returncode == 0, result.stderr
    in_the_window = {
        "200": ["4/4", "4/4", "4/4", "12/12"],
        "400": ["0/4", "4/4", "4/4", "8/12"],
        "800": ["0/4", "0/4", "4/4", "4/12"],
    }
    ends = {"off": ["", "", ""], "lookup": ["12/12", str(12 * DRAFTED), str(12 * ACCEPTED)]}
    assert [list(row.values()) for row in result.rows] == [
        [length, side, *scores, *end]
        for length, scores in in_the_window.items()
        for side, end in ends.items()
    ]


def test_a_prompt_fills_its_length_and_has_one_needle_at_its_depth(mock):
    flags = ["--lengths", 2000, "--depths", 30, "--samples", 3, "--temperature", 0.5, "--seed", 9]
    assert mock.run("needle.py", *flags).returncode == 0
    requests = mock.recorded("request")
    assert len(requests) == 6 and requests[:3] == requests[3:]
    assert len({re.search(r"\d+", render(request))[0] for request in requests}) == 3
    for request in requests:
        words = render(request).split()
        (at,) = [i for i, word in enumerate(words) if re.search(r"\d", word)]
        assert 1988 < len(words) <= 2000 and at / len(words) == pytest.approx(0.3, abs=0.02)
        assert (request["temperature"], request["seed"]) == (0.5, 9)


def test_only_the_speculating_server_gets_the_drafters_flags(mock):
    flags = ["--draft-model", "small", "--draft-min", 0, "--draft-max", 3, "--device", "ref"]
    assert mock.run("needle.py", *SMALL["needle.py"], *flags).returncode == 0
    assert mock.recorded("side") == ["draft", "off"]
    on, off = map(set, mock.recorded("arguments"))
    assert on - off == {"--draft-model=small", "--draft-min=0", "--draft-max=3"}
    assert off < on and "--device=ref" in off


def test_lookup_takes_turns_and_gives_each_tasks_ratio(mock):
    result = mock.run("lookup.py", "--rounds", 3, "-n", 100)
    assert result.returncode == 0, result.stderr
    assert mock.recorded("side") == ["lookup", "off", "off", "lookup", "lookup", "off"]
    columns = ["Task", "Tokens", "Repeated", "Off, tok/s", "Lookup, tok/s", "Ratio"]
    assert [[row[column] for column in columns] for row in result.rows] == [
        ["repeat", "100", "97%", "100.0", "250.0", "2.50"],  # three tokens begin the first run
        ["fresh", "40", "0%", "100.0", "90.0", "0.90"],
    ]
    for row in result.rows:
        assert (row["Identical"], row["draft_n"]) == ("3/3", str(3 * DRAFTED))


@pytest.mark.parametrize("script", SMALL)
@pytest.mark.parametrize(
    "fault, words", [("differs", "changed 1 of 2 replies"), ("idle", "no token was drafted")]
)
def test_a_run_that_shows_no_equality_fails_after_its_table(mock, script, fault, words):
    result = mock.run(script, *SMALL[script], f"--server-flags=--fault {fault}")
    assert_failed(result, words)
    assert len(result.rows) == 2


def test_a_server_that_dies_has_its_log_shown(mock):
    result = mock.run("lookup.py", "--server-flags=--fault dies")
    assert_failed(result, "--speculate=lookup", "status 1", "the mock's last words")


def test_the_real_server_drafts_for_needles_and_samples_the_same_tokens(tiny_model):
    flags = ["--draft-model", tiny_model, "--draft-min", 2, "--temperature", 0.8, "-n", 16]
    result = run_real("needle.py", tiny_model, *SMALL["needle.py"], *flags)
    assert result.returncode == 0, result.stderr
    _, on = result.rows
    assert (on["Speculation"], on["Found"], on["Identical"]) == ("draft", "0/2", "2/2")
    assert 0 < int(on["draft_n_accepted"]) <= int(on["draft_n"])


def test_the_real_server_accepts_and_rejects_lookups(tiny_model):
    result = run_real("lookup.py", tiny_model, "--rounds", 2, "--draft-min", 2, "-n", 128)
    assert result.returncode == 0, result.stderr
    for row in result.rows:
        assert row["Identical"] == "2/2" and float(row["Ratio"]) > 0
        assert 0 < int(row["draft_n_accepted"]) < int(row["draft_n"])


def test_bad_input_is_named(tiny_model, tmp_path):
    assert_failed(run_real("needle.py", tiny_model, "--lengths", 20), "longer than 20 tokens")
    assert_failed(run_real("needle.py", tmp_path), "config.json")
    assert_failed(run_real("lookup.py", tiny_model, "--server-flags=-c 128"), "400", "128")
    assert_failed(run_real("lookup.py", tiny_model, "--rounds", 1, "-n", 1), "no decoding")
    for flags in ["--depths", 101], ["--speculate", "draft"]:
        result = run_real("needle.py", tiny_model, *flags)
        assert result.returncode == 2 and flags[0] in result.stderr.splitlines()[-1]
