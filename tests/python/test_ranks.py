"""Tensor parallelism through the program. The tests of shards compare them with transformers."""

import json
import os
import re
import shutil
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from subprocess import PIPE

import embedders
import numpy as np
import pytest
import ranks
from checkpoints import edit_config, llama_tensors, read_config, write_model
from commands import ENVIRONMENT, assert_refused, penstock, penstock_json
from paths import DRIVERS, PENSTOCK
from ranks import assert_all_end, descendants, mpirun, run, run_two, started_rank
from serving import Server, write_tiny_model

pytestmark = ranks.needs_open_mpi

# Partial sums round differently, and now and then that moves a float16 in the cache by a step.
TOLERANCE = 2e-3
PROMPT = "The river ran down to the mill, and the river ran on to the sea."
SCORED = ["--raw", "-n", 12, "--ignore-eos", "--seed", 5, "--json"]
SCORED += ["--prompt-logprobs", "--top-logprobs", 3]
ENDLESS = {"prompt": "x", "max_tokens": 10000, "ignore_eos": True}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return {kind: ranks.write_kind(tmp_path_factory.mktemp(kind), kind) for kind in ranks.KINDS}


def generate(model, *flags, start=(PENSTOCK,), **variables):
    """The prompt goes through standard input."""
    command = [*start, "generate", "-m", model, *SCORED, *flags]
    result = run(*command, stdin=PROMPT.encode(), **variables)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout) | {"log": result.stderr.decode()}


def scores(reply):
    return reply["prompt_logprobs"][1:] + reply["logprobs"]


def assert_close(reply, expected):
    assert reply["ids"] == expected["ids"]
    np.testing.assert_allclose(scores(reply), scores(expected), rtol=0, atol=TOLERANCE)


# ---- The same results ----


@pytest.mark.shows_effect("tp")
@pytest.mark.parametrize("kind", ranks.KINDS)
def test_two_and_four_ranks_match_one(models, kind):
    """The latent model drafts with its MTP layer."""
    drafts = ["--draft-min", 2] if kind == "latent" else []
    expected = generate(models[kind], "--speculate", "off")
    for count in (2, 4):
        reply = generate(models[kind], "--tp", count, *drafts)
        assert_close(reply, expected)
        assert reply["log"].count(f"{count} ranks of cpu") == 1
        assert (reply["timings"]["draft_n"] > 0) == bool(drafts)


@pytest.mark.shows_effect("mpirun")
@pytest.mark.skipif(not ranks.MPICH, reason="there is no mpirun.mpich")
def test_mpich_with_a_draft_model_inside_a_slurm_job(models):
    job = {"SLURM_NODELIST": "elsewhere", "SLURM_NNODES": "1", "PMI_SIZE": "1", "PMI_RANK": "0"}
    flags = ["--tp", 2, "--draft-model", models["expert"], "--draft-min", 2]
    reply = generate(models["dense"], *flags, PENSTOCK_MPIRUN=ranks.MPICH, **job)
    assert_close(reply, generate(models["dense"]))
    assert "with MPICH" in reply["log"] and reply["timings"]["draft_n"] > 0


def test_across_network_namespaces(models, tmp_path):
    with ranks.two_machines() as (first, second):
        login = tmp_path / "login"
        login.write_text(f'#!/bin/sh\nshift\nexec {" ".join(second)} sh -c "$*"\n')
        login.chmod(0o755)
        hosts = ",".join(f"{address}:2" for address in ranks.ADDRESSES)
        launcher = mpirun(f"plm_rsh_agent={login}", "--host", hosts, network=ranks.NETWORK)
        reply = generate(models["mamba"], "--tp", 4, start=[*first, *launcher, "-n", 4, PENSTOCK])
        cable = json.loads(run(*second, "ip", "-json", "-stats", "link", "show", "cable").stdout)
    assert_close(reply, generate(models["mamba"]))
    assert reply["log"].count("4 ranks of cpu") == 1 and "on 2 machines" in reply["log"]
    residual_bytes = len(PROMPT) * 64 * 4
    assert cable[0]["stats64"]["tx"]["bytes"] > 6 * 4 * residual_bytes  # blocks, pairs of ranks


def test_an_embedding_model(tiny_embedder):
    replies = [embedders.embed(tiny_embedder, embedders.TEXTS[:3], "--tp", n) for n in (1, 2)]
    np.testing.assert_allclose(replies[1], replies[0], rtol=0, atol=TOLERANCE)


