"""mlx-lm loads what `penstock quantize` writes, and Penstock loads what mlx-lm converts."""

import math
import subprocess

import decoders
import latent_oracle
import latents
import multimodal
import numpy as np
import oracle
import pytest
import torch
from checkpoints import (
    IDS,
    assert_refused,
    edit_config,
    log_softmax,
    logits,
    plan,
    read_config,
    run_plan,
    write_model,
)
from decoders import random_tensors, write_random
from hybrids import CONFIGS, GRANITE, MIXTRAL, NEMOTRON, QWEN3_MOE
from paths import PENSTOCK

mx = pytest.importorskip("mlx.core")
mlx_utils = pytest.importorskip("mlx_lm.utils")

TOLERANCE = 1e-4
# The MLP's width leaves its second matrix in floats at groups of 128.
DECODER = {
    "hidden_size": 128,
    "intermediate_size": 192,
    "num_attention_heads": 4,
    "head_dim": 32,
    "rope_parameters": {"rope_type": "default", "rope_theta": 500.0},
}
LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
FAMILIES = {
    "llama": DECODER | {"rope_parameters": LLAMA3, "attention_bias": True},
    "mistral": DECODER | {"sliding_window": None},
    "qwen2": DECODER,
    "qwen3": DECODER | {"tie_word_embeddings": True},
    "gpt2": {"n_embd": 96, "n_head": 4, "n_positions": 65},
}
DTYPES = [torch.float32, torch.float16, torch.bfloat16]


def save(folder, family, dtype=torch.float32):
    model = oracle.tiny_model(family, **FAMILIES[family])
    # Groups that are zero, constant, tiny or all of one sign each take a path of their own.
    table = model.get_input_embeddings().weight.data
    table[63], table[64], table[65], table[66] = 0, 0.1, table[0] * 1e-7, table[1].abs() + 0.02
    model.to(dtype).save_pretrained(folder)
    return folder


def quantize(source, target, bits, group_size):
    flags = ["-m", source, "-o", target, f"--bits={bits}", f"--group-size={group_size}"]
    subprocess.run([PENSTOCK, "quantize", *flags], check=True, capture_output=True)
    return target


def convert(source, target, bits, group_size, recipe=None, mode="affine"):
    """The steps of mlx_lm.convert, without the tokenizer."""
    model, config = mlx_utils.load_model(source)
    model, config = mlx_utils.quantize_model(
        model, config, group_size, bits, mode, quant_predicate=recipe
    )
    mlx_utils.save_model(target, model)
    mlx_utils.save_config(config, target / "config.json")
    return target


def mlx_logprobs(folder):
    model, _ = mlx_utils.load_model(folder)
    model.set_dtype(mx.float32)
    return log_softmax(np.array(model(mx.array([IDS]))[0]))


def by_type(value):
    return value["model_type"] if isinstance(value, dict) else value


def distance(folder, expected, **options):
    return np.abs(log_softmax(logits(folder, **options)) - expected).max()


def assert_same_tensors(ours, theirs):
    expected, found = (mx.load(str(folder / "model.safetensors")) for folder in (theirs, ours))
    assert found.keys() == expected.keys()
    for name, tensor in expected.items():
        assert found[name].dtype == tensor.dtype, name
        assert mx.array_equal(found[name], tensor), name


@pytest.mark.parametrize(
    ("family", "bits", "group_size", "dtype"),
    [
        ("llama", 4, 64, torch.bfloat16),
        ("mistral", 3, 32, torch.float16),
        ("qwen2", 6, 128, torch.float32),
        ("qwen3", 5, 64, torch.bfloat16),
        ("gpt2", 8, 128, torch.float16),
        ("gpt2", 2, 32, torch.float32),
    ],
    ids=str,
)
def test_mlx_lm_loads_what_quantize_writes(family, bits, group_size, dtype, tmp_path):
    folder = quantize(save(tmp_path / "in", family, dtype), tmp_path / "out", bits, group_size)
    assert distance(folder, mlx_logprobs(folder)) < TOLERANCE
    assert distance(folder, oracle.logprobs(oracle.load_dequantized(folder), IDS)) < TOLERANCE


