"""The text part of multimodal checkpoints, against transformers' whole model."""

import json

import decoders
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
from safetensors.numpy import load_file

TOLERANCE = 1e-4


def save(folder, model_type):
    """Returns the model's log-probabilities."""
    model = multimodal.tiny_model(model_type)
    model.save_pretrained(folder)
    return oracle.logprobs(model, IDS)


def distance(folder, expected):
    return np.abs(log_softmax(logits(folder, prompt=30)) - expected).max()


@pytest.mark.parametrize("model_type", multimodal.PARTS)
def test_ref_matches_transformers(model_type, tmp_path):
    model = multimodal.tiny_model(model_type)
    expected = oracle.logprobs(model, IDS)
    for as_published in (True, False):
        model.save_pretrained(tmp_path / str(as_published), save_original_format=as_published)
        assert distance(tmp_path / str(as_published), expected) < TOLERANCE


def test_qwen2_vl_as_released_has_no_text_config(tmp_path):
    expected = save(tmp_path, "qwen2_vl")
    scaling = {"type": "mrope", "mrope_section": [2, 3, 3]}
    config = multimodal.PLAIN | {"model_type": "qwen2_vl", "rope_scaling": scaling}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert distance(tmp_path, expected) < TOLERANCE


def test_qwen3_vl_as_released_has_transposed_experts(tmp_path):
    model = multimodal.tiny_model("qwen3_vl_moe")
    model.save_pretrained(tmp_path, save_original_format=False)
    tensors = {
        name: values.swapaxes(1, 2).copy() if ".experts." in name else values
        for name, values in load_file(tmp_path / "model.safetensors").items()
    }
    write_model(tmp_path, read_config(tmp_path), tensors)
    assert distance(tmp_path, oracle.logprobs(model, IDS)) < TOLERANCE


def test_gemma3_as_released_leaves_most_keys_to_their_defaults(tmp_path):
    text = {"hidden_size": 2560, "intermediate_size": 10240, "num_hidden_layers": 34}
    text |= {"rope_scaling": {"factor": 8.0, "rope_type": "linear"}, "sliding_window": 1024}
    path = tmp_path / "config.json"
    path.write_text(json.dumps({"model_type": "gemma3", "text_config": text}))
    with torch.device("meta"):
        model = oracle.from_config("gemma3_text", **text)
    assert plan(path)["weights"] == sum(p.numel() for p in model.parameters() if p.dim() == 2)
    assert plan(path)["max_positions"] == model.config.max_position_embeddings

    keys = ("rope_theta", "rope_local_base_freq", "query_pre_attn_scalar", "rms_norm_eps")
    sparse = {key: value for key, value in decoders.GEMMA3.items() if key not in keys}
    folder = decoders.write_random(tmp_path / "sparse", sparse)
    assert distance(folder, oracle.logprobs(oracle.load(folder), IDS)) < TOLERANCE


def test_faults_of_the_text_part_are_named(tmp_path):
    save(tmp_path, "mistral3")
    text = read_config(tmp_path)["text_config"]
    for changes, cause in [
        ({"model_type": "mistral4"}, 'text_config.model_type is "mistral4"'),
        ({"hidden_size": None}, "text_config.hidden_size is missing"),
        ({"num_hidden_layers": 1}, "language_model.model.layers.1."),
        ({"num_hidden_layers": 3}, "language_model.model.layers.2."),
    ]:
        edit_config(tmp_path, text_config=text | changes)
        assert_refused(run_plan(tmp_path), cause)
    edit_config(tmp_path, text_config=[])
    assert_refused(run_plan(tmp_path), "text_config is [], but must be an object")
