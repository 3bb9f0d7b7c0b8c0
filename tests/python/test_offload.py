"""Models that a GPU shares with the CPU, through a program whose GPU is emulated."""

import json
import re
import shutil
import subprocess

import hybrids
import latents
import numpy as np
import oracle
import pytest
from commands import ENVIRONMENT
from paths import DRIVERS

PROMPT = "the quick brown fox jumps over the lazy dog, twice"
MODELS = {
    "granite": (hybrids, hybrids.GRANITE),
    "shared-mlp": (hybrids, hybrids.NEMOTRON | {"moe_shared_expert_intermediate_size": 100}),
    "glm": (latents, latents.GLM52 | latents.NO_MTP | {"index_topk": 128, "rms_norm_eps": 1e-6}),
}
# In each of 6 layers, 0.9 MB of experts and 0.1 MB else.
SHAPE = hybrids.QWEN3_MOE | {"num_hidden_layers": 6, "hidden_size": 256, "num_experts": 16}
SHAPE |= {"moe_intermediate_size": 128}


def emulated(*arguments, **variables):
    command = [DRIVERS / "penstock_emulated", *map(str, arguments), "--device", "cuda", "--json"]
    return subprocess.run(
        command, env=ENVIRONMENT | variables, capture_output=True, text=True, timeout=300
    )


def output(result):
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


@pytest.fixture
def shape(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(SHAPE))
    return ["--config", tmp_path / "config.json", "--step-tokens", 8]


@pytest.mark.parametrize(
    ("name", "flags", "words"),
    [
        ("granite", "--n-cpu-moe 2", "the experts of 2 layers on cpu"),
        ("granite", "--gpu-layers 1", "2 layers on cpu"),
        ("shared-mlp", "--gpu-layers 5 --n-cpu-moe 99", "1 layer and the experts of 3 more on cpu"),
        ("glm", "--gpu-layers 2", "1 layer on cpu"),
        # The third layer attends to what the second's indexer chose.
        ("glm", "--gpu-layers 1", "3 layers on cpu"),
    ],
)
def test_a_placement_matches_transformers(name, flags, words, tiny_model, tmp_path):
    module, config = MODELS[name]
    vocab_size = json.loads((tiny_model / "config.json").read_text())["vocab_size"]
    folder = module.write_random(tmp_path, config | {"vocab_size": vocab_size})
    model = oracle.load(folder)
    shutil.copy(tiny_model / "tokenizer.json", folder)
    request = ["-p", PROMPT, "-n", 16, "--ignore-eos", "--seed", 1, "--prompt-logprobs"]
    result = emulated("generate", "-m", folder, *request, *flags.split())
    reply = output(result)
    assert f"placement: {words}" in result.stderr

    ids = reply["prompt_ids"] + reply["ids"]
    expected = oracle.logprobs(model, ids)[np.arange(len(ids) - 1), ids[1:]]
    errors = np.abs(reply["prompt_logprobs"][1:] + reply["logprobs"] - expected)
    # float16 may decide a router's near-tie the other way, so a few rows may differ by more.
    assert np.quantile(errors, 0.9) < 0.01 and np.median(errors[-16:]) < 0.005


def test_no_layers_on_the_gpu_means_the_cpu_alone(shape):
    assert output(emulated("inspect", *shape))["device"].startswith("emulated GPU")
    assert output(emulated("inspect", *shape, "--gpu-layers", 0))["device"].startswith("cpu")


def test_experts_leave_a_small_gpu_first_and_no_more_than_must(shape):
    def inspect(*flags):
        return output(emulated("inspect", *shape, "--dequant-cache-max-bytes", 0, *flags))

    whole = inspect()
    assert "offload" not in whole
    assert "offload" not in inspect("--device-memory", whole["total_bytes"] * 9 // 10)

    three = inspect("--n-cpu-moe", 3)
    chosen = inspect("--device-memory", three["total_bytes"])
    assert chosen["fits"] and chosen["total_bytes"] == three["total_bytes"]
    assert (chosen["offload"]["layers"], chosen["offload"]["expert_layers"]) == (0, 3)
    assert chosen["offload"]["cache_bytes"] == 0
    both = chosen["weights_bytes"] + chosen["offload"]["weights_bytes"]
    assert both == pytest.approx(whole["weights_bytes"], rel=0.05)
    assert inspect("--device-memory", three["total_bytes"] - 1)["offload"]["expert_layers"] == 4

    least = inspect("--device-memory", inspect("--n-cpu-moe", 6)["total_bytes"] - 1)
    assert (least["offload"]["layers"], least["offload"]["expert_layers"]) == (1, 6)
    assert least["offload"]["cache_bytes"] > 0

    # What a flag states is kept, and the other makes up for it.
    kept = inspect("--device-memory", three["total_bytes"], "--n-cpu-moe", 0)["offload"]
    assert (kept["layers"], kept["expert_layers"]) == (3, 0)


@pytest.mark.shows_effect("gpu-layers", "n-cpu-moe")
def test_a_placement_that_is_stated_is_met_or_refused(shape):
    run = ["bench", *shape, "-p", 0, "-n", 2, "--repeats", 1, "--device-memory", 4_500_000]
    automatic = emulated(*run)
    flags = re.search(r"as with -ngl (\d+) --n-cpu-moe (\d+)", automatic.stderr)
    stated = emulated(*run, "--gpu-layers", flags[1], "--n-cpu-moe", flags[2])
    assert "with the experts of" in output(automatic)[0]["device"] == output(stated)[0]["device"]

    refused = emulated(*run, "--gpu-layers", 99, "--n-cpu-moe", 0)
    assert refused.returncode == 1 and "more layers on the CPU" in refused.stderr


def test_a_gpu_that_no_placement_suits_is_refused_for_the_cpu(shape):
    refused = emulated("bench", *shape, "-p", 0, "--device-memory", 1000)
    assert refused.returncode == 1 and "--device cpu" in refused.stderr
    assert "-ngl" not in refused.stderr


def test_indexers_on_the_cpu_are_not_timed_as_the_gpus(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(latents.GLM52))
    step = ["--config", tmp_path / "config.json", "-p", 0, "-n", 0, "--next-n", 2]
    refused = emulated("bench", *step, "--gpu-layers", 2)
    assert refused.returncode == 2 and "indexers" in refused.stderr


@pytest.mark.usefixtures("small_device")
def test_a_profile_of_a_shared_model_accounts_for_all_time(shape):
    profile = output(emulated("profile", *shape, "-n", 2, "--repeats", 1, "--n-cpu-moe", 5))
    assert profile["host_gap_attribution_residual_ns"] == 0


@pytest.mark.shows_effect("dequant-cache-max-bytes")
def test_the_dequantised_copies_keep_to_their_cap(shape):
    def copies(cap, *flags):
        estimate = output(
            emulated(
                "inspect",
                *shape,
                "--step-tokens",
                256,
                *flags,
                PENSTOCK_DEQUANT_CACHE_MAX_BYTES=cap,
            )
        )
        return estimate["cache_groups"]["dequantised"]

    # Each layer has 256 by 256 and 256 by 128 weights for attention, and a router in floats.
    assert copies("") == 6 * 2 * (256 * 256 + 256 * 128)
    assert copies("200000") == 2 * (256 * 256 + 256 * 128)
    assert copies("0") == copies("", "--bits", 16) == copies("", "--step-tokens", 255) == 0
