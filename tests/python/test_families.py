"""ref against transformers, on tiny random models of every family."""

import json

import numpy as np
import oracle
import pytest
import torch
from checkpoints import edit_config, log_softmax, logits, plan, read_config
from paths import SHARED
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.models.llama import modeling_llama
from transformers.models.phi3 import modeling_phi3

TOLERANCE = 1e-4
IDS = np.random.default_rng(1).integers(67, size=75).tolist()

LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
LONGROPE = {
    "rope_type": "longrope",
    "short_factor": [1.0, 1.2, 1.5, 2.0, 3.0, 5.0],
    "long_factor": [9.0] * 6,
    "original_max_position_embeddings": 128,
}
LATE_WINDOW = {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1}


def rope(parameters, **changes):
    return {"rope_parameters": {"rope_theta": 500.0} | parameters | changes}


# Family, options, and the nearest wrong config, which must miss the tolerance by far.
CASES = {
    "llama": ("llama", {}, rope({})),
    "llama-tied": ("llama", {"tie_word_embeddings": True}, {"rms_norm_eps": 1e-6}),
    "llama-biases": ("llama", {"attention_bias": True, "mlp_bias": True}, {"hidden_act": "gelu"}),
    "llama-gelu": ("llama", {"hidden_act": "gelu", "head_dim": 20}, {"hidden_act": "silu"}),
    "linear": ("llama", rope({"rope_type": "linear", "factor": 3.0}), rope({})),
    "dynamic": ("llama", rope({"rope_type": "dynamic", "factor": 3.0}), rope(YARN)),
    "llama3": ("llama", rope(LLAMA3), rope(LLAMA3, high_freq_factor=3.0)),
    "yarn": ("llama", rope(YARN), rope(YARN, attention_factor=1.0)),
    "yarn-untruncated": ("llama", rope(YARN, truncate=False), rope(YARN)),
    "yarn-betas": ("llama", rope(YARN, beta_fast=3.0, beta_slow=0.1), rope(YARN)),
    "yarn-mscale": ("llama", rope(YARN, mscale=2.0, mscale_all_dim=0.5), rope(YARN)),
    "yarn-gain": ("qwen3", rope(YARN, attention_factor=0.8) | {"head_dim": 16}, rope(YARN)),
    "longrope": ("llama", rope(LONGROPE), rope(LONGROPE, attention_factor=1.0)),
    "mistral": ("mistral", {"sliding_window": 33, "head_dim": 16}, {"sliding_window": 34}),
    "mistral-full": ("mistral", {"sliding_window": None}, {"sliding_window": 70}),
    "qwen2": ("qwen2", {}, LATE_WINDOW | {"layer_types": None}),
    "qwen2-window": ("qwen2", LATE_WINDOW, {"layer_types": ["sliding_attention"] * 2}),
    "qwen3": ("qwen3", {"head_dim": 32, "tie_word_embeddings": True}, rope({})),
    "qwen3-window": ("qwen3", LATE_WINDOW | {"attention_bias": True}, {"sliding_window": 8}),
    "gpt2": ("gpt2", {}, {"scale_attn_by_inverse_layer_idx": True}),
    "gpt2-options": (
        "gpt2",
        {"n_inner": 50, "scale_attn_by_inverse_layer_idx": True, "tie_word_embeddings": False},
        {"scale_attn_weights": False},
    ),
}


def distance(folder, expected, **options):
    return np.abs(log_softmax(logits(folder, IDS, **options)) - expected).max()


def save(folder, family, **options):
    """Saves a tiny model and returns its log-probabilities."""
    model = oracle.tiny_model(family, **options)
    model.save_pretrained(folder)
    return oracle.logprobs(model, IDS)


@pytest.mark.parametrize("case", CASES)
def test_ref_matches_transformers(case, tmp_path, record_property):
    family, options, mistake = CASES[case]
    expected = save(tmp_path, family, **options)
    found = distance(tmp_path, expected, prompt=50)
    record_property("distance", found)
    assert found < TOLERANCE
    edit_config(tmp_path, **mistake)
    assert distance(tmp_path, expected) > 100 * TOLERANCE


def test_the_two_gelus_are_told_apart(tmp_path):
    expected = save(tmp_path, "gpt2", activation_function="gelu")
    assert distance(tmp_path, expected) < TOLERANCE
    edit_config(tmp_path, activation_function="gelu_pytorch_tanh")
    assert distance(tmp_path, expected) > 3 * TOLERANCE


