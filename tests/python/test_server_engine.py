"""Sampling, batching and the cache, as a client of the server sees them."""

import json
import random

import numpy as np
import pytest
from checkpoints import log_softmax, logits
from serving import Server, noise

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
RUNNING, WAITING = "vllm:num_requests_running", "vllm:num_requests_waiting"
PAGE = 32
PLAIN = {"temperature": 1, "top_k": 0, "top_p": 1, "min_p": 0, "seed": 7}


def generate(server, prompt="Once upon a time", **fields):
    """A field that is None is left out."""
    body = {"prompt": prompt, "n_predict": 48, "ignore_eos": True, "return_tokens": True}
    body = {key: value for key, value in (body | PLAIN | fields).items() if value is not None}
    reply = server.post("/completion", body)
    assert reply.status == 200, reply.text
    return reply.json


def tokens(server, *prompt, **fields):
    return generate(server, *prompt, **fields)["tokens"]


def wait_until_idle(server):
    server.wait_for(lambda: server.metric(RUNNING) + server.metric(WAITING) == 0)
    assert server.metric("vllm:kv_cache_usage_perc") == 0


# ---- Sampling ----


def test_a_top_k_beyond_the_vocabulary_on_both_routes(tiny, tiny_model):
    """Without a top-k that binds, top-p or min-p takes the rejection route unless that is off."""
    with Server(tiny_model, environment={"PENSTOCK_SAMPLING_REJECTION": "0"}) as selecting:
        greedy = tokens(tiny, temperature=0)
        for cuts in [{"top_p": 1.0}, {"top_p": 0.9}, {"top_p": None}, {"min_p": None}]:
            expected = tokens(selecting, **cuts)
            assert len(expected) == 48 and expected != greedy
            for server in [tiny, selecting]:
                assert tokens(server, top_k=1_000_000, **cuts) == expected
                assert tokens(server, top_k=5_000_000, **cuts) == expected
                assert server.get("/health").status == 200


@pytest.mark.parametrize("temperature", [1e-4, 1e-5, 1e-30])
def test_a_tiny_temperature_is_greedy(tiny, temperature):
    assert tokens(tiny, n_predict=8, temperature=temperature) == tokens(
        tiny, n_predict=8, temperature=0
    )


def test_seeds(tiny):
    first = tokens(tiny)
    assert tokens(tiny, "Something else", seed=8) != first == tokens(tiny)
    assert len({tuple(tokens(tiny, seed=seed)) for seed in range(1, 6)}) == 5
    assert len({tuple(tokens(tiny, seed=None)) for _ in range(5)}) == 5


def test_choices_differ_and_share_their_prompt(tiny):
    body = {"prompt": noise("choices", 200), "max_tokens": 20, "ignore_eos": True} | PLAIN
    hits = tiny.metric("vllm:prefix_cache_hits_total")
    reply = tiny.post(COMPLETIONS, body | {"n": 4}).json
    texts = [choice["text"] for choice in reply["choices"]]
    assert tiny.metric("vllm:prefix_cache_hits_total") - hits == 3 * (200 // PAGE * PAGE)
    assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] == 0
    assert len(set(texts)) == 4
    assert tiny.post(COMPLETIONS, body).json["choices"][0]["text"] == texts[0]


def test_every_choice_has_the_prompts_scores(tiny, tiny_model):
    ids = list(noise("scores", 100).encode())
    expected = log_softmax(logits(tiny_model, ids, device="cpu"))[np.arange(99), ids[1:]]
    body = {"prompt": ids, "echo": True, "logprobs": 2, "max_tokens": 0, "n": 2}
    for _ in ["cold", "cached"]:
        choices = tiny.post(COMPLETIONS, body).json["choices"]
        assert len(choices) == 2
        for choice in choices:
            first, *scores = choice["logprobs"]["token_logprobs"]
            assert first is None and scores == pytest.approx(expected, abs=1e-4)


