"""The families with latent attention against transformers, on tiny random models."""

import functools
import json

import accuracy
import latent_oracle
import latent_shapes
import numpy as np
import pytest
from checkpoints import edit_config, log_softmax, logits
from latent_oracle import Reference
from latents import (
    CONFIGS,
    FORMATS,
    FP8,
    GLM5,
    GLM52,
    NO_MTP,
    V3,
    V32,
    YARN,
    Checkpoint,
    drafted_logits,
)
from real_shapes import LIMIT
from test_accuracy import DEVICES, require

TOLERANCE = 1e-4
# Six times the indexers' top-k. The prompt takes two of the driver's steps.
IDS = np.random.default_rng(1).integers(67, size=150).tolist()
ROUNDS = {"prompt": 130, "span": 6, "drafts": 4}

ROUNDED_SCALES = {"quantization_config": FP8 | {"scale_fmt": "ue8m0"}}
MORE_POSITIONS = {"index_topk": 25}

# A config, and changes to it of which each must miss the tolerance by far.
CASES = {
    "v3": (
        V3,
        {"rope_interleave": False, "rope_scaling": YARN | {"mscale": 0, "mscale_all_dim": 0}}
        | {"topk_group": 3, "rms_norm_eps": 1e-6},
    ),
    "v3-options": (
        V3
        | {"rope_interleave": False, "rope_scaling": YARN | {"mscale": 0.6}}
        | {"attention_bias": True, "tie_word_embeddings": True, "n_shared_experts": 2},
        {"rope_interleave": True, "rope_scaling": YARN},
    ),
    "v3-one-query-matrix": (
        V3 | {"q_lora_rank": None, "rope_scaling": None, "first_k_dense_replace": 3},
        {"rope_theta": 1e4},
    ),
    "v32": (V32, MORE_POSITIONS | {"indexer_rope_interleave": True}),
    "glm-5": (GLM5 | {"attention_bias": True}, MORE_POSITIONS | {"indexer_rope_interleave": False}),
    "glm-5.2": (GLM52, MORE_POSITIONS | {"routed_scaling_factor": 1.4}),
    "glm-shared-first": (GLM52 | {"indexer_types": ["full", "shared", "full"]}, MORE_POSITIONS),
}


def distances(folder, reference, drafts, rounds=ROUNDS):
    """Of the target's rows, and of each depth of the drafts."""
    ids = IDS[: len(reference.logprobs)]
    target, drafted = drafted_logits(folder, ids, **rounds, device="ref", index=reference.index)
    return (
        np.abs(log_softmax(target) - reference.logprobs[: len(target)]).max(),
        np.abs(log_softmax(drafted) - drafts).max(axis=(0, 2)),
    )


def assert_matches(checkpoint, folder, index, rounds=ROUNDS, ids=IDS):
    reference = Reference(checkpoint, ids, index)
    drafts = reference.drafts(**rounds)
    target, drafted = distances(checkpoint.write(folder), reference, drafts, rounds)
    assert target < TOLERANCE and drafted.max() < TOLERANCE
    return reference, drafts


@pytest.mark.parametrize("case", CASES)
def test_ref_matches_transformers(case, tmp_path):
    config, mistakes = CASES[case]
    reference, drafts = assert_matches(Checkpoint(config), tmp_path, "floats")
    for key, value in mistakes.items():
        (tmp_path / "config.json").write_text(json.dumps(config | {key: value}))
        target, drafted = distances(tmp_path, reference, drafts)
        assert min(target, *drafted) > 100 * TOLERANCE, key


@pytest.mark.parametrize("form", FORMATS)
def test_each_format_with_an_index_in_fp8(form, tmp_path):
    config = V32 | ROUNDED_SCALES if form == "fp8" else GLM52
    reference, drafts = assert_matches(Checkpoint(config, form), tmp_path, "fp8")
    if form == "fp8":
        edit_config(tmp_path, quantization_config=FP8)
    else:
        reference.index = "floats"
    assert distances(tmp_path, reference, drafts)[0] > 100 * TOLERANCE


def test_ties_go_to_the_lower_position(tmp_path):
    assert_matches(Checkpoint(GLM52 | {"index_n_heads": 1}), tmp_path, "fp8")


@pytest.mark.parametrize("reuses", [False, True])
def test_seven_drafts_from_a_context_that_outgrows_the_top_k(reuses, tmp_path):
    key, rounds = "index_share_for_mtp_iteration", {"prompt": 1, "span": 8, "drafts": 7}
    checkpoint = Checkpoint(GLM52 | {key: reuses})
    reference, drafts = assert_matches(checkpoint, tmp_path, "fp8", rounds, IDS[:48])
    edit_config(tmp_path, **{key: not reuses})
    target, (first, *later) = distances(tmp_path, reference, drafts, rounds)
    assert max(target, first) < TOLERANCE and min(later) > 100 * TOLERANCE


@pytest.mark.parametrize("family", CONFIGS)
def test_as_transformers_saves_it(family, tmp_path):
    checkpoint = Checkpoint(CONFIGS[family] | NO_MTP)
    floats = {name: checkpoint.floats(name) for name in checkpoint.shapes}
    latent_oracle.load(CONFIGS[family], floats, "floats").save_pretrained(tmp_path)
    assert np.array_equal(logits(tmp_path), logits(checkpoint.write(tmp_path / "published")))


record = functools.cache(latent_shapes.record_named)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", latent_shapes.TINY)
def test_a_tuned_back_end_matches_transformers(name, device, tmp_path, record_property):
    """With the limits of test_accuracy.py, on models without near-ties."""
    config, form, _ = latent_shapes.TINY[name]
    require(device, latent_shapes.ClearCheckpoint(config, form).write(tmp_path))
    recorded, limit = record(name), LIMIT
    if form.startswith("4bit") and device == "cpu":
        exact = record(f"{name.split('-')[0]}-bf16")["steps"]
        limit = accuracy.divergences(exact, recorded["steps"] * accuracy.STEP).mean() / 10
    for kind, rows in latent_shapes.divergences(tmp_path, recorded, device).items():
        record_property(f"{kind} rows", f"{rows.mean():.1e} of {limit:.1e}")
        assert rows.mean() < limit, kind


def test_models_without_near_ties_still_show_a_wrong_choice(tmp_path):
    recorded = record("glm-bf16")
    latent_shapes.ClearCheckpoint(GLM52, "bf16").write(tmp_path)
    for rows in latent_shapes.divergences(tmp_path, recorded, "ref").values():
        assert rows.mean() < LIMIT / 1000
    edit_config(tmp_path, **MORE_POSITIONS)
    for rows in latent_shapes.divergences(tmp_path, recorded, "ref").values():
        assert rows.mean() > 2 * LIMIT