# Each takes something else from the leader to the followers, which must draw what it draws.
REQUESTS = [
    {},
    {"repeat_penalty": 1.5, "repeat_last_n": -1, "frequency_penalty": 0.5},
    {"dry_multiplier": 2, "dry_allowed_length": 1, "dry_sequence_breakers": ["e"]},
    {"logit_bias": {"101": 6, "102": 6}},
    {"xtc_probability": 1, "xtc_threshold": 0.01},
    {"grammar": 'root ::= ("ab" [0-9])+'},
]


def complete(server, index, **options):
    body = {"prompt": PROMPT[index:] * 2, "max_tokens": 16, "logprobs": 2, "seed": index}
    body |= {"ignore_eos": True} | REQUESTS[index] | options
    reply = server.post("/v1/completions", body)
    assert reply.status == 200, reply.text
    return reply.json


def cpu_seconds_during(seconds, pids):
    before = ranks.cpu_seconds(pids)
    time.sleep(seconds)
    return ranks.cpu_seconds(pids) - before


def test_a_server_of_four_ranks(models):
    """One test, since its parts share the start: the same bits, an idle server, and its end."""
    model, indices = models["mamba"], range(len(REQUESTS))
    flags = ["--parallel", 8, "--draft-model", models["dense"], "--draft-min", 2]
    with Server(model, "--parallel", 8) as single:
        expected = [complete(single, i)["choices"][0]["text"] for i in indices]
    with Server(model, "--tp", 4, *flags) as server:
        alone = [complete(server, i)["choices"] for i in indices]
        assert [choices[0]["text"] for choices in alone] == expected
        assert re.fullmatch(r"(ab\d)+(ab?)?", expected[-1])
        steps = server.metric("llamacpp:n_decode_total")
        follower = started_rank(server.process.pid, 3)
        with ThreadPoolExecutor(len(indices)) as pool:
            os.kill(follower, signal.SIGSTOP)  # which holds the requests until all have come
            replies = pool.map(lambda i: complete(server, i, cache_prompt=False), indices)
            names = "vllm:num_requests_running", "vllm:num_requests_waiting"
            server.wait_for(lambda: sum(map(server.metric, names)) == len(indices))
            os.kill(follower, signal.SIGCONT)
            together = list(replies)
        assert server.metric("llamacpp:n_decode_total") - steps < steps * 0.7
        assert [reply["choices"] for reply in together] == alone
        again = complete(server, 0)
        assert again["usage"]["prompt_tokens_details"]["cached_tokens"] > 0
        assert again["choices"] == alone[0]

        everyone = [server.process.pid, *descendants(server.process.pid)]
        server.wait_for(lambda: cpu_seconds_during(0.7, everyone) < 0.1)

        os.kill(follower, signal.SIGSTOP)  # which holds the request until the signal has come
        with server.stream("/v1/completions", ENDLESS | {"max_tokens": 8}) as stream:
            server.wait_for(lambda: server.metric("vllm:num_requests_running") == 1)
            for pid in everyone:  # as a service manager does
                os.kill(pid, signal.SIGTERM)
            server.wait_for(lambda: "shutting down: 1 requests" in server.log)
            os.kill(follower, signal.SIGCONT)
            *_, last, done = (event.data for event in stream if event.data)
        assert last["choices"][0]["finish_reason"] == "length" and done == "[DONE]"
        assert server.process.wait(60) == 0
        assert not any(map(ranks.status_of, everyone))
        assert server.log.count("listening on") == 1


def test_the_emulated_gpu_with_two_steps_in_flight(models):
    """There a follower's next step takes the token that it drew itself, under a late mask."""
    gpu = {"start": [DRIVERS / "penstock_emulated"], "environment": {"PENSTOCK_DEVICE": "cuda"}}
    texts = []
    for count in (1, 2):
        with Server(models["dense"], "--tp", count, "-c", 64, "--parallel", 1, **gpu) as server:
            reply = complete(server, -1, prompt="x", max_tokens=6, seed=1)["choices"][0]
            texts.append(reply)
    assert texts[0]["text"] == texts[1]["text"]
    found, expected = (text["logprobs"]["token_logprobs"] for text in texts)
    np.testing.assert_allclose(found, expected, rtol=0, atol=10 * TOLERANCE)  # float16 inputs


# ---- Memory ----


