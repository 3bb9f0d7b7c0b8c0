"""The prefix cache and sizes of hybrids and of sliding windows, as the server's users see them."""

import subprocess

import pytest
from checkpoints import read_config, write_model
from commands import ENVIRONMENT, penstock_json
from decoders import GEMMA3, QWEN3_NEXT, random_tensors
from hybrids import GRANITE, NEMOTRON
from paths import PENSTOCK
from serving import Server, noise, write_tiny_model

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
PAGE = 32
DEVICE = ["--device", "cpu"]
DRAW = {"max_tokens": 40, "ignore_eos": True, "temperature": 1, "seed": 7}


def write_hybrid(folder, config):
    """The tiny model's tokenizer and template, before a hybrid's weights."""
    tiny = read_config(write_tiny_model(folder))
    config = config | {key: tiny[key] for key in ["vocab_size", "eos_token_id"]}
    config["max_position_embeddings"] = 2048
    return write_model(folder, config, random_tensors(config))


@pytest.fixture(scope="module")
def granite(tmp_path_factory):
    return write_hybrid(tmp_path_factory.mktemp("granite"), GRANITE)


@pytest.fixture(scope="module")
def gemma(tmp_path_factory):
    return write_hybrid(tmp_path_factory.mktemp("gemma"), GEMMA3 | {"sliding_window": 70})


@pytest.fixture(
    scope="module",
    params=[GRANITE, NEMOTRON, QWEN3_NEXT, GEMMA3],
    ids=lambda config: config["model_type"],
)
def server(request, tmp_path_factory):
    with Server(write_hybrid(tmp_path_factory.mktemp("hybrid"), request.param), *DEVICE) as server:
        yield server


def checked_reply(server, path, body):
    """The reply, once its choices have proved the same as those of a cold run."""
    warm, cold = (server.post(path, body | DRAW | {"cache_prompt": on}) for on in [True, False])
    assert warm.status == cold.status == 200, warm.text
    assert cached_tokens(cold.json) == 0
    assert warm.json["choices"] == cold.json["choices"]
    return warm.json


def cached_tokens(reply):
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def complete(server, prompt, **fields):
    return cached_tokens(
        checked_reply(server, COMPLETIONS, {"prompt": prompt, "logprobs": 2} | fields)
    )


def test_a_longer_prompt_goes_on_from_a_shorter(server):
    prompt = noise("longer", 610)
    assert complete(server, prompt[:600]) == 0
    assert complete(server, prompt) == 576


def test_prompts_that_share_their_first_half(server):
    found = [complete(server, noise("half", 360) + f"{i}" + noise(i, 359)) for i in range(3)]
    assert found[0] == 0 and found[1] <= 360 and found[2] == 360 // PAGE * PAGE


def test_a_chats_turn_does_not_compute_the_one_before(server):
    messages, last_prompt = [{"role": "system", "content": noise("system", 200)}], 0
    for turn in range(4):
        messages.append({"role": "user", "content": noise(f"turn{turn}", 70)})
        body = {"messages": messages, "logprobs": True, "top_logprobs": 2}
        reply = checked_reply(server, CHAT, body)
        assert cached_tokens(reply) > last_prompt - 16 - PAGE
        last_prompt = reply["usage"]["prompt_tokens"]
        messages.append({"role": "assistant", "content": reply["choices"][0]["message"]["content"]})


def test_choices_share_their_prompt(server):
    hits = server.metric("vllm:prefix_cache_hits_total")
    complete(server, noise("choices", 210), n=4)
    assert server.metric("vllm:prefix_cache_hits_total") - hits == 3 * 192


def test_a_scored_prompt_is_computed_whole_and_still_serves_the_next(server):
    prompt = noise("scored", 120)
    assert [complete(server, prompt, echo=echo) for echo in [True, True, False]] == [0, 0, 96]


def test_snapshots_keep_to_their_budget(granite):
    with Server(granite, *DEVICE, environment={"PENSTOCK_STATE_CACHE_MIB": "1"}) as server:
        limit = int(server.metric("penstock:state_snapshots_limit"))
        scanned = GRANITE["mamba_n_heads"] * GRANITE["mamba_d_head"] * GRANITE["mamba_d_state"]
        assert 0 < limit * GRANITE["layer_types"].count("mamba") * scanned * 4 <= 1 << 20
        assert f"64 requests at once and {limit} snapshots" in server.log
        for i in range(limit + 2):
            assert server.post(COMPLETIONS, {"prompt": noise(i, 50), "max_tokens": 1}).status == 200
        server.wait_for(lambda: server.metric("penstock:state_snapshot_evictions_total") == 2)
        assert server.metric("penstock:state_snapshots") == limit
        assert [complete(server, noise(i, 50)) for i in [limit, 0]] == [PAGE, 0]


@pytest.mark.shows_effect("state-cache-mib")
def test_snapshots_can_be_off(granite):
    with Server(granite, *DEVICE, "--state-cache-mib", 0) as server:
        assert [complete(server, noise("off", 100)) for _ in range(2)] == [0, 0]
        assert server.metric("penstock:state_snapshots_limit") == 0


@pytest.mark.shows_effect("swa-full")
def test_a_prefix_whose_window_is_gone_is_computed_again(gemma):
    flags = [*DEVICE, "--parallel", 1, "--step-tokens", 64, "--state-cache-mib", 0]
    text, found, choices = noise("gone", 1000), [], []
    for more in [[], ["--swa-full"]]:
        with Server(gemma, *flags, *more) as server:
            assert ("layers that see 70 tokens have a cache of 224" in server.log) == (not more)
            bodies = [{"prompt": text[:size], "logprobs": 2} | DRAW for size in [1000, 1000, 330]]
            replies = [server.post(COMPLETIONS, body).json for body in bodies]
        found.append([cached_tokens(reply) for reply in replies])
        choices.append([reply["choices"] for reply in replies])
    assert found == [[0, 992, 0], [0, 992, 320]]
    assert choices[0] == choices[1]


def test_inspect_counts_only_a_window_and_a_step_for_layers_that_slide(gemma):
    flags = ["inspect", "-m", gemma, "--step-tokens", 64, "--state-cache-mib", 0]
    small, full = penstock_json(*flags), penstock_json(*flags, "--swa-full")
    layer_bytes = 2 * GEMMA3["num_key_value_heads"] * GEMMA3["head_dim"] * 2  # of one position
    assert (small["window_cache_tokens"], full["window_cache_tokens"]) == (224, 0)
    assert small["cache_groups"]["windows"] == 2 * 224 * layer_bytes
    assert small["cache_groups"]["kv"] == 2048 * layer_bytes
    assert full["cache_groups"]["kv"] == full["cache_bytes"] == 3 * 2048 * layer_bytes


def test_states_that_cannot_fit_are_refused_with_the_figures(tmp_path):
    """A state takes over a GB. The config alone is read, since nothing is allocated."""
    large = {"mamba_n_heads": 256, "mamba_d_head": 256, "mamba_d_state": 256}
    layers = {"num_hidden_layers": 16, "layer_types": ["mamba"] * 16}
    write_model(tmp_path, GRANITE | large | layers)
    command = [PENSTOCK, "serve", "--config", tmp_path / "config.json", "--port", "0", *DEVICE]
    result = subprocess.run(
        [*command, "--parallel", "4096"],
        capture_output=True,
        text=True,
        env=ENVIRONMENT,
        timeout=60,
    )
    assert result.returncode == 1
    for words in ["not enough memory", "states of 4096 requests", "GB available"]:
        assert words in result.stderr
