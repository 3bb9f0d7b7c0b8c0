"""Configs and tensors of the families with latent attention: published, wrong and damaged."""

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
    run_plan,
    write_model,
)
from commands import penstock_json
from latents import (
    CONFIGS,
    GLM5,
    GLM52,
    NO_MTP,
    V3,
    V32,
    drafted_logits,
    random_tensors,
    write_random,
)
from paths import ROOT, SHARED
from test_hybrid_files import by_cause

SHAPE = ROOT / "bench" / "shapes" / "glm-5.json"
needs_published = pytest.mark.skipif(
    not (SHARED / "configs").is_dir(), reason="no published configs in ../shared"
)


def count_weights(config):
    import oracle
    import torch

    keys = {key: value for key, value in config.items() if key != "quantization_config"}
    with torch.device("meta"):
        model = oracle.from_config(keys.pop("model_type"), **keys)
    return sum(tensor.numel() for tensor in model.parameters() if tensor.dim() > 1)


@needs_published
@pytest.mark.parametrize(
    ("name", "n_indexers"),
    [
        ("deepseek-v3", 0),
        ("deepseek-v3.2", 62),
        ("glm-5", 79),
        ("glm-5.2", 22),
        ("glm-5.2-fp8", 22),
    ],
)
def test_published_configs_have_all_their_matrices(name, n_indexers):
    path = SHARED / "configs" / f"{name}.json"
    config, found = json.loads(path.read_text()), plan(path)
    one_layer = {"num_hidden_layers": 1, "mlp_layer_types": ["sparse"], "indexer_types": ["full"]}
    width, vocab_size = config["hidden_size"], config["vocab_size"]
    mtp = count_weights(config | one_layer | {"first_k_dense_replace": 0})
    assert found["weights"] == count_weights(config) + mtp + 2 * width * (width - vocab_size)
    assert found["roles"].count("indexer") == n_indexers
    assert found["max_positions"] == config["max_position_embeddings"]


@needs_published
def test_the_benchmark_shape_is_glm_5_with_fewer_layers(tmp_path):
    published = json.loads((SHARED / "configs" / "glm-5.json").read_text())
    published |= published["rope_parameters"] | {"num_hidden_layers": 9}
    assert json.loads(SHAPE.read_text()).items() <= published.items()
    (tmp_path / "config.json").write_text(json.dumps(published))
    assert plan(SHAPE) == plan(tmp_path / "config.json")


@pytest.mark.usefixtures("small_device")
def test_bench_takes_a_config(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(GLM52))
    flags = ["--config", tmp_path / "config.json", "-p", 40, "-n", 8, "--repeats", 1]
    prefill, decode = penstock_json("bench", *flags)
    assert prefill["experts_touched"] > 8 and decode["tokens_per_second"] > 0


@pytest.mark.parametrize(
    "spelling",
    [
        {"index_topk_pattern": "FFS"},
        {"index_topk_pattern": ["full", "full", "shared"]},
        {"index_topk_freq": 2},
        {"index_topk_freq": 4, "index_skip_topk_offset": 2, "index_topk_pattern": None},
        {"index_topk_freq": 2, "mlp_layer_types": ["dense", "sparse", "sparse"]}
        | {"first_k_dense_replace": 0},
    ],
)
def test_other_spellings_give_the_same_logits(spelling, tmp_path):
    expected = logits(write_random(tmp_path, GLM52))
    edit_config(tmp_path, without=["indexer_types"], **spelling)
    assert np.array_equal(logits(tmp_path), expected)


def test_a_checkpoint_without_its_mtp_layer_has_no_drafter(tmp_path):
    expected = logits(write_random(tmp_path, V32))
    assert {"keep", "recall"} < set(plan(tmp_path)["roles"])
    write_model(tmp_path, V32, random_tensors(V32 | NO_MTP))
    assert not {"keep", "recall"} & set(plan(tmp_path)["roles"])
    assert np.array_equal(logits(tmp_path), expected)


def test_the_mtp_layers_copies_of_the_embedding_and_head_are_not_loaded(tmp_path):
    def results():
        _, drafts = drafted_logits(tmp_path, range(9), 5, 1, 2, device="ref")
        return plan(tmp_path), drafts.tobytes()

    write_random(tmp_path, V3)
    expected, tensors = results(), random_tensors(V3)
    for name in ("embed_tokens", "shared_head.head"):
        tensors[f"model.layers.3.{name}.weight"] = np.zeros_like(tensors["lm_head.weight"])
    write_model(tmp_path, V3, tensors)
    assert results() == expected


