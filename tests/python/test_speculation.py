"""Speculation as users meet it: the flags, the replies, the timings and the metrics."""

import json
import shutil
import subprocess
import sys

import latent_oracle
import numpy as np
import pytest
from commands import (
    ENVIRONMENT,
    assert_refused,
    penstock,
    penstock_json,
    table_rows,
    variant,
    write_babbler,
)
from latents import GLM52, NO_MTP, Checkpoint
from paths import PENSTOCK, ROOT
from serving import Server, write_tiny_model

COMPLETIONS = "/v1/completions"
FEW = {"logit_bias": {"97": 30, "98": 29, "99": 28}}  # a, b and c, so that guesses can be right
REQUESTS = {
    "greedy": FEW | {"temperature": 0},
    "sampled": FEW | {"temperature": 1, "logprobs": 3},
    "penalties": FEW | {"temperature": 1, "frequency_penalty": 0.1, "dry_multiplier": 0.01},
    "stop": FEW | {"temperature": 2, "stop": ["bab", "cac", "bcb"]},
    "grammar": FEW | {"temperature": 1, "grammar": 'root ::= ([ab]{5} "c" [xy]){9} "."'},
    "choices": FEW | {"temperature": 1, "n": 3, "logprobs": 0},
}


def complete(server, name, **more):
    body = {"prompt": "abcabd one two three " * 3, "max_tokens": 90, "seed": 5}
    reply = server.post(COMPLETIONS, body | REQUESTS[name] | more)
    assert reply.status == 200, reply.text
    return reply.json


@pytest.fixture(scope="module")
def plain(tiny_model):
    with Server(tiny_model) as server:
        assert not server.get("/slots").json[0]["speculative"]
        assert "draft" not in server.get("/metrics").text
        return {name: complete(server, name) for name in REQUESTS}


@pytest.fixture(scope="module")
def with_mtp(tiny_model, tmp_path_factory):
    config = json.loads((tiny_model / "config.json").read_text())
    checkpoint = Checkpoint(GLM52 | {"vocab_size": config["vocab_size"]})
    folder = checkpoint.write(tmp_path_factory.mktemp("mtp"))
    shutil.copy(tiny_model / "tokenizer.json", folder)
    return checkpoint, folder


@pytest.mark.parametrize("drafter", ["lookup", "draft"])
def test_replies_are_those_without_speculation(drafter, tiny_model, plain, tmp_path):
    flags = ["--speculate", drafter, "--draft-min", 4, "--draft-max", 4]
    if drafter == "draft":
        flags += ["--draft-model", write_tiny_model(tmp_path, rope_theta=50.0)]
    assert plain["stop"]["choices"][0]["finish_reason"] == "stop"
    with Server(tiny_model, *flags) as server:
        assert server.get("/slots").json[0]["speculative"]
        n_drafted = n_accepted = 0
        for name in ["greedy", "sampled", "penalties", "grammar"]:
            reply, expected = complete(server, name), plain[name]
            assert reply["choices"] == expected["choices"], name
            assert 0 < reply["timings"]["draft_n_accepted"] <= reply["timings"]["draft_n"], name
            assert expected["timings"]["draft_n"] == 0
            n_drafted += reply["timings"]["draft_n"]
            n_accepted += reply["timings"]["draft_n_accepted"]

        assert n_accepted < n_drafted
        server.wait_for(lambda: server.metric("penstock:draft_tokens_total") == n_drafted)
        accepted = [
            server.metric("penstock:draft_tokens_accepted_total", position=str(position))
            for position in range(1, 5)
        ]
        assert sum(accepted) == n_accepted and accepted == sorted(accepted, reverse=True)

        for name in ["stop", "choices"]:
            reply, expected = complete(server, name), plain[name]
            assert reply["choices"] == expected["choices"], name
            assert reply["usage"]["completion_tokens"] == expected["usage"]["completion_tokens"]


def test_500_greedy_tokens_are_the_same_with_2_and_4_drafts(tiny, tiny_model, tmp_path):
    body = {"prompt": "Once", "n_predict": 500, "temperature": 0, "ignore_eos": True}
    body |= {"return_tokens": True}
    expected = tiny.post("/completion", body).json["tokens"]
    assert len(expected) == 500
    drafter = write_tiny_model(tmp_path, rope_theta=5000.0)
    for depth in [2, 4]:
        flags = ["--draft-model", drafter, "--draft-min", depth, "--draft-max", depth]
        with Server(tiny_model, *flags) as server:
            reply = server.post("/completion", body).json
        assert reply["tokens"] == expected
        assert 0 < reply["timings"]["draft_n_accepted"] < reply["timings"]["draft_n"]


def test_a_stop_string_ends_a_stream_among_accepted_drafts(tiny_model, plain):
    """A model that drafts for itself gets eight tokens a step."""
    text = plain["sampled"]["choices"][0]["text"]
    with Server(tiny_model, "--draft-model", tiny_model, "--draft-min", 7) as server:
        for start in range(10, 18):
            stop = text[start : start + 12]
            body = {"prompt": "abcabd one two three " * 3, "max_tokens": 90, "seed": 5}
            events = server.events(COMPLETIONS, body | REQUESTS["sampled"] | {"stop": stop})
            choices = [event.data["choices"][0] for event in events[:-1] if event.data["choices"]]
            assert "".join(choice["text"] for choice in choices) == text[: text.index(stop)]
            assert [c["finish_reason"] for c in choices if c["finish_reason"]] == ["stop"]