def test_partial_rotary(tmp_path, monkeypatch):
    # transformers' llama can't turn part of a head, so it borrows the code of Phi-3, which can.
    monkeypatch.setattr(modeling_llama, "apply_rotary_pos_emb", modeling_phi3.apply_rotary_pos_emb)
    linear = {"rope_type": "linear", "factor": 2.0}
    expected = save(tmp_path, "llama", **rope(linear, partial_rotary_factor=0.5))
    assert distance(tmp_path, expected) < TOLERANCE
    edit_config(tmp_path, **rope(linear), partial_rotary_factor=0.5)
    assert distance(tmp_path, expected) < TOLERANCE
    edit_config(tmp_path, without=["partial_rotary_factor"])
    assert distance(tmp_path, expected) > 100 * TOLERANCE


@pytest.mark.parametrize(
    ("parameters", "kind_key"), [(LLAMA3, "rope_type"), (YARN, "type"), (LONGROPE, "type")]
)
def test_published_spelling_of_rope(parameters, kind_key, tmp_path):
    expected = save(tmp_path, "llama", **rope(parameters))
    scaling = {kind_key if key == "rope_type" else key: value for key, value in parameters.items()}
    edit_config(tmp_path, without=["rope_parameters"], rope_theta=500, rope_scaling=scaling)
    assert distance(tmp_path, expected) < TOLERANCE


def test_published_spelling_of_windows(tmp_path):
    expected = save(tmp_path, "qwen2", **LATE_WINDOW)
    edit_config(tmp_path, without=["layer_types"])
    assert distance(tmp_path, expected) < TOLERANCE
    expected = save(tmp_path, "qwen2")
    edit_config(tmp_path, without=["layer_types"], **LATE_WINDOW | {"use_sliding_window": False})
    assert distance(tmp_path, expected) < TOLERANCE


@pytest.mark.parametrize("family", ["qwen2", "gpt2"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_half_precision_in_shards(family, dtype, tmp_path):
    oracle.tiny_model(family).to(dtype).save_pretrained(tmp_path, max_shard_size="60KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    assert distance(tmp_path, oracle.logprobs(oracle.load(tmp_path), IDS)) < TOLERANCE


def test_gpt2_as_first_released(tmp_path):
    expected = save(tmp_path, "gpt2", n_inner=4100)
    path = tmp_path / "model.safetensors"
    tensors = {name.removeprefix("transformer."): value for name, value in load_file(path).items()}
    tensors["h.0.attn.bias"] = torch.ones(1, 1, 8, 8, dtype=torch.bool)
    tensors["h.0.attn.masked_bias"] = torch.tensor(-1e4)
    save_file({name: value.clone() for name, value in tensors.items()}, tmp_path / "new")
    (tmp_path / "new").replace(path)
    assert distance(tmp_path, expected) < TOLERANCE


def test_a_stored_head_that_differs_beats_the_tie(tmp_path):
    save(tmp_path, "llama")
    edit_config(tmp_path, tie_word_embeddings=True)
    assert distance(tmp_path, oracle.logprobs(oracle.load(tmp_path), IDS)) < TOLERANCE


def test_scalings_set_the_longest_sequence(tmp_path):
    save(tmp_path, "llama")
    assert plan(tmp_path)["max_positions"] == read_config(tmp_path)["max_position_embeddings"]
    edit_config(tmp_path, **rope(YARN, factor=16))
    assert plan(tmp_path)["max_positions"] == 16 * 64
    edit_config(tmp_path, **rope(LONGROPE))
    assert plan(tmp_path)["max_positions"] == 128


@pytest.mark.skipif(not (SHARED / "configs").is_dir(), reason="no published configs in ../shared")
def test_published_dense_configs_have_all_their_matrices():
    families = {family for family, _, _ in CASES.values()}
    configs = {path: json.loads(path.read_text()) for path in (SHARED / "configs").glob("*.json")}
    dense = [path for path, config in configs.items() if config["model_type"] in families]
    assert dense
    for path in dense:
        config = AutoConfig.for_model(**configs[path])
        with torch.device("meta"):
            model = AutoModelForCausalLM.from_config(config)
        found = plan(path)
        assert found["weights"] == sum(p.numel() for p in model.parameters() if p.dim() == 2), path
        assert found["weight_bytes"] == found["weights"] * (4 + 32 / 64) / 8
        assert len(found["roles"]) == 5 * config.num_hidden_layers + 3
