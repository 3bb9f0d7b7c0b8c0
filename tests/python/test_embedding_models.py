"""Embedding models and rerankers against sentence-transformers, and what their files may say."""

import json
import shutil

import numpy as np
import pytest
from checkpoints import edit_config
from commands import assert_refused, penstock, penstock_json, trained, variant
from embedders import (
    LIMIT,
    POSITIONS,
    QUERY,
    TEXTS,
    WIDTH,
    cosines,
    embed,
    reference_scores,
    reference_vectors,
    rerank,
    scores_of,
    write_embedder,
    write_reranker,
    write_transformer,
)
from safetensors.numpy import load_file, save_file

STORY = "The ferry left at dawn, and by noon the islands had sunk behind a bank of grey cloud. "
REAL_TEXTS = [
    "Berlin had a population of 3,520,031 registered inhabitants.",
    "Berlin is well known for its museums.",
    "Ça coûte très cher à Zürich, naïve señor; İstanbul ÅNGSTRÖM",
    "柏林有多少人口？東京は日本の首都です。서울",
    "tabs\tand\nnew lines, a soft\u00adhyphen, 😀 and [SEP] inside",
    "x",
    STORY * 30 + "About 3.5 million people live in Berlin.",  # over 512 tokens
]
# Keys and values are float16, which is 5e-4 of each.
TOLERANCE = 2e-3


def assert_close(found, expected):
    assert found.shape == expected.shape
    assert np.abs(found - expected).max() <= TOLERANCE * np.abs(expected).max()


@pytest.fixture
def copy(tiny_embedder, tmp_path):
    return shutil.copytree(tiny_embedder, tmp_path / "model")


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_minilm_matches_sentence_transformers_and_has_the_same_bits_alone():
    model = trained("sentence-transformers/all-MiniLM-L6-v2")
    vectors = embed(model, REAL_TEXTS, "--no-normalize")
    expected = reference_vectors(model, REAL_TEXTS)
    assert cosines(vectors, expected).min() > 0.9999
    assert_close(vectors, expected)
    assert np.array_equal(embed(model, REAL_TEXTS, "--no-normalize", "--parallel", 1), vectors)


def test_the_ms_marco_cross_encoder_matches_sentence_transformers():
    model = trained("cross-encoder/ms-marco-MiniLM-L6-v2")
    query = "How many people live in Berlin?"
    reply = rerank(model, query, REAL_TEXTS)
    expected = reference_scores(model, query, REAL_TEXTS)
    assert [result["index"] for result in reply["results"]] == np.argsort(-expected).tolist()
    assert_close(scores_of(reply), expected)


@pytest.mark.parametrize(
    "family, pooling",
    [
        ("bert", "cls"),
        ("roberta", "mean"),
        ("xlm-roberta", "cls"),
        ("camembert", "lasttoken"),
        ("qwen3", "lasttoken"),
        ("mistral", "lasttoken"),
        ("qwen3", "mean"),
    ],
)
def test_tiny_embedders_match_sentence_transformers(tmp_path, family, pooling):
    model = write_embedder(tmp_path, family, pooling)
    vectors = embed(model, TEXTS, "--no-normalize")
    assert_close(vectors, reference_vectors(model, TEXTS))
    apart = embed(model, TEXTS[::-1], "--no-normalize", "--parallel", 1, "--step-tokens", 7)
    assert np.array_equal(apart[::-1], vectors)


@pytest.mark.parametrize("family", ["bert", "xlm-roberta", "qwen3"])
def test_tiny_rerankers_match_sentence_transformers(tmp_path, family):
    model = write_reranker(tmp_path, family)
    for query in [QUERY, "Which of them is the long one? " * 3]:  # that one is cut too
        assert_close(scores_of(rerank(model, query, TEXTS)), reference_scores(model, query, TEXTS))


def test_a_reranker_that_answers_a_question_keeps_the_questions_end(tmp_path):
    import torch
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    model = write_reranker(tmp_path, "qwen3", labels=2)
    question = "Q: {query} D: {document} Yes?"
    edit_config(model, rerank_template=question)  # which a GGUF file gives
    tokenizer = AutoTokenizer.from_pretrained(model)
    reference, expected = AutoModelForSequenceClassification.from_pretrained(model), []
    for text in TEXTS:
        ids = tokenizer.encode(
            question.format(query=QUERY, document=text), add_special_tokens=False
        )
        ids = ids[:-4][: LIMIT - 4] + ids[-4:]
        expected.append(reference(torch.tensor([ids])).logits.softmax(-1)[0, 0].item())
    assert_close(scores_of(rerank(model, QUERY, TEXTS)), np.array(expected))
    assert_refused(penstock("rerank", model, "-q", "x", "-d", "y", "-c", 4), "no room")


