"""The families with experts or Mamba-2 layers against transformers, on tiny random models."""

import json
import math

import numpy as np
import oracle
import pytest
import real_shapes
from checkpoints import log_softmax, logits, plan, write_model
from hybrids import (
    CONFIGS,
    GRANITE,
    MIXTRAL,
    NEMOTRON,
    QWEN3_MOE,
    random_tensors,
    tensor_shapes,
    write_random,
)
from safetensors.numpy import load_file

TOLERANCE = 1e-4
# The prompt is five of the oracle's scan chunks and two of the driver's steps. 64 tokens follow.
N_PROMPT = 150
IDS = np.random.default_rng(1).integers(67, size=N_PROMPT + 64).tolist()

ROPE = {"position_embedding_type": "rope"}
STEP_LIMIT = {"time_step_limit": [0.05, 0.4]}
NO_STEP_LIMIT = {"time_step_limit": [0.0, math.inf]}  # written as the bare word Infinity
GROUPS = {"n_group": 4, "topk_group": 2}

# A config, and changes to it of which each must miss the tolerance by far.
CASES = {
    "granite": (
        GRANITE,
        ROPE
        | {"embedding_multiplier": 5, "attention_multiplier": 0.25, "residual_multiplier": 0.8}
        | {"logits_scaling": 1.4, "num_experts_per_tok": 2, "rms_norm_eps": 1e-5},
    ),
    "granite-rope": (GRANITE | ROPE, {"position_embedding_type": "nope", "rope_theta": 1e4}),
    "granite-odd-shared-mlp": (
        GRANITE | {"shared_intermediate_size": 100, "intermediate_size": 36} | NO_STEP_LIMIT,
        STEP_LIMIT,
    ),
    "granite-no-experts": (
        GRANITE | {"num_local_experts": 0, "num_experts_per_tok": 0},
        {"residual_multiplier": 0.8},
    ),
    "granite-options": (
        GRANITE
        | STEP_LIMIT
        | {"mamba_n_groups": 2, "mamba_d_conv": 3, "mamba_conv_bias": False}
        | {"mamba_proj_bias": True, "attention_bias": True, "tie_word_embeddings": False},
        NO_STEP_LIMIT,
    ),
    "nemotron": (
        NEMOTRON,
        {"routed_scaling_factor": 1.4, "norm_topk_prob": False, "layer_norm_epsilon": 1e-5}
        | {"mlp_hidden_act": "silu", "n_group": 2},
    ),
    "nemotron-groups": (NEMOTRON | GROUPS | NO_STEP_LIMIT, {"n_group": 3, "topk_group": 3}),
    "nemotron-odd-shared-mlp": (
        NEMOTRON | {"moe_shared_expert_intermediate_size": 100, "norm_topk_prob": False},
        {"norm_topk_prob": True},
    ),
    "nemotron-options": (
        NEMOTRON | STEP_LIMIT | {"mlp_bias": True, "use_bias": True, "use_conv_bias": False},
        NO_STEP_LIMIT,
    ),
    "nemotron-no-attention": (NEMOTRON | {"hybrid_override_pattern": "M-M-"}, STEP_LIMIT),
    "qwen3_moe": (QWEN3_MOE, {"norm_topk_prob": False, "num_experts_per_tok": 4}),
    "qwen3_moe-some-dense": (
        QWEN3_MOE
        | {"num_hidden_layers": 4, "decoder_sparse_step": 2, "mlp_only_layers": [1]}
        | {"norm_topk_prob": False},
        {"norm_topk_prob": True},
    ),
    "qwen3_moe-window": (
        QWEN3_MOE | {"use_sliding_window": True, "sliding_window": 9, "attention_bias": True},
        {"sliding_window": 10, "use_sliding_window": False},
    ),
    "mixtral": (MIXTRAL, {"num_experts_per_tok": 3, "sliding_window": 70, "rope_theta": None}),
    "mixtral-window": (MIXTRAL | {"sliding_window": 33, "head_dim": 24}, {"sliding_window": 34}),
}


def distance(folder, expected):
    return np.abs(log_softmax(logits(folder, IDS, prompt=N_PROMPT)) - expected).max()


@pytest.mark.parametrize("case", CASES)
def test_ref_matches_transformers(case, tmp_path, record_property):
    config, mistakes = CASES[case]
    expected = oracle.logprobs(oracle.load(write_random(tmp_path, config)), IDS)
    found = distance(tmp_path, expected)
    record_property("distance", found)
    assert found < TOLERANCE
    for key, value in mistakes.items():
        write_random(tmp_path, config | {key: value})
        assert distance(tmp_path, expected) > 100 * TOLERANCE, key


@pytest.mark.parametrize("case", CASES)
def test_the_cpu_matches_transformers(case, tmp_path, record_property):
    real_shapes.assert_cpu_is_within_limits(tmp_path, CASES[case][0], len(IDS), record_property)


@pytest.mark.parametrize("config", [GRANITE, NEMOTRON], ids=lambda config: config["model_type"])
def test_models_without_near_ties_still_show_a_wrong_expert_or_scan(config, tmp_path):
    recorded = real_shapes.record(tmp_path, config, 16, len(IDS))
    for mistake in ({"num_experts_per_tok": 2}, {"time_step_limit": [0, 1]}):
        (tmp_path / "config.json").write_text(json.dumps(config | mistake))
        for rows in real_shapes.divergences(tmp_path, recorded, "ref").values():
            assert rows.mean() > 2 * real_shapes.LIMIT, mistake


@pytest.mark.parametrize("family", CONFIGS)
def test_as_transformers_saves_and_decodes_it(family, tmp_path):
    model = oracle.load(write_random(tmp_path / "published", CONFIGS[family]))
    saved = type(model)(model.config)
    saved.load_state_dict(model.state_dict())
    saved.save_pretrained(tmp_path / "saved")
    stored = load_file(tmp_path / "saved" / "model.safetensors")
    assert {name: value.shape for name, value in stored.items()} == tensor_shapes(CONFIGS[family])
    assert distance(tmp_path / "saved", oracle.decoded_logprobs(model, IDS, N_PROMPT)) < TOLERANCE


@pytest.mark.parametrize("config", [GRANITE, NEMOTRON], ids=lambda config: config["model_type"])
def test_the_random_values_make_every_vector_matter(config, tmp_path):
    expected = log_softmax(logits(write_random(tmp_path, config), IDS))
    tensors = random_tensors(config)
    for name in (name for name, tensor in tensors.items() if tensor.ndim == 1):
        write_model(tmp_path, config, tensors | {name: np.roll(tensors[name], 1)})
        assert distance(tmp_path, expected) > 100 * TOLERANCE, name


@pytest.mark.parametrize(("width", "n_mlps"), [(64, 0), (192, 0), (32, 3), (100, 3)])
def test_a_shared_mlp_of_whole_experts_needs_no_ops_of_its_own(width, n_mlps, tmp_path):
    write_random(tmp_path, GRANITE | {"shared_intermediate_size": width})
    assert plan(tmp_path)["roles"].count("mlp_up") == n_mlps
    assert distance(tmp_path, oracle.logprobs(oracle.load(tmp_path), IDS)) < TOLERANCE
