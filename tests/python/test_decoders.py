"""Gemma 3, Phi-3, gpt-oss, Qwen3-Next and Qwen3.5 against transformers, on tiny random models."""

import json

import numpy as np
import oracle
import pytest
import real_shapes
import torch
from checkpoints import (
    assert_changed_configs_are_refused_or_run,
    assert_refused,
    edit_config,
    log_softmax,
    logits,
    plan,
    run_plan,
    write_model,
)
from decoders import (
    CONFIGS,
    GEMMA3,
    GPT_OSS,
    PHI4,
    PHI4_MINI,
    QWEN3_5,
    QWEN3_5_MOE,
    QWEN3_NEXT,
    random_tensors,
    with_mxfp4_experts,
    write_random,
)
from paths import SHARED
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

TOLERANCE = 1e-4
# The prompt passes every window, two pages and one of the oracle's scan chunks.
N_PROMPT = 70
IDS = np.random.default_rng(1).integers(67, size=N_PROMPT + 12).tolist()

ODD_DELTA_NET = {"linear_num_key_heads": 3, "linear_key_head_dim": 10, "linear_value_head_dim": 7}
ODD_DELTA_NET |= {"linear_conv_kernel_dim": 3, "attention_bias": True}
LONGROPE = PHI4_MINI["rope_scaling"]

# A config, and changes to it of which each must miss the tolerance by far.
CASES = {
    "gemma3": (
        GEMMA3,
        {"sliding_window": 10, "sliding_window_pattern": 3, "rope_local_base_freq": 500}
        | {"rope_scaling": None, "query_pre_attn_scalar": 24, "hidden_activation": "silu"},
    ),
    "gemma3-options": (
        GEMMA3
        | {"final_logit_softcapping": 3.0, "attn_logit_softcapping": 1.0, "attention_bias": True}
        | {"query_pre_attn_scalar": 20, "tie_word_embeddings": False, "hidden_size": 72}
        | {"layer_types": ["full_attention", "sliding_attention", "sliding_attention"]},
        {"final_logit_softcapping": None, "layer_types": None},
    ),
    "phi4": (PHI4, {"sliding_window": 70, "partial_rotary_factor": 0.75}),
    "phi3-window": (PHI4 | {"sliding_window": 9}, {"sliding_window": 10}),
    "phi4-mini": (
        PHI4_MINI,
        {"rope_scaling": LONGROPE | {"short_factor": [1] * 6}, "max_position_embeddings": 256},
    ),
    "gpt_oss": (
        GPT_OSS,
        {"sliding_window": 10, "swiglu_limit": 6, "num_experts_per_tok": 3}
        | {"rope_scaling": GPT_OSS["rope_scaling"] | {"truncate": True}},
    ),
    "gpt_oss-odd": (
        GPT_OSS | {"hidden_size": 44, "intermediate_size": 22, "layer_types": None},
        {"layer_types": ["full_attention", "sliding_attention"]},
    ),
    "qwen3_next": (QWEN3_NEXT, {"norm_topk_prob": False, "partial_rotary_factor": 0.5}),
    "qwen3_next-odd": (
        QWEN3_NEXT
        | ODD_DELTA_NET
        | {"shared_expert_intermediate_size": 50, "mlp_only_layers": [1], "norm_topk_prob": False},
        {"norm_topk_prob": True},
    ),
    "qwen3_5": (QWEN3_5, {"rms_norm_eps": 1e-6}),
    "qwen3_5-odd": (QWEN3_5 | ODD_DELTA_NET | {"tie_word_embeddings": True}, {"rms_norm_eps": 0.1}),
    "qwen3_5_moe": (
        QWEN3_5_MOE | {"shared_expert_intermediate_size": 128},
        {"num_experts_per_tok": 2},
    ),
}


def distance(folder, expected):
    return np.abs(log_softmax(logits(folder, IDS, prompt=N_PROMPT)) - expected).max()