@pytest.mark.shows_effect("bits", "group-size", "output")
@pytest.mark.parametrize("bits", [2, 3, 4, 5, 6, 8])
@pytest.mark.parametrize("group_size", [32, 64, 128])
def test_both_write_the_same_tensors_and_penstock_loads_them(bits, group_size, tmp_path):
    source = save(tmp_path / "in", "qwen3", DTYPES[(bits + group_size.bit_length()) % 3])
    theirs = convert(source, tmp_path / "theirs", bits, group_size)
    ours = quantize(source, tmp_path / "ours", bits, group_size)
    assert_same_tensors(ours, theirs)
    assert distance(theirs, mlx_logprobs(theirs)) < TOLERANCE


def test_gpt2_as_mlx_lm_converts_it(tmp_path):
    # mlx-lm reads GPT-2 only with the names and the keys of its first release.
    source = tmp_path / "in"
    model = oracle.tiny_model("gpt2", **FAMILIES["gpt2"])
    model.transformer.save_pretrained(source)
    edit_config(source, n_ctx=65)
    folder = convert(source, tmp_path / "out", 4, 64)
    assert distance(folder, mlx_logprobs(folder)) < TOLERANCE


def mixed_recipe(path, _module):
    recipe = {
        "0.self_attn.v_proj": {"bits": 6, "group_size": 64},
        "1.self_attn.k_proj": False,
        "0.mlp.up_proj": {"bits": 5, "group_size": 32},
        "1.mlp.gate_proj": False,
        "embed_tokens": {"bits": 8, "group_size": 128},
    }
    return next((choice for end, choice in recipe.items() if path.endswith(end)), True)


def test_a_mixed_recipe(tmp_path):
    source = save(tmp_path / "in", "qwen2", torch.bfloat16)
    edit_config(source, rope_theta=500.0)
    folder = convert(source, tmp_path / "out", 3, 64, mixed_recipe)
    assert distance(folder, mlx_logprobs(folder)) < TOLERANCE
    assert plan(folder)["roles"].count("qkv") == 2 + 3
    edit_config(folder, quantization={"bits": 3, "group_size": 64})
    assert_refused(run_plan(folder), "embed_tokens.weight has shape", "3 bits, groups of 64")


# ---- Experts and Mamba-2 ----

# Without the key, mlx-lm gives Granite limits that transformers doesn't.
NO_STEP_LIMIT = {"time_step_limit": [0.0, math.inf]}
NO_EXPERTS = {"num_local_experts": 0, "intermediate_size": 128}
WIDE = {"hidden_size": 128}


def save_published(folder, config, dtype):
    """As in the releases, Nemotron's score bias stays in float32."""
    tensors = {
        name: mx.array(values, mx.float32 if "e_score" in name else dtype)
        for name, values in random_tensors(config).items()
    }
    mx.save_safetensors(str(write_random(folder, config) / "model.safetensors"), tensors)
    return folder


@pytest.mark.parametrize(
    ("config", "bits", "group_size", "dtype"),
    [
        (GRANITE | NO_STEP_LIMIT, 4, 64, "bfloat16"),
        (GRANITE | NO_STEP_LIMIT | {"shared_intermediate_size": 96}, 3, 32, "float16"),
        (GRANITE | NO_STEP_LIMIT | NO_EXPERTS, 4, 64, "float32"),
        (GRANITE | NO_STEP_LIMIT, 8, 128, "bfloat16"),  # even the router stays in floats
        (NEMOTRON | NO_STEP_LIMIT, 4, 64, "bfloat16"),
        (NEMOTRON | WIDE, 6, 128, "float16"),  # the shared MLP is quantised further than the rest
        (NEMOTRON | {"moe_shared_expert_intermediate_size": 192}, 5, 32, "float32"),
        (QWEN3_MOE, 4, 64, "bfloat16"),
        (QWEN3_MOE | WIDE | {"mlp_only_layers": [0]}, 2, 128, "float32"),
        (MIXTRAL | {"intermediate_size": 128}, 4, 64, "bfloat16"),
        (MIXTRAL | {"tie_word_embeddings": True}, 6, 32, "float16"),
    ],
    ids=by_type,
)
def test_both_convert_experts_and_mixers_alike(config, bits, group_size, dtype, tmp_path):
    source = save_published(tmp_path / "in", config, getattr(mx, dtype))
    theirs = convert(source, tmp_path / "theirs", bits, group_size)
    ours = quantize(source, tmp_path / "ours", bits, group_size)
    assert_same_tensors(ours, theirs)
    assert read_config(ours)["quantization"] == read_config(theirs)["quantization"]
    expected = mlx_logprobs(ours)
    assert distance(theirs, expected) < TOLERANCE
    assert distance(ours, expected) < TOLERANCE