@pytest.mark.shows_effect("prompt-name")
def test_layers_prompts_case_and_size_are_the_checkpoints(tmp_path):
    import torch
    from sentence_transformers.sentence_transformer.modules import Dense, Normalize

    torch.manual_seed(0)
    plain = Dense(40, 24, bias=False, activation_function=torch.nn.Identity())
    model = write_embedder(
        tmp_path,
        after=[Dense(WIDTH, 40), plain, Normalize()],
        transformer={"do_lower_case": True, "max_seq_length": 30},
        prompts={"query": "Find: ", "passage": "Text: "},
        default_prompt_name="passage",
        truncate_dim=20,
    )
    edit(model / "sentence_bert_config.json", do_lower_case=True)
    shutil.copy(tmp_path / "base/tokenizer.json", model)  # which keeps case, as in older releases
    assert_close(embed(model, TEXTS, "--no-normalize"), reference_vectors(model, TEXTS))
    asked = embed(model, TEXTS, "--no-normalize", "--prompt-name", "query")
    assert_close(asked, reference_vectors(model, TEXTS, prompt_name="query"))
    unknown = penstock("embed", model, "-p", "x", "--prompt-name", "querry")
    assert_refused(unknown, '"querry"', "passage, query")


def test_a_bare_encoder_with_the_first_releases_names_pools_by_the_mean(tmp_path):
    model = write_transformer(tmp_path, "bert", "AutoModelForPreTraining")
    expected = reference_vectors(model, TEXTS)
    tensors = {
        name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): tensor
        for name, tensor in load_file(model / "model.safetensors").items()
    }
    save_file(tensors, model / "model.safetensors")
    assert_close(embed(model, TEXTS, "--no-normalize"), expected)


@pytest.mark.shows_effect("pooling")
def test_the_flag_goes_over_the_checkpoints_pooling(tiny_embedder, copy):
    edit(copy / "1_Pooling/config.json", pooling_mode="cls")
    first = embed(tiny_embedder, TEXTS, "--pooling", "cls")
    assert_close(first, reference_vectors(copy, TEXTS, normalize_embeddings=True))
    assert_refused(penstock("embed", copy, "-p", "x", "--pooling", "none"), "--pooling none")
    assert_refused(
        penstock("rerank", copy, "-q", "x", "-d", "y", "--pooling", "rank"), "classifier"
    )


def test_a_decoder_that_pools_can_still_generate(tiny_model, tmp_path):
    model = variant(tiny_model, tmp_path / "model", {"config.json": {"pooling": "last"}})
    command = ["generate", "-p", "x", "-n", 3, "--seed", 1, "-m"]
    assert_refused(penstock(*command, model), "penstock embed")
    expected = penstock_json(*command, tiny_model)["ids"]
    assert penstock_json(*command, model, "--pooling", "none")["ids"] == expected
    edit_config(model, pooling={"of": "another kind"})
    assert penstock_json(*command, model)["ids"] == expected


def test_a_longer_context_goes_as_far_as_the_model_has_positions(tiny_embedder, copy):
    edit(copy / "sentence_bert_config.json", max_seq_length=100)
    longer = embed(tiny_embedder, TEXTS, "--no-normalize", "-c", 100)
    assert_close(longer, reference_vectors(copy, TEXTS))
    assert_refused(penstock("embed", copy, "-p", "x", "-c", POSITIONS + 1), str(POSITIONS))


def add_module(folder, kind, path):
    modules = json.loads((folder / "modules.json").read_text())
    module = {"path": path, "type": f"sentence_transformers.models.{kind}"}
    (folder / "modules.json").write_text(json.dumps([*modules, module]))


def edit_pooling(**changes):
    return lambda folder: edit(folder / "1_Pooling/config.json", **changes)


@pytest.mark.parametrize(
    "change, words",
    [
        (edit_pooling(pooling_mode="max"), ["1_Pooling", "max"]),
        (edit_pooling(pooling_mode=["cls", "mean"]), ["pooling_mode"]),
        (edit_pooling(pooling_mode=[None]), ["pooling_mode"]),
        (edit_pooling(pooling_mode=None, pooling_mode_weightedmean_tokens=True), ["weightedmean"]),
        (edit_pooling(include_prompt=False), ["include_prompt"]),
        (lambda folder: shutil.rmtree(folder / "1_Pooling"), ["1_Pooling/config.json"]),
        (lambda folder: add_module(folder, "LayerNorm", "2_LayerNorm"), ["module 2", "LayerNorm"]),
        (lambda folder: add_module(folder, "Dense", "2_Dense"), ["2_Dense/config.json"]),
        (lambda folder: add_module(folder, "Dense", "../2_Dense"), ["path of module 2"]),
        (lambda folder: (folder / "modules.json").write_text("{}"), ["modules.json", "list"]),
        (lambda folder: (folder / "modules.json").write_text("[3]"), ["modules.json", "module 0"]),
        (lambda folder: edit_config(folder, position_embedding_type="alibi"), ["alibi"]),
        (lambda folder: edit_config(folder, is_decoder=True), ["is_decoder"]),
    ],
)
def test_what_is_not_implemented_or_is_broken_is_named(copy, change, words):
    change(copy)
    assert_refused(penstock("embed", copy, "-p", "x", "--prompt-name", "query"), *words)


def test_a_classifier_with_several_labels_only_embeds(tmp_path):
    model = write_reranker(tmp_path, labels=3)
    assert_refused(penstock("rerank", model, "-q", "x", "-d", "y"), "3 labels")
    assert embed(model, ["x"], "--pooling", "cls").shape == (1, WIDTH)


def test_damaged_weights_give_an_error_and_no_vector(copy):
    tensors = load_file(copy / "model.safetensors")
    tensors["encoder.layer.1.output.dense.bias"][3] = np.nan
    save_file(tensors, copy / "model.safetensors")
    assert_refused(penstock("embed", copy, "-p", "x"), "isn't finite")