@pytest.mark.parametrize("case", CASES)
def test_ref_matches_transformers(case, tmp_path, record_property):
    config, mistakes = CASES[case]
    model = oracle.load(write_random(tmp_path, config))
    expected = oracle.decoded_logprobs(model, IDS, N_PROMPT)
    found = distance(tmp_path, expected)
    record_property("distance", found)
    assert found < TOLERANCE
    for key, value in mistakes.items():
        (tmp_path / "config.json").write_text(json.dumps(config | {key: value}))
        assert distance(tmp_path, expected) > 100 * TOLERANCE, key

    # transformers spells the config in its own way, and may keep its own layout of experts.
    for as_published in (True, False)[: 1 + ("num_experts" in config)]:
        saved = tmp_path / f"saved-{as_published}"
        model.save_pretrained(saved, save_original_format=as_published)
        assert distance(saved, expected) < TOLERANCE


@pytest.mark.parametrize("name", CONFIGS)
def test_the_cpu_matches_transformers(name, tmp_path, record_property):
    real_shapes.assert_cpu_is_within_limits(tmp_path, CONFIGS[name], 100, record_property)


def test_gpt_oss_as_released_in_mxfp4(tmp_path):
    floats = random_tensors(GPT_OSS)
    config, packed = with_mxfp4_experts(GPT_OSS, floats)
    for name in floats.keys() - packed.keys():
        parts = (torch.from_numpy(packed[f"{name}_{kind}"]) for kind in ("blocks", "scales"))
        floats[name] = convert_moe_packed_tensors(*parts, dtype=torch.float32).numpy()
    expected = oracle.logprobs(oracle.load(write_model(tmp_path / "floats", GPT_OSS, floats)), IDS)
    assert distance(write_model(tmp_path, config, packed), expected) < TOLERANCE

    assert_refused(run_plan(write_model(tmp_path, GPT_OSS, packed)), "quantization is missing")
    name = "model.layers.1.mlp.experts.down_proj_scales"
    for wrong, cause in [(packed[name][1:], "shape"), (packed[name].astype(np.int8), "type I8")]:
        assert_refused(run_plan(write_model(tmp_path, config, packed | {name: wrong})), name, cause)


def test_qwens_mtp_layer_is_passed_over(tmp_path):
    expected = logits(write_random(tmp_path, QWEN3_NEXT))
    tensors = random_tensors(QWEN3_NEXT) | {"mtp.fc.weight": np.ones((64, 128), np.float32)}
    assert np.array_equal(logits(write_model(tmp_path, QWEN3_NEXT, tensors)), expected)


@pytest.mark.parametrize("config", [GEMMA3, GPT_OSS, QWEN3_5], ids=lambda c: c["model_type"])
def test_the_random_values_make_every_vector_matter(config, tmp_path):
    expected = log_softmax(logits(write_random(tmp_path, config), IDS[:16]))
    tensors = random_tensors(config)
    for name in (name for name in tensors if tensors[name].ndim == 1 or name.endswith("_bias")):
        write_model(tmp_path, config, tensors | {name: np.roll(tensors[name], 1)})
        found = log_softmax(logits(tmp_path, IDS[:16]))
        assert np.abs(found - expected).max() > 100 * TOLERANCE, name


# ---- Published and wrong configs ----


@pytest.mark.skipif(not (SHARED / "configs").is_dir(), reason="no published configs in ../shared")
@pytest.mark.parametrize(
    ("name", "n_mixers", "n_mixtures"),
    [("gpt-oss-20b", 0, 24), ("phi-4", 0, 0), ("qwen3.5-27b", 48, 0), ("qwen3.5-35b-a3b", 30, 40)],
)
def test_published_configs_have_all_their_matrices(name, n_mixers, n_mixtures):
    path = SHARED / "configs" / f"{name}.json"
    config = json.loads(path.read_text())
    config = config.get("text_config", config)
    with torch.device("meta"):
        model = oracle.from_config(config.pop("model_type"), **config)
    parameters = model.named_parameters()
    sizes = [
        p.numel()
        for key, p in parameters
        if p.dim() > 1 and "conv1d" not in key and "bias" not in key
    ]
    found = plan(path)
    assert found["weights"] == sum(sizes)
    assert (found["roles"].count("ssm"), found["roles"].count("experts")) == (n_mixers, n_mixtures)