def test_a_rank_holds_its_share(models, tmp_path):
    sizes = {"hidden_size": 1024, "intermediate_size": 4096, "num_key_value_heads": 4}
    config = read_config(write_tiny_model(tmp_path)) | sizes
    write_model(tmp_path, config, llama_tensors(config))
    file_bytes = (tmp_path / "model.safetensors").stat().st_size
    peaks = []
    for model in (models["dense"], tmp_path):
        with Server(model, "--tp", 4, "-c", 64, "--parallel", 1) as server:
            assert server.post("/v1/completions", {"prompt": "x", "max_tokens": 2}).status == 200
            leader = server.process.pid
            pids = [leader, *(started_rank(leader, rank) for rank in (1, 2, 3))]
            peaks.append(np.array([ranks.peak_bytes(pid) for pid in pids]))
    shares = (peaks[1] - peaks[0]) / file_bytes
    assert ((shares > 0.22) & (shares < 0.3)).all(), shares
    inspected = penstock_json("inspect", "-m", tmp_path, "--tp", 4)
    assert inspected["ranks"] == 4 and 0.24 < inspected["weights_bytes"] / file_bytes < 0.3


def test_the_least_memory_sets_the_sizes(models):
    model = ["-m", models["dense"]]
    result = run_two(model, [*model, "--device-memory", "3MiB"])
    context = re.search(rb"context: (\d+) of the model's 16384 tokens", result.stderr)
    assert result.returncode == 0 and context, result.stderr
    alike = penstock_json("inspect", *model, "--tp", 2, "--device-memory", "3MiB")
    assert int(context[1]) == alike["ctx_size"]


def test_bench_shares_out_the_cores(models):
    flags = ["--tp", 2, "-p", 8, "-n", 4, "--repeats", 1, "--synthetic", "--depth", 40]
    results = penstock_json(
        "bench", "-m", models["expert"], *flags, "--device-memory", "64MiB", "-t", 0
    )
    whole = penstock_json("inspect", "-m", models["expert"], "-t", 0)
    cores = int(re.search(r"(\d+) thread", whole["device"])[1])
    for result in results:
        assert re.fullmatch(
            rf"2 ranks of cpu \(.*, {max(cores // 2, 1)} threads?\)", result["device"]
        )
        assert result["ranks"] == 2 and result["tokens_per_second"] > 0
        assert result["experts_touched"] > 0
    assert [result["test"] for result in results] == ["prefill", "decode"]


# ---- Lost ranks ----


def all_ranks(server):
    """Without mpirun, which takes two seconds more to end."""
    return [started_rank(server.process.pid, rank) for rank in (0, 1)]


def assert_request_fails(server, harm, words):
    everyone = all_ranks(server)
    with server.stream("/v1/completions", ENDLESS) as stream:
        next(stream)
        os.kill(everyone[1], harm)
        start = time.monotonic()
        errors = [event.data["error"] for event in stream if "error" in (event.data or "")]
    assert time.monotonic() - start < 10
    assert len(errors) == 1 and re.search(words, errors[0]["message"]), errors
    server.process.wait(30)
    assert re.search(f"^penstock: .*({words})", server.log, re.M), server.log
    assert_all_end(everyone)


def test_a_killed_rank_ends_the_requests(tiny_model):
    with Server(tiny_model, "--tp", 2, "--rank-timeout", 0) as server:
        assert_request_fails(server, signal.SIGKILL, "rank 1 has ended")
        assert server.process.returncode == 1


@pytest.mark.shows_effect("rank-timeout")
def test_a_stopped_rank_ends_the_requests(tiny_model):
    with Server(tiny_model, "--tp", 2, "--rank-timeout", 1) as server:
        assert_request_fails(server, signal.SIGSTOP, "rank 1 has given no sign of life for 1 s")
        assert server.process.returncode == 1


def test_a_killed_rank_under_mpirun(tiny_model):
    start = [*mpirun("--enable-recovery"), "-n", 2, PENSTOCK]
    with Server(tiny_model, "--tp", 2, "--rank-timeout", 1, start=start) as server:
        assert_request_fails(server, signal.SIGKILL, "rank 1 has given no|can't be reached")


def test_an_idle_server_ends_with_a_rank(tiny_model):
    with Server(tiny_model, "--tp", 2) as server:
        os.kill(started_rank(server.process.pid, 1), signal.SIGKILL)
        assert server.process.wait(10) == 1
        assert server.log.endswith("penstock: rank 1 has ended unexpectedly\n")