def test_a_slot_forgets_ignore_eos(tiny_model):
    with Server(tiny_model, "--parallel", 1) as server:
        plain = {"ignore_eos": False, "n_predict": 4000}
        fresh = generate(server, **plain)
        assert fresh["stop_type"] == "eos"
        assert len(tokens(server, n_predict=len(fresh["tokens"]) + 9)) == len(fresh["tokens"]) + 9
        assert tokens(server, **plain) == fresh["tokens"]


# ---- The same tokens ----

SUBJECT = noise("subject", 100)
SAMPLERS = [{"top_k": 40, "top_p": 0.9}, {"temperature": 0}, {"grammar": "root ::= [a-z]+"}]


@pytest.fixture(scope="module")
def alone(tiny):
    replies = [generate(tiny, SUBJECT, n_predict=300, cache_prompt=False, **s) for s in SAMPLERS]
    assert all(reply["timings"]["cache_n"] == 0 for reply in replies)
    return [reply["tokens"] for reply in replies]


def test_the_same_tokens_among_31_others(tiny_model, alone):
    prompts = [noise(i, 5 + 7 * i) for i in range(31)]
    crowd = {"prompt": prompts, "max_tokens": 16000, "ignore_eos": True, "top_k": 40}
    with Server(tiny_model, "--parallel", 32) as server:
        with server.send("POST", COMPLETIONS, crowd):
            server.wait_for(lambda: server.metric(RUNNING) == 31)
            for sampler, expected in zip(SAMPLERS, alone, strict=True):
                assert tokens(server, SUBJECT, n_predict=60, **sampler) == expected[:60]
            assert server.metric(RUNNING) == 31
        wait_until_idle(server)


def test_a_greedy_and_a_sampled_request_in_one_batch(tiny_model, alone):
    """Each in turn runs wholly beside the other, as the later of the two."""
    sampled, greedy = zip(SAMPLERS[:2], alone[:2], strict=True)
    with Server(tiny_model, "--parallel", 2) as server:
        for (first, _), (second, expected) in [(sampled, greedy), (greedy, sampled)]:
            endless = {"prompt": SUBJECT, "n_predict": 16000, "ignore_eos": True} | PLAIN | first
            with server.stream("/completion", endless) as stream:
                next(stream)
                assert tokens(server, SUBJECT, n_predict=60, **second) == expected[:60]
                server.wait_for(lambda: server.metric(RUNNING) < 2)
                assert server.metric(RUNNING) == 1
            wait_until_idle(server)


def test_the_same_tokens_on_a_cache_hit(tiny, alone):
    generate(tiny, SUBJECT, n_predict=0)
    for sampler, expected in zip(SAMPLERS, alone, strict=True):
        hits = tiny.metric("vllm:prefix_cache_hits_total")
        assert tokens(tiny, SUBJECT, n_predict=300, **sampler) == expected
        assert tiny.metric("vllm:prefix_cache_hits_total") - hits == 100 // PAGE * PAGE


@pytest.mark.shows_effect("cache-tokens")
def test_the_same_tokens_after_preemption(tiny_model, alone):
    """The cache holds only one of two replies, and it is the younger that gives way."""
    with Server(tiny_model, "--parallel", 2, "--ctx-size", 448, "--cache-tokens", 448) as server:
        for sampler, expected in zip(SAMPLERS, alone, strict=True):
            before = server.metric("vllm:num_preemptions_total")
            _, younger = generate(server, [noise("older", 100), SUBJECT], n_predict=300, **sampler)
            assert server.metric("vllm:num_preemptions_total") > before
            assert younger["tokens"] == expected


# ---- The cache ----