@pytest.mark.parametrize(
    ("config", "changes", "cause"),
    [
        (GEMMA3, {"sliding_window_pattern": 0}, "sliding_window_pattern is 0"),
        (GEMMA3, {"query_pre_attn_scalar": 0}, "query_pre_attn_scalar is 0"),
        (GEMMA3, {"final_logit_softcapping": -1}, "final_logit_softcapping is -1"),
        (GEMMA3, {"rope_local_base_freq": 0}, "rope_local_base_freq is 0"),
        (GEMMA3, {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        (GEMMA3, {"layer_types": ["linear_attention"] * 3}, '"linear_attention" is not'),
        (PHI4, {"num_key_value_heads": 4}, "qkv_proj.weight has shape [128, 64]"),
        (PHI4_MINI, {"partial_rotary_factor": 1}, "short_factor"),
        (GPT_OSS, {"rope_scaling": None}, "rope_scaling is missing"),
        (GPT_OSS, {"swiglu_limit": 0}, "swiglu_limit is 0"),
        (GPT_OSS, {"intermediate_size": 64}, "gate_up_proj has shape [6, 64, 192]"),
        (GPT_OSS, {"quantization": {"mode": "mxfp4", "bits": 8}}, "quantization.bits is 8"),
        (QWEN3_NEXT, {"linear_num_key_heads": 4}, "must divide the 6 value heads"),
        (QWEN3_NEXT, {"linear_conv_kernel_dim": 5}, "linear_conv_kernel_dim is 5"),
        (QWEN3_NEXT, {"linear_key_head_dim": 512}, "linear_key_head_dim is 512"),
        (QWEN3_NEXT, {"hidden_act": "gelu"}, 'hidden_act is "gelu"'),
        (QWEN3_5, {"attn_output_gate": False}, "attn_output_gate is false"),
        (QWEN3_5, {"full_attention_interval": 3}, "layers.1.linear_attn.conv1d.weight is missing"),
        (QWEN3_5, {"layer_types": ["sliding_attention"] * 3}, '"sliding_attention" is not'),
        (QWEN3_5_MOE, {"num_experts": 6}, "mlp.gate.weight has shape [7, 64]"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_config_that_is_wrong_or_unsupported_is_refused(config, changes, cause, tmp_path):
    edit_config(write_random(tmp_path, config), **changes)
    assert_refused(run_plan(tmp_path), cause)


FAMILIES = ["gemma3", "phi4-mini", "gpt_oss", "qwen3_next", "qwen3_5_moe"]


@pytest.mark.parametrize("name", FAMILIES)
def test_a_config_alone_gives_the_checkpoints_shapes(name, tmp_path):
    path = write_random(tmp_path, CONFIGS[name]) / "config.json"
    assert plan(path)["weights"] == plan(tmp_path)["weights"]


@pytest.mark.parametrize("name", FAMILIES)
def test_any_tensor_that_is_missing_or_misshapen_is_named(name, tmp_path):
    tensors = random_tensors(CONFIGS[name])
    for key in (key for key in tensors if ".layers.0." in key):
        if ".experts." in key and key.split(".")[5].isdigit() and ".experts.4." not in key:
            continue
        others = {other: value for other, value in tensors.items() if other != key}
        assert_refused(run_plan(write_model(tmp_path, CONFIGS[name], others)), key, "is missing")
        write_model(tmp_path, CONFIGS[name], others | {key: tensors[key][..., 1:].copy()})
        assert_refused(run_plan(tmp_path), key, "has shape")


@pytest.mark.parametrize("name", FAMILIES)
def test_any_value_of_any_key_is_refused_or_runs(name, tmp_path):
    values = [
        None,
        -1,
        0,
        1,
        2,
        6,
        33,
        1024,
        2**31 - 1,
        10**30,
        0.5,
        float("inf"),
        "M",
        [],
        [0],
        {},
    ]
    write_random(tmp_path, CONFIGS[name])
    assert_changed_configs_are_refused_or_run(tmp_path, CONFIGS[name], values, n_tries=60)
