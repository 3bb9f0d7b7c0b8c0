"""Model folders as they are found: in shards, tied, edited by hand, damaged or unsupported."""

import json
import random
import struct

import decoders
import hybrids
import latents
import numpy as np
import pytest
from checkpoints import (
    LLAMA,
    assert_refused,
    edit_config,
    llama_tensors,
    logits,
    plan,
    read_config,
    run_plan,
    write_model,
)
from safetensors.numpy import save_file

SHARDS = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"]
INDEX = "model.safetensors.index.json"
K_PROJ = "model.layers.1.self_attn.k_proj"


@pytest.fixture
def folder(tmp_path):
    return write_model(tmp_path / "a model")


def split_into_shards(folder):
    (folder / "model.safetensors").unlink()
    tensors = llama_tensors()
    homes = {name: SHARDS[i % 2] for i, name in enumerate(tensors)}
    for shard in SHARDS:
        save_file({name: tensors[name] for name in homes if homes[name] == shard}, folder / shard)
    (folder / INDEX).write_text(json.dumps({"weight_map": homes}))


def edit_header(folder, edit):
    path = folder / "model.safetensors"
    content = path.read_bytes()
    end = 8 + struct.unpack_from("<Q", content)[0]
    header = json.loads(content[8:end])
    edit(header)
    text = json.dumps(header).encode()
    path.write_bytes(struct.pack("<Q", len(text)) + text + content[end:])


def test_shards_give_the_same_logits_and_a_stray_file_is_ignored(folder):
    expected = logits(folder)
    stray = {name: -value for name, value in llama_tensors().items()}
    save_file(stray, folder / "consolidated.safetensors")
    assert np.array_equal(logits(folder), expected)
    split_into_shards(folder)
    assert np.array_equal(logits(folder), expected)


def test_a_missing_shard_is_named(folder):
    split_into_shards(folder)
    (folder / SHARDS[1]).unlink()
    assert_refused(run_plan(folder), SHARDS[1], "No such file")


@pytest.mark.parametrize("size", [0, 5, 100, -1])
def test_a_truncated_shard_is_named(folder, size):
    split_into_shards(folder)
    path = folder / SHARDS[0]
    path.write_bytes(path.read_bytes()[:size])
    assert_refused(run_plan(folder), SHARDS[0], "truncated")


@pytest.mark.parametrize(
    ("index", "cause"),
    [
        ({"weight_map": {"lm_head.weight": "../model.safetensors"}}, "not a file of this folder"),
        ({"weight_map": {"lm_head.weight": 3}}, "not a file of this folder"),
        ({"weight_map": {}}, "names no tensor"),
        ({"weight_map": []}, "weight_map"),
    ],
)
def test_a_bad_index_is_refused(folder, index, cause):
    split_into_shards(folder)
    (folder / INDEX).write_text(json.dumps(index))
    assert_refused(run_plan(folder), INDEX, cause)


def test_a_tied_head_may_be_stored_and_is_not_loaded_twice(tmp_path):
    tensors = llama_tensors()
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].copy()
    tied = LLAMA | {"tie_word_embeddings": True}
    with_copy = write_model(tmp_path / "copy", tied, tensors)
    del tensors["lm_head.weight"]
    without = write_model(tmp_path / "none", tied, tensors)
    assert np.array_equal(logits(with_copy), logits(without))
    assert plan(with_copy) == plan(without)
    edit_config(without, tie_word_embeddings=False)
    assert_refused(run_plan(without), "lm_head.weight is missing")


def test_rope_theta_counts_in_either_place(folder):
    default = logits(folder)
    edit_config(folder, rope_theta=500000)
    expected = logits(folder)
    assert np.abs(expected - default).max() > 0.01
    edit_config(folder, without=["rope_theta"], rope_parameters={"rope_theta": 500000.0})
    assert np.array_equal(logits(folder), expected)
    edit_config(folder, rope_scaling={"type": "linear", "factor": 1})
    assert np.array_equal(logits(folder), expected)


