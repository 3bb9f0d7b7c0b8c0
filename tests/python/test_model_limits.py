"""A model just past each limit of docs/limits.md and docs/models.md is refused, with the limit."""

import json

import commands
import numpy as np
import pytest
from checkpoints import LLAMA, assert_refused, edit_config, plan, run_plan, write_model
from decoders import QWEN3_5
from hybrids import GRANITE, MIXTRAL, NEMOTRON
from latents import V32
from safetensors.numpy import save_file

MISTRAL = LLAMA | {"model_type": "mistral"}
MANY_EXPERTS = MIXTRAL | {"num_local_experts": 1024}


def run_config(folder, config):
    (folder / "config.json").write_text(json.dumps(config))
    return run_plan(folder / "config.json")


@pytest.mark.parametrize(
    ("config", "key", "limit"),
    [
        (LLAMA, "head_dim", 256),
        (LLAMA, "num_hidden_layers", 1024),
        (LLAMA, "num_attention_heads", 1024),
        (LLAMA, "hidden_size", 262_144),
        (LLAMA, "intermediate_size", 262_144),
        (LLAMA, "vocab_size", 4_194_304),
        (LLAMA, "max_position_embeddings", 134_217_728),
        (MISTRAL, "sliding_window", 134_217_728),
        ({"model_type": "gpt2"}, "n_positions", 4_194_304),
        ({"model_type": "bert"}, "max_position_embeddings", 4_194_304),
        (MIXTRAL, "num_local_experts", 1024),
        (MANY_EXPERTS, "num_experts_per_tok", 32),
        (GRANITE, "mamba_d_state", 256),
        (GRANITE, "mamba_d_conv", 4),
        (NEMOTRON, "n_groups", 64),
        (QWEN3_5, "linear_key_head_dim", 256),
        (QWEN3_5, "linear_conv_kernel_dim", 4),
        (QWEN3_5, "linear_num_key_heads", 64),
        (V32, "kv_lora_rank", 512),
        (V32, "qk_rope_head_dim", 64),
        (V32, "index_n_heads", 64),
        (V32, "index_head_dim", 128),
        (V32, "index_topk", 16_384),
    ],
    ids=lambda value: value["model_type"] if isinstance(value, dict) else value,
)
def test_a_size(tmp_path, config, key, limit):
    result = run_config(tmp_path, config | {key: limit + 1})
    assert_refused(result, f"{key} is {limit + 1}, but must be", f" to {limit}\n")


@pytest.mark.parametrize("theta", [1.0009, 1.1e15])
def test_rope_theta(tmp_path, theta):
    result = run_config(tmp_path, LLAMA | {"rope_theta": theta})
    assert_refused(result, "rope_theta", "from 1.001 to 1e+15")


@pytest.mark.parametrize("factor", [0.0009, 1_000_001])
def test_a_rope_scalings_factor(tmp_path, factor):
    result = run_config(tmp_path, LLAMA | {"rope_scaling": {"type": "linear", "factor": factor}})
    assert_refused(result, "rope_scaling.factor", "from 0.001 to 1e+06")


def test_the_number_of_matrices(tmp_path):
    result = run_config(tmp_path, MANY_EXPERTS | {"num_hidden_layers": 256})
    assert_refused(result, "the limit of 524288 matrices")


def test_the_number_of_stop_ids(tmp_path):
    model = commands.write_babbler(tmp_path)
    command = ["generate", "-m", model, "-p", "a", "-n", 1, "-c", 32]
    edit_config(model, eos_token_id=list(range(4096)))
    assert commands.penstock(*command).returncode == 0
    edit_config(model, eos_token_id=list(range(4097)))
    commands.assert_refused(commands.penstock(*command), "eos_token_id lists more than 4096")


def write_modules(folder, *kinds):
    """Module i lies in the folder of that number. The first two are Transformer and Pooling."""
    kinds = ["Transformer", "Pooling", *kinds]
    modules = [{"type": f"models.{kind}", "path": str(i)} for i, kind in enumerate(kinds)]
    (folder / "modules.json").write_text(json.dumps(modules))
    (folder / "1").mkdir(exist_ok=True)
    (folder / "1/config.json").write_text('{"pooling_mode": "mean"}')


def test_the_layers_after_pooling(tmp_path):
    write_modules(write_model(tmp_path), *["Normalize"] * 16)
    assert plan(tmp_path)["roles"][-1] == "pool"
    write_modules(tmp_path, *["Normalize"] * 17)
    assert_refused(run_plan(tmp_path), "modules.json", "the limit of 16 layers")


def test_the_weights_of_such_a_layer(tmp_path):
    write_modules(write_model(tmp_path), "Dense", "Dense")
    for name, rows in {"2": 512, "3": 2**17 + 1}.items():
        (tmp_path / name).mkdir()
        (tmp_path / name / "config.json").write_text(f'{{"out_features": {rows}, "bias": false}}')
        weight = np.ones((512, LLAMA["hidden_size"]), np.float32)
        save_file({"linear.weight": weight}, tmp_path / name / "model.safetensors")
    assert_refused(run_plan(tmp_path), "3/config.json", "the limit of 67108864 weights")
