"""--cache-type-k and --cache-type-v. test_accuracy.py has their cost on trained weights."""

import itertools
import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import oracle
import pytest
from cache_oracle import round_cache
from commands import assert_refused, penstock, penstock_json, write_babbler
from hybrids import GRANITE
from latents import V3
from serving import Server

PAIRS = list(itertools.product(["f16", "q8_0"], repeat=2))
PROMPT = "Each of these bytes is a token, and together they fill more than two pages."
# Heads of a group and a half, of three groups with a norm, and of less than one without rope. With
# one layer both sides round the same keys, where a second would get slightly different ones.
FAMILIES = {
    "llama": {"num_hidden_layers": 1, "head_dim": 48},
    "qwen3": {"num_hidden_layers": 1, "head_dim": 96},
    "gpt2": {"n_layer": 1},
}


def flags(key_type, value_type):
    return ["--cache-type-k", key_type, "--cache-type-v", value_type]


@pytest.mark.shows_effect("cache-type-k", "cache-type-v")
@pytest.mark.parametrize("family", FAMILIES)
def test_each_pair_of_types_matches_its_own_oracle_and_no_other(family, tmp_path):
    model = oracle.tiny_model(family, vocab_size=256, **FAMILIES[family])
    model.save_pretrained(folder := tmp_path / "model")
    shutil.copy(write_babbler(tmp_path) / "tokenizer.json", folder)
    for device, pair in itertools.product(["ref", "cpu"], PAIRS):
        reply = penstock_json(
            *["generate", "-m", folder, "--device", device, *flags(*pair)],
            *["--raw", "-p", PROMPT, "-n", 40, "--temperature", 1, "--seed", 1],
        )
        ids, n_prompt = reply["prompt_ids"] + reply["ids"], len(reply["prompt_ids"])
        distances = {}
        for other in PAIRS:
            rows = oracle.logprobs(round_cache(model, *other), ids)[n_prompt - 1 : -1]
            expected = rows[np.arange(len(rows)), reply["ids"]]
            distances[other] = np.abs(reply["logprobs"] - expected).mean()
        # The CPU's float16 costs about a twentieth of what 8 bits do. ref keeps float32.
        margin = 50 if device == "ref" else 5
        assert distances.pop(pair) * margin < min(distances.values()), (device, pair)


def complete(server, seed):
    body = {"prompt": "abcabd one two three " * 5, "max_tokens": 60, "seed": seed, "logprobs": 2}
    body |= {"temperature": 1, "logit_bias": {"97": 30, "98": 29}}  # so that guesses can be right
    reply = server.post("/v1/completions", body)
    assert reply.status == 200, reply.text
    return reply.json


@pytest.mark.parametrize("pair", PAIRS[1:], ids="-".join)
def test_the_same_tokens_in_a_batch_from_the_cache_and_with_drafts(pair, tiny_model):
    with Server(tiny_model, *flags(*pair), "--parallel", 1) as server:
        alone = [complete(server, seed) for seed in range(3)]
    busy = ["--parallel", 3, "--step-tokens", 23, "--speculate", "lookup", "--draft-min", 3]
    with Server(tiny_model, *flags(*pair), *busy) as server, ThreadPoolExecutor(3) as pool:
        together = list(pool.map(lambda seed: complete(server, seed), range(3)))
        again = complete(server, 0)
    assert [reply["choices"] for reply in together] == [reply["choices"] for reply in alone]
    assert again["choices"] == alone[0]["choices"]
    assert again["timings"]["cache_n"] > alone[0]["timings"]["cache_n"] == 0
    assert again["timings"]["draft_n_accepted"] > 0


def bench(config, folder, *more):
    (folder / "config.json").write_text(json.dumps(config))
    lengths = ["-p", 0, "-n", 2, "--depth", 40, "--synthetic", "--repeats", 1]
    return penstock("bench", "--config", folder / "config.json", *lengths, "--json", *more)


def cache_bytes(result):
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)[0]["cache_bytes"]


@pytest.mark.usefixtures("small_device")
def test_32_elements_take_34_bytes(tmp_path):
    config = json.loads((write_babbler(tmp_path) / "config.json").read_text())
    sizes = np.array([cache_bytes(bench(config, tmp_path, *flags(*pair))) for pair in PAIRS])
    assert list(sizes * 128 / sizes[0]) == [64 + 64, 64 + 34, 34 + 64, 34 + 34]


@pytest.mark.parametrize("flag", ["--cache-type-k", "--cache-type-v"])
def test_latent_attention_refuses_8_bits(flag, tmp_path):
    assert_refused(bench(V3, tmp_path, flag, "q8_0"), flag, "latent attention")


@pytest.mark.usefixtures("small_device")
def test_a_model_without_attention_ignores_them(tmp_path):
    config = GRANITE | {"layer_types": ["mamba"] * 3}
    plain, rounded = (bench(config, tmp_path, *flags(*pair)) for pair in (PAIRS[0], PAIRS[-1]))
    assert cache_bytes(plain) == cache_bytes(rounded)
