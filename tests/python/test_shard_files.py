"""Ranks read their shares of each kind of file. tests/c/test_shard.c has each kind of layer."""

import decoders
import gguf_files
import hybrids
import latents
import numpy as np
import oracle
import pytest
from checkpoints import IDS, LLAMA, llama_tensors, log_softmax, logits, write_model
from gguf import GGMLQuantizationType as Type

TOLERANCE = 1e-4
FEW_IDS = IDS[:8]
CONFIGS = decoders.CONFIGS | hybrids.CONFIGS
CONFIGS["nemotron_h"] = CONFIGS["nemotron_h"] | {"n_groups": 2}
for family in ("qwen3_next", "qwen3_5", "qwen3_5_moe"):
    CONFIGS[family] = CONFIGS[family] | {"linear_num_value_heads": 8}


def assert_transformers_logprobs(folder):
    expected = oracle.logprobs(oracle.load(folder), FEW_IDS)
    for ranks in (2, 4):
        found = log_softmax(logits(folder, FEW_IDS, prompt=5, ranks=ranks))
        np.testing.assert_allclose(found, expected, rtol=0, atol=TOLERANCE)


@pytest.mark.parametrize("family", CONFIGS)
def test_ranks_match_transformers(family, tmp_path):
    assert_transformers_logprobs(decoders.write_random(tmp_path, CONFIGS[family]))


def test_gpt2s_transposed_matrices(tmp_path):
    oracle.tiny_model("gpt2", n_head=4).save_pretrained(tmp_path)
    assert_transformers_logprobs(tmp_path)


@pytest.mark.parametrize("form", latents.FORMATS)
def test_glm_and_its_mtp_layer_in_each_format(form, tmp_path):
    """The MLP is cut unevenly, and in FP8 within its blocks."""
    sizes = {"num_attention_heads": 4, "num_key_value_heads": 4, "v_head_dim": 128}
    sizes |= {"intermediate_size": 448, "num_hidden_layers": 2}
    folder = latents.Checkpoint(latents.GLM5 | sizes, form).write(tmp_path)
    rounds = {"prompt": 4, "span": 2, "drafts": 2, "device": "ref"}
    expected = latents.drafted_logits(folder, FEW_IDS, **rounds)
    for ranks in (2, 4):
        found = latents.drafted_logits(folder, FEW_IDS, **rounds, ranks=ranks)
        for ours, theirs in zip(found, expected, strict=True):
            np.testing.assert_allclose(ours, theirs, rtol=0, atol=TOLERANCE)


@pytest.fixture(scope="module")
def wide_llama(tmp_path_factory):
    """Each of two ranks has one nest of the heads' columns, and one or two of the MLP's."""
    config = LLAMA | {"hidden_size": 512, "intermediate_size": 768, "num_hidden_layers": 1}
    folder = write_model(tmp_path_factory.mktemp("wide"), config, llama_tensors(config))
    return gguf_files.llama(folder)


@pytest.mark.parametrize("kind", [*gguf_files.BLOCKS, Type.BF16], ids=lambda kind: kind.name)
def test_each_type_of_gguf(kind, wide_llama, tmp_path):
    path = gguf_files.retyped(wide_llama, lambda _: [kind]).write(tmp_path / "model.gguf")
    expected = logits(path, FEW_IDS)
    atol = TOLERANCE * expected.std()
    np.testing.assert_allclose(logits(path, FEW_IDS, ranks=2), expected, rtol=0, atol=atol)
