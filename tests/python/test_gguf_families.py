"""Each family from llama.cpp's converter against transformers, and with the types mixed."""

import random
import shutil
import zlib

import embedders
import gguf
import gguf_files
import gguf_models
import latents
import multimodal
import numpy as np
import oracle
import pytest
from checkpoints import edit_config, log_softmax, logits, plan, run_logits, run_plan
from commands import assert_refused, penstock
from embedders import QUERY
from gguf import GGMLQuantizationType as Type
from gguf_models import CONFIGS, IDS, JOINED, LATENT, MULTIMODAL
from latent_oracle import Reference
from safetensors.numpy import load_file
from transformers import AutoTokenizer

TOLERANCE = 1e-4
ROUNDS = {"prompt": 54, "span": 6, "drafts": 4}
# gpt_oss-mxfp4 is left out: its experts are blocks already.
OF_FLOATS = [name for name in CONFIGS if not name.endswith("mxfp4")]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return gguf_models.write_all(tmp_path_factory.mktemp("converted"))


def distance(found, expected):
    return np.abs(log_softmax(found) - expected).max()


@pytest.mark.parametrize("name", [name for name in OF_FLOATS if name not in LATENT])
def test_a_converted_model_matches_transformers(root, name, record_property):
    expected = oracle.logprobs(oracle.load(root / name), IDS)
    found = distance(logits(root / f"{name}.gguf", IDS, prompt=50), expected)
    record_property("distance", found)
    assert found < TOLERANCE


@pytest.mark.parametrize("name", LATENT)
def test_latent_attention_and_its_mtp_layer_match_transformers(root, name, record_property):
    path = root / f"{name}.gguf"
    reference = Reference(latents.Checkpoint(CONFIGS[name]), IDS, "floats")
    found = distance(logits(path, IDS, index="floats"), reference.logprobs)
    record_property("distance", found)
    assert found < TOLERANCE
    if CONFIGS[name]["num_nextn_predict_layers"]:
        _, drafted = latents.drafted_logits(path, IDS, **ROUNDS, device="ref", index="floats")
        assert distance(drafted, reference.drafts(**ROUNDS)) < TOLERANCE


@pytest.mark.parametrize("name", MULTIMODAL)
def test_the_text_part_of_a_multimodal_model_matches_transformers(root, name):
    expected = oracle.logprobs(multimodal.tiny_model(name), IDS)
    assert distance(logits(root / f"{name}.gguf", IDS), expected) < TOLERANCE


def test_mxfp4_experts_keep_their_values(root):
    path = root / "gpt_oss-mxfp4.gguf"
    assert gguf_files.read(path).tensors["blk.0.ffn_up_exps.weight"].kind == Type.MXFP4
    np.testing.assert_array_equal(logits(path, IDS), logits(root / "gpt_oss-mxfp4", IDS))


@pytest.mark.parametrize("name", JOINED)
def test_joined_matrices_are_taken_apart(root, name):
    apart, joined = root / f"{name}.gguf", root / f"{name}-joined.gguf"
    assert len(gguf_files.read(joined).tensors) < len(gguf_files.read(apart).tensors)
    np.testing.assert_array_equal(logits(joined, IDS), logits(apart, IDS))


# ---- Embedding models and rerankers ----

TEXTS = ["a", "the cat sat.", "dogs bark at night, yes or no?"]
ON_REF = ["--device", "ref"]


@pytest.mark.parametrize("name", ["bert-mean", "bert-cls", "qwen3-last"])
def test_an_embedding_model_keeps_its_pooling(root, name):
    expected = embedders.reference_vectors(root / name / "model", TEXTS, normalize_embeddings=True)
    found = embedders.embed(root / f"{name}.gguf", TEXTS, *ON_REF)
    np.testing.assert_allclose(found, expected, atol=1e-5)


def scores(root, name):
    return embedders.scores_of(embedders.rerank(root / f"{name}.gguf", QUERY, TEXTS, *ON_REF))


def test_robertas_classifier(root):
    expected = embedders.reference_scores(root / "roberta-reranker", QUERY, TEXTS)
    np.testing.assert_allclose(scores(root, "roberta-reranker"), expected, atol=1e-5)


def test_qwens_reranker_answers_its_question(root):
    keys = gguf_files.read(root / "qwen3-reranker.gguf").keys
    tokenizer = AutoTokenizer.from_pretrained(root / "qwen3-reranker")
    model, expected = oracle.load(root / "qwen3-reranker"), []
    for text in TEXTS:
        question = keys["tokenizer.chat_template.rerank"].format(query=QUERY, document=text)
        answers = np.exp(oracle.logprobs(model, tokenizer.encode(question))[-1])
        yes, no = answers[tokenizer.convert_tokens_to_ids(["yes", "no"])]
        expected.append(yes / (yes + no))
    np.testing.assert_allclose(scores(root, "qwen3-reranker"), expected, atol=1e-5)


def test_berts_reranker_is_refused_since_the_converter_drops_a_layer(root):
    result = penstock("rerank", root / "bert-reranker.gguf", "-q", QUERY, "-d", "a")
    assert_refused(result, "pooler", "safetensors")


def test_quantize_tells_of_what_an_embedding_model_would_lose(root, tmp_path):
    result = penstock("quantize", "-m", root / "bert-mean/model", "-o", tmp_path / "bert")
    assert_refused(result, "only embeds or reranks")
    decoder = shutil.copytree(root / "qwen3-last/model", tmp_path / "decoder")
    edit_config(decoder, tie_word_embeddings=True)
    result = penstock("quantize", "-m", decoder, "-o", tmp_path / "copy")
    assert result.returncode == 0 and b"its pooling" in result.stderr, result.stderr


# ---- Types that differ from tensor to tensor ----


