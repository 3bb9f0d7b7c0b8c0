"""Configs and tensors of the families with experts or Mamba-2: published, wrong and damaged."""

import json
import math

import numpy as np
import pytest
from checkpoints import (
    assert_changed_configs_are_refused_or_run,
    assert_refused,
    edit_config,
    logits,
    plan,
    run_logits,
    run_plan,
    write_model,
)
from hybrids import CONFIGS, GRANITE, MIXTRAL, NEMOTRON, QWEN3_MOE, random_tensors, write_random
from paths import SHARED


@pytest.mark.skipif(not (SHARED / "configs").is_dir(), reason="no published configs in ../shared")
@pytest.mark.parametrize(
    ("name", "n_mixers", "n_mixtures"),
    [
        ("granite-4.0-h-tiny", 36, 40),
        ("nemotron-3-nano", 23, 23),
        ("nemotron-h-56b", 54, 0),
        ("qwen3-30b-a3b", 0, 48),
        ("mixtral-8x7b", 0, 32),
    ],
)
def test_published_configs_have_all_their_matrices(name, n_mixers, n_mixtures):
    import oracle
    import torch

    path = SHARED / "configs" / f"{name}.json"
    config = json.loads(path.read_text())
    with torch.device("meta"):
        model = oracle.from_config(config.pop("model_type"), **config)
    matrices = [p for key, p in model.named_parameters() if p.dim() > 1 and "conv1d" not in key]
    found = plan(path)
    assert found["weights"] == sum(matrix.numel() for matrix in matrices)
    assert (found["roles"].count("ssm"), found["roles"].count("experts")) == (n_mixers, n_mixtures)


def test_other_spellings_give_the_same_logits(tmp_path):
    expected = logits(write_random(tmp_path, GRANITE))
    for limit in ([0, math.inf], [0.0, {"__float__": "Infinity"}], [0, 1e300], None):
        edit_config(tmp_path, time_step_limit=limit, mamba_d_head="auto")
        assert np.array_equal(logits(tmp_path), expected)
    expected = logits(write_random(tmp_path, NEMOTRON))
    kinds = ["mamba", "moe", "attention", "moe", "mamba", "mlp"]
    changes = {"layers_block_type": kinds, "attention_head_dim": 32}
    edit_config(tmp_path, without=["hybrid_override_pattern", "head_dim"], **changes)
    assert np.array_equal(logits(tmp_path), expected)


def by_cause(value):
    return value if isinstance(value, str) else ""