@pytest.mark.parametrize(
    ("config", "changes", "cause"),
    [
        (V3, {"kv_lora_rank": 513}, "kv_lora_rank is 513"),
        (V3, {"kv_lora_rank": 64}, "kv_a_proj_with_mqa.weight has shape [144, 192]"),
        (V3, {"q_lora_rank": None}, "q_proj.weight is missing"),
        (V3, {"qk_rope_head_dim": 15}, "must be even"),
        (V3, {"qk_rope_head_dim": 66}, "qk_rope_head_dim is 66"),
        (V3, {"v_head_dim": 41}, "kv_b_proj.weight has shape [312, 128]"),
        (V3, {"num_key_value_heads": 1}, "must equal the 3 heads"),
        (V3, {"partial_rotary_factor": 0.5}, "partial_rotary_factor is 0.5"),
        (V3, {"scoring_func": "softmax"}, 'scoring_func is "softmax"'),
        (V3, {"topk_method": "greedy"}, 'topk_method is "greedy"'),
        (V3, {"moe_layer_freq": 2}, "moe_layer_freq is 2"),
        (V3, {"first_k_dense_replace": 2}, "model.layers.1.mlp.gate_proj.weight is missing"),
        (V3, {"n_shared_experts": 0}, "shared_experts.down_proj.weight has no place"),
        (V3, {"num_hidden_layers": 2}, "has no place"),
        (V32, {"model_type": "deepseek_v3"}, "indexer.k_norm.bias has no place"),
        (V32, {"q_lora_rank": None}, "the indexer needs a query latent"),
        (V32, {"index_topk": 0}, "index_topk is 0"),
        (V32, {"index_n_heads": 65}, "index_n_heads is 65"),
        (V32, {"index_head_dim": 8}, "must be an integer from 16 to 128"),
        (GLM5, {"mlp_layer_types": ["dense"]}, "must list sparse or dense for each of 3 layers"),
        (GLM5, {"indexer_types": ["full", 1, "full"]}, "must list full or shared"),
        (GLM5, {"index_topk_pattern": "FS"}, "must have F or S for each of 3 layers"),
        (GLM5, {"index_topk_pattern": "SFF"}, "the first layer has no indexer to share"),
        (GLM5, {"index_topk_freq": 2, "index_skip_topk_offset": 0}, "no indexer to share"),
        (GLM5, {"index_topk_pattern": "FSF"}, "layers.1.self_attn.indexer.k_norm.bias has no"),
        (GLM52, {"indexer_types": None}, "layers.2.self_attn.indexer.wk.weight is missing"),
    ],
    ids=by_cause,
)
def test_a_config_that_is_wrong_or_unsupported_is_refused(config, changes, cause, tmp_path):
    edit_config(write_random(tmp_path, config), **changes)
    assert_refused(run_plan(tmp_path), cause)


def test_any_tensor_of_the_mtp_layer_that_is_missing_or_misshapen_is_named(tmp_path):
    tensors = random_tensors(V32)
    for name in (name for name in tensors if ".layers.3." in name and ".experts." not in name):
        others = {key: value for key, value in tensors.items() if key != name}
        for replacement, cause in [({}, "is missing"), ({name: tensors[name][1:]}, "has shape")]:
            write_model(tmp_path, V32, others | replacement)
            assert_refused(run_plan(tmp_path), name, cause)


@pytest.mark.parametrize("family", CONFIGS)
def test_any_value_of_any_key_is_refused_or_runs(family, tmp_path):
    values = [None, -1, 0, 1, 2, 6, 33, 1024, 2**31 - 1, 10**30, 0.5, math.inf, "F", [], [0], {}]
    write_random(tmp_path, CONFIGS[family])
    assert_changed_configs_are_refused_or_run(
        tmp_path, CONFIGS[family], values, n_tries=100, ids=[1, 2, 3, 4], drafts=2
    )


@pytest.mark.parametrize("device", ["ref", "cpu"])
@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_an_indexer_that_is_not_finite_does_not_crash(value, device, tmp_path):
    for name in ("wk", "wq_b", "weights_proj"):
        tensors = random_tensors(V32)
        tensors[f"model.layers.1.self_attn.indexer.{name}.weight"][:] = value
        assert np.isfinite(logits(write_model(tmp_path, V32, tensors), device=device)).all()