def like_q4_k_m(name):
    """Shared experts get more bits, as in most published files."""
    if "shexp" in name:
        return [Type.Q8_0]
    if any(part in name for part in ("attn_v", "ffn_down", "token_embd", "output.weight")):
        return [Type.Q6_K, Type.Q8_0]
    return [Type.Q4_K, Type.Q5_0]


def at_random(name):
    kinds = gguf_files.BLOCKS + gguf_files.FLOATS
    order = np.random.default_rng(zlib.crc32(name.encode())).permutation(len(kinds))
    return [kinds[i] for i in order]


@pytest.mark.parametrize("name", OF_FLOATS + [f"{name}-joined" for name in JOINED])
def test_any_mix_of_types_keeps_every_value(root, name, tmp_path):
    model = gguf_files.retyped(
        gguf_files.read(root / f"{name}.gguf"), lambda t: at_random(name + t)
    )
    gguf_models.assert_values_kept(model.write(tmp_path / "mixed.gguf"), model, IDS[:8])


@pytest.mark.parametrize("name", OF_FLOATS)
def test_a_usual_mix_is_not_widened(root, name, tmp_path):
    """A K-quant's factors take a byte each in memory, and 6 bits in the file."""
    model = gguf_files.retyped(gguf_files.read(root / f"{name}.gguf"), like_q4_k_m)
    path = model.write(tmp_path / "mixed.gguf")
    assert plan(path)["weight_bytes"] < 1.03 * path.stat().st_size
    gguf_models.assert_values_kept(path, model, IDS[:8])


@pytest.mark.parametrize("name", ["gpt2", "granite", "qwen3_next", "qwen3_5", "qwen3_5_moe-joined"])
def test_two_ranks_read_their_shares(root, name, tmp_path):
    """Qwen3.5's heads are reordered, so a rank's columns lie in several places."""
    model = gguf_files.retyped(gguf_files.read(root / f"{name}.gguf"), lambda _: [Type.Q5_1])
    path = model.write(tmp_path / "blocks.gguf")
    np.testing.assert_allclose(
        logits(path, IDS[:8], ranks=2), logits(path, IDS[:8]), atol=TOLERANCE
    )


# ---- Metadata that doesn't fit the tensors ----


def wrong_values(stored):
    if stored.dtype.kind == "f":
        return [0, -1, np.nan, np.inf, 1e30, 1e-30]
    numbers = [
        0,
        1,
        3,
        int(stored[0]) - 1,
        int(stored[0]) + 1,
        int(stored[0]) * 2,
        1024,
        2**31 - 1,
        -1,
    ]
    return np.array(numbers).astype(stored.dtype)


@pytest.mark.parametrize("name", CONFIGS)
def test_a_wrong_number_is_refused_in_one_line_or_runs(root, name, tmp_path):
    path, chance = shutil.copy(root / f"{name}.gguf", tmp_path), random.Random(name)
    fields = gguf.GGUFReader(path, "r+").fields.values()
    numbers = [
        field.parts[field.data[0]]
        for field in fields
        if not field.name.startswith(("general.", "tokenizer.", "GGUF."))
        and field.types[-1] != gguf.GGUFValueType.STRING
    ]
    changes = [(stored, value) for stored in numbers for value in wrong_values(stored)]
    n_refused = 0
    for stored, value in chance.sample(changes, 16):
        original, stored[0] = stored[0], value
        result = run_logits(path, [1], device="ref")
        assert result.returncode == 0 or (result.returncode, result.stderr.count(b"\n")) == (1, 1)
        n_refused += result.returncode
        stored[0] = original
    assert n_refused > 0


@pytest.mark.parametrize("name", ["granite", "nemotron", "gpt_oss", "qwen3_next"])
def test_a_missing_tensor_is_named_as_the_file_would_have_it(root, name, tmp_path):
    model = gguf_files.read(root / f"{name}.gguf")
    for missing in (key for key in model.tensors if key.startswith("blk.1.ffn_up")):
        result = run_plan(model.changed(tensors={missing: None}).write(tmp_path / "a.gguf"))
        assert result.returncode == 1 and f"tensor {missing} is missing" in result.stderr


# ---- Earlier converters' files ----


def test_mixtral_as_first_written_has_a_tensor_for_each_expert(root, tmp_path):
    model, changes = gguf_files.read(root / "mixtral.gguf"), {}
    for name in (name for name in model.tensors if "_exps" in name):
        matrices = enumerate(map(gguf_files.Tensor, model.tensors[name].data))
        changes |= {name: None} | {name.replace("_exps", f".{i}"): one for i, one in matrices}
    path = model.changed(tensors=changes).write(tmp_path / "a.gguf")
    np.testing.assert_array_equal(logits(path, IDS), logits(root / "mixtral.gguf", IDS))


def test_deepseek_as_first_written_has_one_matrix_for_keys_and_values(root, tmp_path):
    model, tensors = gguf_files.read(root / "deepseek_v3.gguf"), {}
    for name, values in load_file(root / "deepseek_v3/model.safetensors").items():
        if "kv_b_proj" in name:
            start = f"blk.{name.split('.')[2]}.attn_"
            tensors |= {f"{start}kv_b.weight": gguf_files.Tensor(values)}
            tensors |= {f"{start}k_b.weight": None, f"{start}v_b.weight": None}
    keys = {"deepseek2.attention.head_count_kv": 3}
    for key in ("deepseek2.attention.key_length", "deepseek2.attention.value_length"):
        keys |= {key: model.keys[f"{key}_mla"], f"{key}_mla": None}
    path = model.changed(keys, tensors).write(tmp_path / "a.gguf")
    np.testing.assert_array_equal(logits(path, IDS), logits(root / "deepseek_v3.gguf", IDS))