@pytest.mark.parametrize(
    ("family", "name"),
    [(f, name) for f in (decoders, hybrids, latents) for name in f.CONFIGS if name != "nemotron_h"],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_every_family_with_rope_reads_theta_in_either_place(tmp_path, family, name):
    turns = {"position_embedding_type": "rope"} if name == "granitemoehybrid" else {}
    family.write_random(tmp_path, family.CONFIGS[name] | turns)
    others = read_config(tmp_path).get("rope_parameters", {})
    others.pop("rope_theta", None)

    def logits_with(**keys):
        edit_config(tmp_path, without=["rope_theta", "rope_parameters"], **keys)
        return logits(tmp_path, [1, 5, 9, 3])

    at_the_top = logits_with(rope_theta=500000, rope_parameters=others)
    assert np.array_equal(logits_with(rope_parameters=others | {"rope_theta": 500000}), at_the_top)
    assert not np.array_equal(logits_with(rope_parameters=others), at_the_top)


def test_a_config_as_an_editor_saves_it(folder):
    expected = logits(folder)
    config = dict(reversed(LLAMA.items())) | {"head_dim": None, "hidden_size": 64.0}
    text = "\ufeff" + json.dumps(config, indent=2).replace("\n", "\r\n") + "\r\n"
    (folder / "config.json").write_bytes(text.encode())
    assert np.array_equal(logits(f"{folder}/"), expected)


def test_tensors_need_no_alignment_and_may_differ_in_type(tmp_path):
    rounded = {name: value.astype(np.float16) for name, value in llama_tensors().items()}
    expected = logits(write_model(tmp_path / "f16", tensors=rounded))
    mixed = {
        name: value.astype(np.float32) if "k_proj" in name or "up_proj" in name else value
        for name, value in rounded.items()
    }
    mixed["model.layers.0.self_attn.rotary_emb.inv_freq"] = np.ones(8, np.float32)
    folder = write_model(tmp_path / "mixed", tensors=mixed)
    for padding in ("", "x"):
        edit_header(folder, lambda header, text=padding: header.update(__metadata__={"a": text}))
        assert np.array_equal(logits(folder), expected)
    assert plan(folder)["roles"].count("qkv") == 2 * 3


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model_type": "rwkv"}, 'model_type is "rwkv", but the supported families are bert'),
        ({"model_type": None}, "model_type is missing"),
        ({"hidden_size": None}, "hidden_size is missing"),
        ({"hidden_size": "64"}, "must be an integer"),
        ({"hidden_size": 64.5}, "must be an integer"),
        ({"hidden_size": 66}, "4 heads don't divide it"),
        ({"hidden_size": 2048}, "head size of 512"),
        ({"head_dim": 512}, "head_dim is 512"),
        ({"head_dim": 15}, "odd number"),
        ({"num_key_value_heads": 3}, "num_key_value_heads is 3"),
        (
            {"num_key_value_heads": 4},
            "k_proj.weight has shape [32, 64], but the config implies [64",
        ),
        ({"vocab_size": 62}, "embed_tokens.weight has shape [61, 64]"),
        ({"num_hidden_layers": 3}, "model.layers.2.input_layernorm.weight is missing"),
        ({"num_hidden_layers": 1}, "model.layers.1.input_layernorm.weight has no place"),
        ({"attention_bias": True}, "q_proj.bias is missing"),
        ({"attention_bias": "false"}, "must be true or false"),
        ({"rms_norm_eps": float("nan")}, "rms_norm_eps"),
        ({"hidden_act": "mish"}, 'hidden_act is "mish"'),
        ({"rope_theta": 0}, "rope_theta is 0"),
        ({"rope_scaling": {"type": "ntk", "factor": 2}}, 'rope_scaling.type is "ntk"'),
        ({"rope_scaling": {"factor": 2}}, "rope_scaling.rope_type is missing"),
        ({"rope_scaling": {"type": "linear"}}, "rope_scaling.factor is missing"),
        ({"rope_scaling": {"type": "longrope", "short_factor": [1]}}, "must list 8 numbers"),
        ({"rope_scaling": "yarn"}, "must be an object"),
        ({"rope_parameters": {"full_attention": {}}}, "rope_parameters.full_attention"),
        ({"rope_interleaved": True}, "rope_interleaved"),
        ({"layer_types": ["full_attention", "linear_attention"]}, '"linear_attention" is not'),
        ({"layer_types": ["full_attention"]}, "must list 2 layers"),
        ({"add_cross_attention": True}, "add_cross_attention"),
        ({"quantization_config": {"quant_method": "gptq", "bits": 4}}, '"gptq"'),
        ({"quantization_config": {"quant_method": "awq"}}, '"awq"'),
        ({"quantization_config": {"quant_method": "fp8"}}, '"fp8"'),
        ({"quantization_config": {"load_in_4bit": True}}, "bitsandbytes"),
        ({"quantization": {"mode": "nvfp4", "bits": 4, "group_size": 16}}, '"nvfp4"'),
        ({"quantization": {"bits": 7}}, "quantization.bits is 7"),
        ({"quantization": {"group_size": 16}}, "quantization.group_size is 16"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_config_that_is_wrong_or_unsupported_is_refused(folder, changes, cause):
    edit_config(folder, **changes)
    assert_refused(run_plan(folder), cause)


@pytest.mark.parametrize("key", [key for key in LLAMA if key != "model_type"])
def test_absurd_sizes_are_refused(folder, key):
    for size in (0, -1, 2**31 - 1, 2**32 + 64, 10**30):
        edit_config(folder, **{key: size})
        assert_refused(run_plan(folder / "config.json"), key)


def test_sizes_that_are_absurd_only_together_are_refused(folder):
    edit_config(folder, hidden_size=2**18, head_dim=64, num_hidden_layers=1024)
    assert_refused(run_plan(folder / "config.json"), "exceed the limit")


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [
        (f"{K_PROJ}.bias", np.ones(32, np.float32), "has no place"),
        (f"{K_PROJ}.scales", np.ones((32, 1), np.float32), "quantization is missing"),
        (f"{K_PROJ}.weight", np.ones((64, 32), np.float32), "has shape [64, 32]"),
        (f"{K_PROJ}.weight", np.ones((32, 64), np.int8), "has type I8"),
        ("model.norm.weight", np.ones(64, np.float64), "has type F64"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_tensor_that_does_not_fit_is_named(tmp_path, name, value, cause):
    folder = write_model(tmp_path, tensors=llama_tensors() | {name: value})
    assert_refused(run_plan(folder), name, cause)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"shape": [2**62, 4]}, "no valid type"),
        ({"shape": [-61, -64]}, "no valid type"),
        ({"shape": [1] * 9}, "9 axes, and the limit is 8"),
        ({"dtype": None}, "no valid type"),
        ({"data_offsets": [8, 0]}, "no valid type"),
        ({"data_offsets": [4, 4 + 61 * 64 * 4]}, "overlaps"),
    ],
)
def test_a_bad_header_entry_is_named(folder, changes, cause):
    edit_header(folder, lambda header: header["lm_head.weight"].update(changes))
    assert_refused(run_plan(folder), "model.safetensors", "lm_head.weight", cause)


