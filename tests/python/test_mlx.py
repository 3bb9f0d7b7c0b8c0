"""mlx-lm loads what `penstock quantize` writes, and Penstock loads what mlx-lm converts."""

import subprocess

import numpy as np
import oracle
import pytest
import torch
from checkpoints import IDS, assert_refused, edit_config, log_softmax, logits, plan, run_plan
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


def convert(source, target, bits, group_size, recipe=None):
    """The steps of mlx_lm.convert, without the tokenizer."""
    model, config = mlx_utils.load_model(source)
    model, config = mlx_utils.quantize_model(
        model, config, group_size, bits, quant_predicate=recipe
    )
    mlx_utils.save_model(target, model)
    mlx_utils.save_config(config, target / "config.json")
    return target


def mlx_logprobs(folder):
    model, _ = mlx_utils.load_model(folder)
    model.set_dtype(mx.float32)
    return log_softmax(np.array(model(mx.array([IDS]))[0]))


def distance(folder, expected):
    return np.abs(log_softmax(logits(folder)) - expected).max()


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


@pytest.mark.parametrize("bits", [2, 3, 4, 5, 6, 8])
@pytest.mark.parametrize("group_size", [32, 64, 128])
def test_both_write_the_same_tensors_and_penstock_loads_them(bits, group_size, tmp_path):
    source = save(tmp_path / "in", "qwen3", DTYPES[(bits + group_size.bit_length()) % 3])
    theirs = convert(source, tmp_path / "theirs", bits, group_size)
    ours = quantize(source, tmp_path / "ours", bits, group_size)
    expected, found = (mx.load(str(folder / "model.safetensors")) for folder in (theirs, ours))
    assert found.keys() == expected.keys()
    for name, tensor in expected.items():
        assert found[name].dtype == tensor.dtype, name
        assert mx.array_equal(found[name], tensor), name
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