@pytest.mark.parametrize(
    "config",
    [*CONFIGS.values(), GRANITE | {"num_local_experts": 0, "position_embedding_type": None}],
    ids=by_type,
)
def test_mlx_lm_reads_the_same_model_from_a_config_that_transformers_saved(config, tmp_path):
    oracle.load(write_random(tmp_path / "published", config)).save_pretrained(tmp_path / "saved")
    folder = quantize(tmp_path / "saved", tmp_path / "out", 4, 32)
    assert distance(folder, mlx_logprobs(folder)) < TOLERANCE
    direct = quantize(tmp_path / "published", tmp_path / "direct", 4, 32)
    assert np.array_equal(logits(folder), logits(direct))


@pytest.mark.parametrize("family", CONFIGS)
def test_floats_in_the_layout_of_mlx_load_and_quantise(family, tmp_path):
    source = write_random(tmp_path / "in", CONFIGS[family])
    floats = convert(source, tmp_path / "floats", 4, 64, lambda _path, _module: False)
    edit_config(floats, without=["quantization", "quantization_config"])
    assert np.array_equal(logits(floats), logits(source))
    ours = quantize(floats, tmp_path / "ours", 4, 64)
    assert_same_tensors(ours, convert(source, tmp_path / "theirs", 4, 64))


def test_a_mixed_recipe_for_experts(tmp_path):
    def recipe(path, _module):
        choices = {
            "0.block_sparse_moe.switch_mlp.gate_proj": {"bits": 6, "group_size": 32},
            "1.block_sparse_moe.switch_mlp.up_proj": False,
            "2.shared_mlp.output_linear": {"bits": 8, "group_size": 128},
        }
        return next((choice for end, choice in choices.items() if path.endswith(end)), True)

    source = save_published(tmp_path / "in", GRANITE | NO_STEP_LIMIT, mx.bfloat16)
    folder = convert(source, tmp_path / "out", 4, 64, recipe)
    assert distance(folder, mlx_logprobs(folder)) < TOLERANCE


# ---- Latent attention ----

# mlx-lm fixes the latents' norms at this, and has no shared indexers.
LATENT_CONFIGS = [
    config | {"rms_norm_eps": 1e-6} for config in (latents.V3, latents.V32, latents.GLM5)
]


@pytest.mark.parametrize("config", LATENT_CONFIGS, ids=by_type)
def test_both_convert_latent_attention_alike(config, tmp_path):
    floats = latents.random_tensors(config | latents.NO_MTP)
    source = write_model(tmp_path / "in", config, floats)
    theirs = convert(source, tmp_path / "theirs", 4, 64)
    latent_oracle.load(config, floats, "floats").save_pretrained(tmp_path / "saved")
    edit_config(tmp_path / "saved", without=["topk_method", "scoring_func", "moe_layer_freq"])
    ours = quantize(tmp_path / "saved", tmp_path / "ours", 4, 64)
    assert_same_tensors(ours, theirs)
    assert distance(theirs, mlx_logprobs(ours), index="floats") < TOLERANCE


def test_quantize_keeps_the_mtp_layer_which_mlx_lm_passes_over(tmp_path):
    config = LATENT_CONFIGS[1]
    ours = quantize(latents.write_random(tmp_path / "in", config), tmp_path / "ours", 4, 64)
    assert distance(ours, mlx_logprobs(ours), index="floats") < TOLERANCE
    assert "recall" in plan(ours)["roles"]

    # But for four tensors it is one more layer.
    deeper = latents.write_random(
        tmp_path / "deeper", config | latents.NO_MTP | {"num_hidden_layers": 4}
    )
    path = convert(deeper, tmp_path / "theirs", 4, 64) / "model.safetensors"
    tensors, source = mx.load(str(path)), mx.load(str(tmp_path / "in" / "model.safetensors"))
    for norm in ("enorm", "hnorm", "shared_head.norm"):
        tensors[f"model.layers.3.{norm}.weight"] = source[f"model.layers.3.{norm}.weight"]
    names = [f"model.layers.3.eh_proj.{end}" for end in ("weight", "scales", "biases")]
    tensors |= zip(names, mx.quantize(source[names[0]], 64, 4), strict=True)
    mx.save_safetensors(str(deeper / "model.safetensors"), tensors)
    assert_same_tensors(ours, deeper)