def test_a_later_format_version_is_refused(folder):
    edit_header(folder, lambda header: header.update(__metadata__={"penstock_format_version": "2"}))
    assert_refused(run_plan(folder), "format version 2")


@pytest.mark.parametrize(
    ("content", "cause"),
    [(b"version https://example.com/spec/v1\n", "Git LFS"), (b"<!DOCTYPE html>", "not a safet")],
)
def test_other_content_in_place_of_the_weights(folder, content, cause):
    (folder / "model.safetensors").write_bytes(content)
    assert_refused(run_plan(folder), "model.safetensors", cause)


def test_other_formats_are_named(folder):
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    assert_refused(run_plan(folder), "pytorch_model.bin", "not supported")
    (folder / "pytorch_model.bin").rename(folder / "tiny.onnx")
    (folder / "config.json").unlink()
    assert_refused(run_plan(folder), "tiny.onnx", "not supported")
    (folder / "tiny.onnx").unlink()
    assert_refused(run_plan(folder), "config.json")


def test_a_damaged_header_is_refused_or_harmless(folder):
    expected = plan(folder)
    path = folder / "model.safetensors"
    content = path.read_bytes()
    chance = random.Random(0)
    for _ in range(60):
        damaged = bytearray(content)
        damaged[chance.randrange(struct.unpack_from("<Q", content)[0])] = chance.choice(b'09-,]"{x')
        path.write_bytes(damaged)
        result = run_plan(folder)
        if result.returncode == 0:
            assert json.loads(result.stdout) == expected
        else:
            assert_refused(result, str(folder))