@pytest.mark.shows_effect("draft-min", "draft-max")
@pytest.mark.parametrize("depth", [1, 3])
def test_the_mtp_layer_is_right_as_often_as_the_oracle(depth, with_mtp):
    """Its drafts depend on hidden states, a cache and choices that no reply would show wrong."""
    checkpoint, folder = with_mtp
    prompt, allowed, n_tokens = list(range(100, 140)), [97, 98], 70
    body = {"prompt": prompt, "n_predict": n_tokens, "temperature": 0, "return_tokens": True}
    body |= {"logit_bias": [[token, 50] for token in allowed]}
    flags = ["--device", "ref", "--step-tokens", 17, "--parallel", 1]
    with Server(folder, *flags, "--draft-min", depth, "--draft-max", depth) as server:
        reply = server.post("/completion", body).json
    ids = prompt + reply["tokens"]
    drafts = latent_oracle.Reference(checkpoint, ids + [0] * depth).drafts(len(prompt), 1, depth)
    guesses = np.array(allowed)[drafts[..., allowed].argmax(-1)]

    n_drafted, n_accepted, last = 0, 0, len(prompt)
    while last + 1 < len(ids):
        n_drafts = min(depth, len(ids) - last - 2)
        holds = guesses[last - len(prompt), :n_drafts] == ids[last + 1 : last + 1 + n_drafts]
        n_stood = int(holds.cumprod().sum())
        n_drafted, n_accepted, last = n_drafted + n_drafts, n_accepted + n_stood, last + n_stood + 1
    assert 5 < n_accepted < n_drafted - 5
    assert (reply["timings"]["draft_n"], reply["timings"]["draft_n_accepted"]) == (
        n_drafted,
        n_accepted,
    )


@pytest.mark.shows_effect("speculate", "acceptance", "synthetic")
@pytest.mark.usefixtures("small_device")
def test_an_mtp_layer_drafts_by_default_but_not_in_bench(with_mtp):
    folder = with_mtp[1]
    generate = ["generate", "-m", folder, "-p", "hello", "-n", 30, "--seed", 1, "--draft-min", 2]
    default, off = penstock_json(*generate), penstock_json(*generate, "--speculate", "off")
    assert default["text"] == off["text"]
    assert default["timings"]["draft_n"] > 0 and off["timings"]["draft_n"] == 0
    assert b"drafts accepted" in penstock(*generate).stderr

    bench = ["bench", "-m", folder, "-p", 0, "-n", 40, "--repeats", 1, "--draft-min", 2]
    assert penstock_json(*bench)[0]["draft_n"] == 0
    imposed = ["--speculate", "mtp", "--acceptance", 1, "--synthetic", "--depth", 100]
    (row,) = penstock_json(*bench, *imposed)
    assert row["draft_n"] == row["draft_n_accepted"] > 0
    assert row["imposed_acceptance"] == 1 and row["synthetic_cache"]


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--speculate", "mtp"], ["no multi-token-prediction layer"]),
        (["--speculate", "draft"], ["--draft-model"]),
        (["--speculate", "lookup", "--draft-model", "x"], ["--speculate draft"]),
        (["--speculate", "lookup", "--draft-min", 4, "--draft-max", 2], ["--draft-min 4"]),
        (["--draft-max", 8], ["--draft-max", "7"]),
        (["--draft-model", "/nonexistent"], ["/nonexistent"]),
        (["--acceptance", 1], ["--acceptance"]),
    ],
)
def test_flags_that_cannot_work_are_refused(flags, words, tiny_model):
    assert_refused(penstock("generate", "-m", tiny_model, "-p", "a", *flags), *words)


@pytest.mark.shows_effect("draft-model")
def test_a_draft_model_needs_the_same_tokens_but_not_the_same_limits(tiny_model, tmp_path):
    generate = [
        "generate",
        "-m",
        tiny_model,
        "-p",
        "a",
        "--raw",
        "-n",
        90,
        "--seed",
        1,
        "--ignore-eos",
    ]
    (tmp_path / "other").mkdir()
    other = write_babbler(tmp_path / "other")
    assert_refused(penstock(*generate, "--draft-model", other), "another vocabulary")

    short = variant(
        tiny_model, tmp_path / "short", {"config.json": {"max_position_embeddings": 60}}
    )
    (tmp_path / "wide").mkdir()
    wide = write_tiny_model(tmp_path / "wide", vocab_size=272)
    for draft in [short, wide]:
        reply = penstock_json(*generate, "--draft-model", draft, "--draft-min", 3)
        assert reply["text"] == penstock_json(*generate)["text"] and reply["timings"]["draft_n"] > 0


def run_sparse(config, folder, *arguments):
    path = folder / "config.json"
    path.write_text(json.dumps(config))
    command = [sys.executable, ROOT / "bench/sparse.py", *arguments]
    command += ["--penstock", PENSTOCK, "--config", path, "--repeats", 1]
    result = subprocess.run(
        list(map(str, command)), capture_output=True, text=True, env=ENVIRONMENT
    )
    return result, table_rows(result.stdout)


@pytest.mark.usefixtures("small_device")
def test_the_benchmark_of_sparse_attention_runs_and_labels_its_figures(tmp_path):
    result, rows = run_sparse(
        GLM52 | {"indexer_types": None}, tmp_path, "indexer", "--batch", 1, "--depth", 60
    )
    assert result.returncode == 0, result.stderr
    assert [row[0] for row in rows[2:]] == list("12345678")

    workload = ["throughput", "--workloads", "40:20", "--concurrency", "2", "--tokens", 8]
    result, rows = run_sparse(GLM52, tmp_path, *workload, "--acceptance", 0.5)
    assert result.returncode == 0 and "imposed acceptance of 0.5" in result.stdout, result.stderr
    assert [row[0] for row in rows[-4:]] == ["3 flattened", "3 native", "5 flattened", "5 native"]

    result, _ = run_sparse(GLM52 | NO_MTP, tmp_path, *workload)
    assert result.returncode == 1 and "no multi-token-prediction layer" in result.stderr