@pytest.mark.parametrize(
    ("config", "changes", "cause"),
    [
        (GRANITE, {"layer_types": ["mamba"]}, "must list 3 layers"),
        (GRANITE, {"layer_types": ["mamba", "rwkv", "mamba"]}, '"rwkv" is not implemented'),
        (GRANITE, {"layer_types": ["mamba"] * 3}, "model.layers.1.mamba.conv1d.weight is missing"),
        (GRANITE, {"position_embedding_type": "alibi"}, '"alibi"'),
        (GRANITE, {"hidden_act": "gelu"}, 'hidden_act is "gelu"'),
        (GRANITE, {"logits_scaling": 0}, "logits_scaling is 0"),
        (GRANITE, {"num_local_experts": 8}, "router.layer.weight has shape [7, 64]"),
        (GRANITE, {"num_local_experts": 0}, "input_linear.weight has no place"),
        (GRANITE, {"num_experts_per_tok": 8}, "num_experts_per_tok is 8"),
        (GRANITE, {"intermediate_size": 32}, "input_linear.weight has shape [7, 128, 64]"),
        (GRANITE, {"mamba_n_groups": 3}, "must divide the 8 heads"),
        (GRANITE, {"mamba_d_state": 512}, "mamba_d_state is 512"),
        (GRANITE, {"mamba_d_conv": 5}, "mamba_d_conv is 5"),
        (GRANITE, {"mamba_d_conv": 3}, "conv1d.weight has shape [176, 1, 4]"),
        (GRANITE, {"mamba_conv_bias": False}, "conv1d.bias has no place"),
        (GRANITE, {"time_step_limit": [1, 0]}, "time_step_limit"),
        (GRANITE, {"time_step_limit": [0, math.nan]}, "time_step_limit"),
        (GRANITE, {"time_step_limit": [math.inf, math.inf]}, "time_step_limit"),
        (GRANITE, {"time_step_limit": 0.1}, "time_step_limit"),
        (NEMOTRON, {"hybrid_override_pattern": None}, "hybrid_override_pattern is missing"),
        (NEMOTRON, {"hybrid_override_pattern": ""}, "must give 1 to 1024 layers"),
        (NEMOTRON, {"hybrid_override_pattern": "MEX"}, "the kind of layer 2"),
        (NEMOTRON, {"hybrid_override_pattern": "ME*EM"}, "backbone.layers.5."),
        (NEMOTRON, {"layers_block_type": ["mamba", 3]}, "the kind of layer 1"),
        (NEMOTRON, {"moe_latent_size": 32}, "moe_latent_size is 32"),
        (NEMOTRON, {"sliding_window": 8}, "sliding_window is 8"),
        (NEMOTRON, {"mamba_hidden_act": "gelu"}, 'mamba_hidden_act is "gelu"'),
        (NEMOTRON, {"n_group": 5}, "must divide the 12 experts"),
        (NEMOTRON, {"n_group": 6}, "topk_group is 1"),
        (NEMOTRON, {"n_group": 6, "topk_group": None}, "topk_group"),
        (NEMOTRON, {"n_group": 2, "topk_group": 3}, "topk_group is 3"),
        (NEMOTRON, {"n_routed_experts": 2000}, "n_routed_experts is 2000"),
        (QWEN3_MOE, {"num_experts": None}, "num_experts is missing"),
        (QWEN3_MOE, {"mlp_only_layers": "0"}, "must list layers by number"),
        (QWEN3_MOE, {"mlp_only_layers": [1]}, "model.layers.1.mlp.gate_proj.weight is missing"),
        (QWEN3_MOE, {"decoder_sparse_step": 0}, "decoder_sparse_step is 0"),
        (MIXTRAL, {"num_experts_per_tok": 0}, "num_experts_per_tok is 0"),
        (MIXTRAL, {"intermediate_size": 64}, "experts.0.w3.weight has shape [96, 64]"),
    ],
    ids=by_cause,
)
def test_a_config_that_is_wrong_or_unsupported_is_refused(config, changes, cause, tmp_path):
    edit_config(write_random(tmp_path, config), **changes)
    assert_refused(run_plan(tmp_path), cause)


@pytest.mark.parametrize("family", CONFIGS)
def test_any_tensor_that_is_missing_misshapen_or_of_integers_is_named(family, tmp_path):
    tensors = random_tensors(CONFIGS[family])
    for name in (name for name in tensors if ".layers.0." in name or ".layers.1." in name):
        if ".experts." in name and ".experts.4." not in name:
            continue
        others = {key: value for key, value in tensors.items() if key != name}
        faults = [
            ({}, "is missing"),
            ({name: tensors[name][1:]}, "has shape"),
            ({name: tensors[name].astype(np.int32)}, "has type I32"),
        ]
        for replacement, cause in faults:
            write_model(tmp_path, CONFIGS[family], others | replacement)
            assert_refused(run_plan(tmp_path), name, cause)


@pytest.mark.parametrize("family", CONFIGS)
def test_any_value_of_any_key_is_refused_or_runs(family, tmp_path):
    values = [None, -1, 0, 1, 2, 6, 33, 1024, 2**31 - 1, 10**30, 0.5, math.inf, "M", [], [0], {}]
    write_random(tmp_path, CONFIGS[family])
    assert_changed_configs_are_refused_or_run(tmp_path, CONFIGS[family], values, n_tries=150)


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
def test_a_router_that_is_not_finite_does_not_crash(value, tmp_path):
    config = NEMOTRON | {"n_group": 4, "topk_group": 2}
    for name in ("gate.weight", "gate.e_score_correction_bias"):
        tensors = random_tensors(config)
        tensors[f"backbone.layers.1.mixer.{name}"][:] = value
        assert run_logits(write_model(tmp_path, config, tensors), [1], device="ref").returncode == 0