# ---- Gemma 3, Phi-3, gpt-oss, Qwen3.5 and multimodal models ----

# mlx-lm takes longrope's long factors at any length, and always truncates YaRN's ramp.
ONE_FACTOR = {"short_factor": decoders.PHI4_MINI["rope_scaling"]["long_factor"]}
PHI4_MINI = decoders.PHI4_MINI | {"rope_scaling": decoders.PHI4_MINI["rope_scaling"] | ONE_FACTOR}
TRUNCATED = {"rope_scaling": decoders.GPT_OSS["rope_scaling"] | {"truncate": True}}
GPT_OSS = decoders.GPT_OSS | TRUNCATED


def assert_both_convert_alike(source, tmp_path, bits=4, group_size=32):
    theirs = convert(source, tmp_path / "theirs", bits, group_size)
    ours = quantize(source, tmp_path / "ours", bits, group_size)
    assert_same_tensors(ours, theirs)
    assert read_config(ours)["quantization"] == read_config(theirs)["quantization"]
    assert distance(theirs, mlx_logprobs(ours)) < TOLERANCE


@pytest.mark.parametrize("config", [decoders.GEMMA3, PHI4_MINI, decoders.QWEN3_NEXT], ids=by_type)
def test_both_convert_the_later_decoders_alike(config, tmp_path):
    assert_both_convert_alike(save_published(tmp_path / "in", config, mx.bfloat16), tmp_path)


@pytest.mark.parametrize("model_type", ["gemma3", "mistral3", "qwen3_5", "qwen3_5_moe"])
def test_both_keep_the_text_part_of_a_multimodal_model(model_type, tmp_path):
    source = tmp_path / "in"
    model = multimodal.tiny_model(model_type)
    model.save_pretrained(source, save_original_format=model_type != "qwen3_5_moe")
    # As published, which is the spelling that mlx-lm reads.
    edit_config(source, text_config=multimodal.PARTS[model_type][0], vocab_size=67)
    assert_both_convert_alike(source, tmp_path)


@pytest.mark.parametrize(
    "config",
    [decoders.GEMMA3, PHI4_MINI, GPT_OSS, decoders.QWEN3_NEXT, decoders.QWEN3_5_MOE],
    ids=by_type,
)
def test_mlx_lm_reads_a_later_decoder_that_transformers_saved(config, tmp_path):
    source = write_random(tmp_path / "published", config)
    oracle.load(source).save_pretrained(tmp_path / "saved")
    folder = quantize(tmp_path / "saved", tmp_path / "out", 8, 32)
    assert distance(folder, mlx_logprobs(folder)) < TOLERANCE
    assert np.array_equal(logits(folder), logits(quantize(source, tmp_path / "direct", 8, 32)))


def test_both_convert_gpt_oss_alike(tmp_path):
    """mlx-lm takes experts in floats only as [out, in], and under a module's name."""
    turned = dict(
        (f"{name}.weight", values.swapaxes(1, 2).copy()) if values.ndim == 3 else (name, values)
        for name, values in random_tensors(GPT_OSS).items()
    )
    theirs = convert(write_model(tmp_path / "turned", GPT_OSS, turned), tmp_path / "theirs", 4, 32)
    ours = quantize(write_random(tmp_path / "in", GPT_OSS), tmp_path / "ours", 4, 32)
    assert_same_tensors(ours, theirs)
    assert distance(theirs, mlx_logprobs(ours)) < TOLERANCE


def test_gpt_oss_keeps_its_mxfp4_experts_in_mlx_lm(tmp_path):
    released = decoders.with_mxfp4_experts(GPT_OSS, random_tensors(GPT_OSS))
    source = write_model(tmp_path / "in", *released)
    assert distance(source, mlx_logprobs(source)) < TOLERANCE
    folder = convert(source, tmp_path / "out", 8, 32)
    assert read_config(folder)["quantization"]["mode"] == "mxfp4"
    assert distance(folder, mlx_logprobs(folder)) < TOLERANCE


def test_any_family_in_the_mxfp4_mode(tmp_path):
    source = write_random(tmp_path / "in", decoders.QWEN3_NEXT)
    folder = convert(source, tmp_path / "out", 4, 32, mode="mxfp4")
    assert distance(folder, mlx_logprobs(folder)) < TOLERANCE