def test_an_agents_turns_reuse_their_prefix(tiny_model):
    """The side requests write several times what the cache has to spare."""
    tool = {"type": "function", "function": {"name": "read", "description": noise("tool", 300)}}
    messages = [
        {"role": "system", "content": noise("system", 600)},
        {"role": "user", "content": "Mend the bug."},
    ]
    last_ids = []
    with Server(tiny_model, "--parallel", 4, "--cache-tokens", 6144) as server:
        for turn in range(20):
            body = {"messages": messages, "tools": [tool], "max_tokens": 16, "seed": turn}
            prompt = server.post("/apply-template", body).json["prompt"]
            ids = server.post("/tokenize", {"content": prompt}).json["tokens"]
            usage = server.post(CHAT, body).json["usage"]
            assert usage["prompt_tokens"] == len(ids) and ids[: len(last_ids)] == last_ids
            assert usage["prompt_tokens_details"]["cached_tokens"] >= 0.95 * len(last_ids)
            last_ids = ids

            call = {"id": f"c{turn}", "type": "function"}
            call["function"] = {"name": "read", "arguments": f'{{"line": {turn}}}'}
            messages.append({"role": "assistant", "content": None, "tool_calls": [call]})
            messages.append(
                {"role": "tool", "tool_call_id": f"c{turn}", "content": noise(turn, 60)}
            )
            for side in ["title", "summary"]:
                aside = [{"role": "user", "content": noise(f"{side}{turn}", 200)}]
                assert server.post(CHAT, {"messages": aside, "max_tokens": 8}).status == 200


# ---- Scheduling ----


@pytest.fixture(scope="module")
def stepper(tiny_model):
    with Server(tiny_model, "--parallel", 2, "--step-tokens", 64, scripted=True) as server:
        yield server


def count_steps(server):
    return server.metric("llamacpp:n_decode_total")


@pytest.mark.shows_effect("step-tokens")
def test_a_retry_resumes_a_cancelled_prompt(stepper):
    body = {"prompt": noise("retry", 16000), "max_tokens": 1}
    stepper.script("a", step_ms=40)
    with stepper.stream(COMPLETIONS, body):
        start = count_steps(stepper)
        stepper.wait_for(lambda: count_steps(stepper) >= start + 6)
    wait_until_idle(stepper)
    stepper.script("a")
    usage = stepper.post(COMPLETIONS, body).json["usage"]
    assert 4 * 64 <= usage["prompt_tokens_details"]["cached_tokens"] < 16000 - PAGE


def test_a_long_prompt_never_stalls_a_stream(stepper):
    """The prompt needs over 60 steps. The stream gets a token from each, so they add none."""
    start = count_steps(stepper)
    stepper.script("la", repeats=True, stalls=True)
    with stepper.stream(COMPLETIONS, {"prompt": "x", "max_tokens": 100}) as stream:
        stepper.wait_for(lambda: stepper.metric(RUNNING) == 1)
        long = {"prompt": noise("long", 4000), "max_tokens": 1}
        with stepper.send("POST", COMPLETIONS, long) as other:
            stepper.wait_for(lambda: stepper.metric(WAITING) == 1)
            stepper.script("la", repeats=True)
            assert other.response.status == 200
        assert "".join(e.data["choices"][0]["text"] for e in list(stream)[:-1]) == "la" * 50
    assert count_steps(stepper) - start == 100


def test_a_stream_starts_before_its_first_step_ends(stepper):
    stepper.script("a", stalls=True)
    with stepper.stream(COMPLETIONS, {"prompt": "x"}) as stream:
        assert stream.response.status == 200
        stepper.script("a")
        assert next(stream).data["choices"][0]["text"] == "a"
    wait_until_idle(stepper)


def test_a_request_with_many_choices_lets_others_in(stepper):
    stepper.script("abc", step_ms=10)
    with stepper.send("POST", COMPLETIONS, {"prompt": "x", "n": 1024, "max_tokens": 9}):
        stepper.wait_for(lambda: stepper.metric(WAITING) > 0)
        assert stepper.post(COMPLETIONS, {"prompt": "y"}).status == 200
        assert stepper.metric(WAITING) > 0
    wait_until_idle(stepper)


def test_a_long_queue_is_served_whatever_leaves_it(stepper):
    stepper.script("abc", stalls=True)
    sent = [stepper.send("POST", COMPLETIONS, {"prompt": "x", "n": 1 + i % 3}) for i in range(150)]
    stepper.wait_for(lambda: stepper.metric(WAITING) + stepper.metric(RUNNING) == 300)
    stepper.script("abc")
    random.Random(1).shuffle(sent)
    for request in sent[:50]:
        request.close()
    for request in sent[50:]:
        with request:
            assert {choice["text"] for choice in json.load(request.response)["choices"]} == {"abc"}
    wait_until_idle(stepper)