def test_a_chat_that_waits_for_input_ends_with_a_rank(tiny_model):
    command = [PENSTOCK, "run", tiny_model, "--tp", "2"]
    with subprocess.Popen(command, stdin=PIPE, stderr=PIPE, env=ENVIRONMENT) as chat:
        assert any(b"2 ranks" in line for line in chat.stderr)
        os.kill(started_rank(chat.pid, 1), signal.SIGKILL)
        assert chat.wait(10) == 1
        assert chat.stderr.read() == b"penstock: rank 1 has ended unexpectedly\n"


def test_a_follower_that_fails_to_load(tiny_model):
    """Only it lacks the addresses for this cache."""
    serve = [PENSTOCK, "serve", tiny_model, "--tp", 2, "--port", 0]
    serve += ["--cache-tokens", 1 << 26, "--force"]
    result = run(*mpirun(), "-n", 1, *serve, ":", "-n", 1, "prlimit", f"--as={4 << 30}", *serve)
    failures = re.findall(rb"^penstock: .*", result.stderr, re.M)
    assert result.returncode == 1 and len(failures) == 1, result.stderr
    assert re.match(rb"penstock: rank 1: .*memory", failures[0])


def test_followers_wait_for_a_stopped_leader_and_end_with_a_killed_one(tiny_model):
    with Server(tiny_model, "--tp", 2, "--rank-timeout", 1) as server:
        everyone = all_ranks(server)
        server.process.send_signal(signal.SIGSTOP)
        time.sleep(1.5)
        server.process.send_signal(signal.SIGCONT)
        assert server.post("/v1/completions", {"prompt": "x", "max_tokens": 2}).status == 200
        server.process.kill()
        server.process.wait()
    assert_all_end(everyone)


# ---- Refusals ----


def test_a_split_that_does_not_divide_names_those_that_do(tiny_model):
    result = penstock("generate", "-m", tiny_model, "-p", "hi", "--tp", 3)
    assert_refused(result, "3 ranks", "4 attention heads", "1, 2, 4")
    assert result.returncode == 2


@pytest.mark.shows_effect("mpi-library")
def test_without_mpi(tiny_model, tmp_path):
    command = [PENSTOCK, "generate", "-m", tiny_model, "-p", "hi", "-n", 1]
    assert run(*command, PATH=str(tmp_path)).returncode == 0
    assert_refused(run(*command, "--tp", 2, PATH=str(tmp_path)), "mpirun", "install Open MPI")
    assert_refused(run(*command, "--tp", 2, PENSTOCK_MPIRUN="false"), "only 0 of 2 ranks")
    job = {"OMPI_COMM_WORLD_SIZE": "2", "PENSTOCK_MPI_LIBRARY": str(tmp_path / "libmpi.so")}
    assert_refused(run(*command, "--tp", 2, **job), "libmpi.so can't be loaded", "install")
    assert_refused(run(*command, "--tp", 4, **job), "--tp is 4", "started 2")
    assert run(*command, **job, OMPI_COMM_WORLD_RANK="1").stdout  # it didn't ask to be a rank


def test_commands_for_one_rank(tiny_model):
    assert_refused(run(PENSTOCK, "profile", "-m", tiny_model, PENSTOCK_TP="2"), "several ranks")
    result = penstock("bench", "-m", tiny_model, "--ab", "--tp 2", "")
    assert result.returncode == 2 and b"without --ab" in result.stderr


def test_ranks_that_do_not_go_together(models, tmp_path):
    model = ["-m", models["dense"]]
    tuned = shutil.copytree(models["dense"], tmp_path / "tuned")
    tensors = llama_tensors(read_config(tuned))
    tensors["model.layers.1.mlp.down_proj.weight"] *= 1.01
    write_model(tuned, read_config(tuned), tensors)
    edited = shutil.copytree(models["dense"], tmp_path / "edited")
    edit_config(edited, rms_norm_eps=1e-3)
    for flags, words in [
        (["-m", tuned], "rank 1 has another model"),
        (["-m", edited], "rank 1 has another model"),
        ([*model, "-ctk", "q8_0"], "rank 1 has another --cache-type-k"),
        ([*model, "--device", "ref"], "rank 1 runs on ref"),
        (["-m", tmp_path / "none"], f"rank 1: {tmp_path}/none"),
    ]:
        assert_refused(run_two(model, flags), words)
    rebuilt = shutil.copy(PENSTOCK, tmp_path)
    with open(rebuilt, "ab") as file:
        file.write(b"\1")
    assert_refused(run_two(model, model, rebuilt), "rank 1 runs another build")
