"""A GGUF file's tokenizer, templates and defaults, against llama.cpp and the original libraries."""

import functools
import io
import json
import os
import random
from pathlib import Path

import gguf
import llama_cpp
import pytest
import sentencepiece
from gguf import TokenType
from huggingface_hub import hf_hub_download
from rendering import render_all
from sentencepiece import sentencepiece_model_pb2
from test_tokenizer import ask, check_ids, chunks, encode, save
from tokenizer_pipelines import (
    CODE,
    CONTRACTION,
    DEEPSEEK_PATTERNS,
    PROSE,
    byte_level,
    cased_pattern,
    llama3_pattern,
    random_texts,
)
from tokenizers import Tokenizer, models

TEXTS = ["", " ", "  a  b ", PROSE, CODE, *random_texts(200)]


def write(path, keys):
    """A file without tensors. A key without a dot is under tokenizer.ggml; None leaves it out."""
    writer = gguf.GGUFWriter(path, "llama")
    for key, value in keys.items():
        if value is not None:
            name = key if key.startswith(("general.", "tokenizer.")) else f"tokenizer.ggml.{key}"
            is_list = isinstance(value, list | bytes)
            kind = gguf.GGUFValueType.ARRAY if is_list else gguf.GGUFValueType.get_type(value)
            writer.add_key_value(name, value, kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    return {"load": str(path)}


def vocabulary_keys(tokenizer):
    tokens = [tokenizer.id_to_token(id) for id in range(tokenizer.get_vocab_size())]
    types = [TokenType.NORMAL] * len(tokens)
    for id, token in tokenizer.get_added_tokens_decoder().items():
        types[id] = TokenType.CONTROL if token.special else TokenType.USER_DEFINED
    return {"tokens": tokens, "token_type": [int(kind) for kind in types]}


def bpe_keys(tokenizer, pre):
    merges = [" ".join(pair) for pair in json.loads(tokenizer.to_str())["model"]["merges"]]
    return vocabulary_keys(tokenizer) | {"model": "gpt2", "pre": pre, "merges": merges}


def published(repository):
    tokenizer = Tokenizer.from_file(hf_hub_download(repository, "tokenizer.json"))
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return tokenizer


# ---- llama.cpp's own cases ----

VOCABULARIES = "bert-bge command-r deepseek-coder deepseek-llm falcon gpt-2 llama-bpe llama-spm"
VOCABULARIES += " mpt phi-3 qwen2 qwen35 refact starcoder"


@pytest.mark.parametrize("name", VOCABULARIES.split())
def test_published_vocabulary(name):
    path = llama_cpp.folder("source") / f"models/ggml-vocab-{name}.gguf"
    texts = Path(f"{path}.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")[:-1]
    lines = Path(f"{path}.out").read_text().splitlines()
    assert len(texts) > 40
    replies = ask([{"load": str(path)}, *map(encode, texts)])[1:]
    assert replies == [list(map(int, line.split())) for line in lines]


# ---- Byte-level BPE ----

QWEN35 = llama3_pattern(r"\p{N}").replace(r"\p{L}+", r"[\p{L}\p{M}]+")
SPLITTINGS = {
    "llama-bpe": ([llama3_pattern(r"\p{N}{1,3}")], True),
    "glm4": ([llama3_pattern(r"\p{N}{1,3}")], True),
    "dbrx": ([llama3_pattern(r"\p{N}{1,3}")], False),
    "qwen2": ([llama3_pattern(r"\p{N}")], False),
    "qwen35": ([QWEN35.replace(r"[^\s\p{L}", r"[^\s\p{L}\p{M}")], False),
    "gpt-4o": ([cased_pattern(CONTRACTION + "?", r"\p{N}{1,3}")], False),
    "tekken": ([cased_pattern("", r"\p{N}")], True),
    "deepseek-v3": (DEEPSEEK_PATTERNS, False),
}


@pytest.mark.parametrize("pre", SPLITTINGS)
def test_named_splitting(pre, tmp_path):
    patterns, ignore_merges = SPLITTINGS[pre]
    # Merges that were learned across words show every cut, and some tokens have no merge.
    file = json.loads(byte_level(r"[^\n]{1,12}", ignore_merges=True).to_str())
    file["pre_tokenizer"] = json.loads(byte_level(*patterns).to_str())["pre_tokenizer"]
    file["model"]["ignore_merges"] = ignore_merges
    file["added_tokens"], file["post_processor"] = [], None
    oracle = Tokenizer.from_str(json.dumps(file))
    oracle.add_special_tokens(["<|im_end|>"])
    oracle.add_tokens(["<think>", "\n\n"])
    texts = TEXTS + random_texts(50, ["<|im_end|>", "<think>"])
    # To llama.cpp, only ASCII letters have a case.
    texts = [text.replace("'ſ", "") for text in texts]
    if pre in ("gpt-4o", "tekken"):
        texts = [
            "".join(c for c in text if c.isascii() or c.lower() == c.upper()) for text in texts
        ]
    check_ids(write(tmp_path / "a.gguf", bpe_keys(oracle, pre)), oracle, texts)


@pytest.mark.parametrize(
    ("repository", "pre"),
    [("HuggingFaceTB/SmolLM2-135M-Instruct", "smollm"), ("openai-community/gpt2", "gpt-2")],
)
def test_published_bpe(repository, pre, tmp_path):
    oracle = published(repository)
    load = write(tmp_path / "a.gguf", bpe_keys(oracle, pre))
    check_ids(load, oracle, TEXTS)
    rng = random.Random(1)
    id_lists = [rng.choices(range(limit), k=8) for limit in [300, 49152] * 50]
    replies = ask([load, *({"decode": ids, "skip_special": True} for ids in id_lists)])[1:]
    assert ["".join(chunks(reply)) for reply in replies] == oracle.decode_batch(id_lists)


# ---- SentencePiece ----


@functools.cache
def sentencepiece_bpe(prefix, byte_fallback):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([*PROSE.splitlines(), *CODE.splitlines()]),
        model_writer=model,
        model_type="bpe",
        vocab_size=900,
        byte_fallback=byte_fallback,
        add_dummy_prefix=prefix,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        allow_whitespace_only_pieces=True,
        minloglevel=2,
        num_threads=1,
    )
    return model.getvalue()


def sentencepiece_keys(serialized, model):
    proto = sentencepiece_model_pb2.ModelProto.FromString(serialized)
    return {
        "model": model,
        "tokens": [piece.piece for piece in proto.pieces],
        "scores": [piece.score for piece in proto.pieces],
        "token_type": [piece.type for piece in proto.pieces],
        "unknown_token_id": proto.trainer_spec.unk_id,
        "add_space_prefix": proto.normalizer_spec.add_dummy_prefix,
        "remove_extra_whitespaces": proto.normalizer_spec.remove_extra_whitespaces,
        "precompiled_charsmap": proto.normalizer_spec.precompiled_charsmap or None,
    }


@pytest.mark.parametrize(("prefix", "tied"), [(True, False), (False, False), (True, True)])
def test_sentencepiece_bpe(prefix, tied, tmp_path):
    proto = sentencepiece_model_pb2.ModelProto.FromString(sentencepiece_bpe(prefix, True))
    for id, piece in enumerate(proto.pieces if tied else []):
        piece.score = [-7.0, 0.0, -1.5, 2.0, 3.0][id % 5]
    oracle = sentencepiece.SentencePieceProcessor(model_proto=proto.SerializeToString())
    load = write(tmp_path / "a.gguf", sentencepiece_keys(proto.SerializeToString(), "llama"))
    id_lists = oracle.encode(TEXTS, add_bos=True)
    assert ask([load, *(encode(text, True) for text in TEXTS)])[1:] == id_lists
    replies = ask([load, *({"decode": ids, "skip_special": True} for ids in id_lists)])[1:]
    assert ["".join(chunks(reply)) for reply in replies] == oracle.decode(id_lists)

    # Each stretch between special tokens is a text of its own.
    byte, word = oracle.piece_to_id("<0xE2>"), oracle.piece_to_id("▁the")
    assert ask([load, encode("a</s>b"), {"bytes": byte}, {"bytes": word}])[1:] == [
        [*oracle.encode("a"), 2, *oracle.encode("b")],
        "e2",
        b" the".hex(),
    ]


def test_character_without_bytes_is_unknown(tmp_path):
    serialized = sentencepiece_bpe(True, False)
    oracle = sentencepiece.SentencePieceProcessor(model_proto=serialized)
    load = write(tmp_path / "a.gguf", sentencepiece_keys(serialized, "llama"))
    assert 0 in oracle.encode("a🦀a")
    assert ask([load, encode("a🦀a")])[1] == oracle.encode("a🦀a")


def test_unigram(tmp_path):
    serialized = Path(hf_hub_download("google-t5/t5-small", "spiece.model")).read_bytes()
    oracle = sentencepiece.SentencePieceProcessor(model_proto=serialized)
    load = write(tmp_path / "a.gguf", sentencepiece_keys(serialized, "t5"))
    texts = [text for text in TEXTS if text != CODE]  # whose long sums differ in float32
    replies = ask([load, *(encode(text, True) for text in texts)])[1:]
    for text, reply in zip(texts, replies, strict=True):
        assert reply == oracle.encode(text, add_eos=True), ascii(text)


# ---- WordPiece, and pairs ----


@pytest.mark.parametrize(
    ("repository", "lowercase"),
    [("sentence-transformers/all-MiniLM-L6-v2", None), ("google-bert/bert-base-cased", False)],
)
def test_wordpiece(repository, lowercase, tmp_path):
    oracle = published(repository)
    keys = vocabulary_keys(oracle) | {"model": "bert", "normalizer.lowercase": lowercase}
    keys["tokens"] = [
        token if kind == TokenType.CONTROL else token[2:] if token[:2] == "##" else "▁" + token
        for token, kind in zip(keys["tokens"], keys["token_type"], strict=True)
    ]
    load = write(tmp_path / "a.gguf", keys)
    check_ids(load, oracle, [*TEXTS, "a[MASK]b " + "x" * 101])
    pair = oracle.encode("Who's there?", PROSE)
    request = {"segments": b"Who's there?".hex(), "second": PROSE.encode().hex()}
    _, segments, decoded = ask([load, request, {"decode": pair.ids}])
    assert segments == [pair.ids, pair.type_ids.count(0), 0]
    assert "".join(chunks(decoded)) == oracle.decode(pair.ids, skip_special_tokens=False)


LETTERS = {"model": "gpt2", "pre": "qwen2", "merges": ["a b"], "bos_token_id": 3, "eos_token_id": 4}


def letters(*added, **keys):
    """a, b, ab, <s> and <E>, and then the (token, type) pairs in `added`."""
    tokens = [("a", 1), ("b", 1), ("ab", 1), ("<s>", 3), ("<E>", 3), *added]
    spellings, types = map(list, zip(*tokens, strict=True))
    return LETTERS | {"tokens": spellings, "token_type": [int(kind) for kind in types]} | keys


@pytest.mark.parametrize(
    ("keys", "single", "pair"),
    [
        ({}, [0], [0, 1]),
        ({"pre": "llama-bpe"}, [3, 0], [3, 0, 1]),
        ({"pre": "llama-bpe", "add_bos_token": False}, [0], [0, 1]),
        ({"add_eos_token": True}, [0, 4], [0, 4, 1, 4]),
        (
            {f"add_{kind}_token": True for kind in ("bos", "eos", "sep")},
            [3, 0, 4],
            [3, 0, 4, 4, 1, 4],
        ),
    ],
)
def test_tokens_around_texts(keys, single, pair, tmp_path):
    load = write(tmp_path / "a.gguf", letters(seperator_token_id=4, **keys))
    replies = ask([load, encode("a", True), {"segments": "61", "second": "62"}])
    assert replies[1:] == [single, [pair, len(pair), 0]]


def test_token_types(tmp_path):
    added = [
        ("é", TokenType.USER_DEFINED),
        ("[PAD6]", TokenType.UNUSED),
        ("<?>", TokenType.UNKNOWN),
    ]
    load = write(tmp_path / "a.gguf", letters(*added))
    ids = [3, 2, 5, 6, 7]
    requests = [{"decode": ids}, {"decode": ids, "skip_special": True}]
    _, encoded, whole, plain, grammar = ask([load, encode("<s>abé<?>"), *requests, {"bytes": 5}])
    assert encoded == [3, 2, 5, 7]
    assert ("".join(chunks(whole)), "".join(chunks(plain))) == ("<s>abé<?>", "abé")
    assert bytes.fromhex(grammar).decode() == "é"  # and not the byte that it stands for in a token


def test_phi3_takes_the_space_after_a_marker(tmp_path):
    added = [("Ġ", 1), ("<|end|>", 3)]
    for name, ids in [("Phi3", [3, 5, 0, 6, 0]), ("Other", [3, 5, 0, 6, 5, 0])]:
        load = write(tmp_path / "a.gguf", letters(*added, **{"general.name": name}))
        assert ask([load, encode("<s> a<|end|> a")])[1] == ids


def test_a_long_name_is_not_searched_for_each_marker(tmp_path):
    markers = [(f"<{i}>", 3) for i in range(5000)]
    load = write(tmp_path / "a.gguf", letters(*markers, **{"general.name": "p" * (4 << 20)}))
    start = os.times().children_user
    assert ask([load, encode("<0>")])[1] == [5]
    assert os.times().children_user - start < 5


# ---- Defaults ----


def defaults_of(load):
    return ask([load, {"defaults": load["load"]}])[1]


HARMONY = ["<|end|>", "<|channel|>", "<|return|>", "<|call|>"]


@pytest.mark.parametrize(
    ("added", "keys", "stops"),
    [
        ([("<x>", 3), ("<y>", 3), ("<z>", 3)], {"eot_token_id": 5, "eom_token_id": 7}, {5, 7}),
        ([("<|im_start|>", 3), ("<|im_end|>", 3), ("<|endoftext|>", 3)], {}, {6, 7}),
        ([("<|end|>", 4), ("</s>", 3)], {"eot_token_id": 2**31 - 1}, {5, 6}),
        ([("<end_of_turn>", 1), ("</s>", 4)], {}, {5}),
        ([(token, 3) for token in HARMONY], {"eot_token_id": 5}, {7, 8}),
    ],
)
def test_stop_tokens(added, keys, stops, tmp_path):
    load = write(tmp_path / "a.gguf", letters(*added, **keys))
    assert set(defaults_of(load)["stop_ids"]) == {4} | stops
    assert ask([load, encode(added[0][0])])[1] == [5]


def test_sampling_defaults(tmp_path):
    values = {"temp": 0.6, "top_k": 20, "top_p": 0.9, "min_p": 0.01, "penalty_repeat": 1.1}
    values |= {"penalty_last_n": 99, "xtc_probability": 0.25, "xtc_threshold": 0.2}
    keys = {f"general.sampling.{key}": value for key, value in values.items()}
    load = write(tmp_path / "a.gguf", letters(suppress_tokens=[0, 1, 99], **keys))
    assert defaults_of(load) == values | {"stop_ids": [4], "n_banned": 2}
    load = write(tmp_path / "a.gguf", letters(**{"general.sampling.top_p": 7.0}))
    assert "a.gguf: general.sampling.top_p: " in defaults_of(load)["error"]


def test_suppressed_tokens_may_be_many(tmp_path):
    path = tmp_path / "a.gguf"

    def defaults(ids):
        return defaults_of(write(path, letters(suppress_tokens=ids)))

    assert defaults([*range(2000, 2, -1), -1])["n_banned"] == 2
    for wrong in (3, ["a"], [1.5]):
        assert "a.gguf: tokenizer.ggml.suppress_tokens must be a list" in defaults(wrong)["error"]

    # The list ends the file. The writer would take seconds over so many items.
    load, count = write(path, letters(suppress_tokens=b"\0")), 2**22 + 1
    path.write_bytes(path.read_bytes()[:-9] + count.to_bytes(8, "little") + bytes(count))
    assert "suppress_tokens lists more than 4194304 ids" in defaults_of(load)["error"]


def test_stop_tokens_of_checkpoints(tmp_path):
    tokenizer = Tokenizer(models.BPE({"a": 0, "b": 1}, []))
    load = save(tmp_path, tokenizer)
    (tmp_path / "config.json").write_text(
        '{"eos_token_id": 0, "text_config": {"eos_token_id": [1]}}'
    )
    assert defaults_of(load)["stop_ids"] == [0, 1]
    tokenizer.add_special_tokens(HARMONY)
    (tmp_path / "config.json").write_text('{"eos_token_id": [2, 4]}')
    assert defaults_of(save(tmp_path, tokenizer))["stop_ids"] == [4, 5]


# ---- Templates ----


def rendered(path, **variables):
    variables = {"messages": [{"role": "user", "content": "hi"}], **variables}
    return render_all([{"folder": str(path), "variables": variables}])[0]


def test_named_templates(tmp_path):
    path = tmp_path / "a.gguf"
    write(path, letters())
    assert rendered(path) == {}
    templates = {
        "tokenizer.chat_template": "{{ bos_token + messages[0].content + eos_token }}",
        "tokenizer.chat_template.tool_use": "{{ tools | length }} tools",
        "tokenizer.chat_template.rag": "never",
    }
    write(path, letters(**templates))
    assert rendered(path) == {"text": "<s>hi<E>"}
    assert rendered(path, tools=[{}, {}]) == {"text": "2 tools"}
    write(path, letters(bos_token_id=None, **templates))
    assert rendered(path) == {"text": "hi<E>"}
    write(path, letters(add_bos_token=True, **templates))  # comes once, whoever writes it
    assert rendered(path) == {"text": "<s>hi<E>"}
    assert rendered(path, tools=[{}]) == {"text": "<s>1 tools"}


def test_template_of_a_processor(tmp_path):
    (tmp_path / "chat_template.json").write_text('{"chat_template": "{{ bos_token }} processor"}')
    (tmp_path / "tokenizer_config.json").write_text('{"bos_token": "<s>"}')
    assert rendered(tmp_path) == {"text": "<s> processor"}
    (tmp_path / "tokenizer_config.json").write_text('{"chat_template": "tokenizer"}')
    assert rendered(tmp_path) == {"text": "tokenizer"}


# ---- Faults ----

REFUSALS = [
    ({"model": "rwkv"}, 'tokenizer.ggml.model is "rwkv", but only'),
    ({"model": None}, "tokenizer.ggml.model is missing"),
    ({"pre": "novel"}, 'tokenizer.ggml.pre is "novel", but that is not implemented'),
    ({"pre": "qwen2 deepseek-r1-qwen"}, "but that is not implemented"),
    ({"tokens": None}, "tokenizer.ggml.tokens is missing"),
    ({"tokens": [1, 2]}, "tokenizer.ggml.tokens"),
    ({"tokens": [b"a", b"b", b"ab", b"\xff", b"c"]}, "token 3: it is not valid UTF-8"),
    ({"token_type": [1, 1]}, "token_type has 2 items for 5 tokens"),
    ({"token_type": [5] * 5}, "every token is empty or unused"),
    ({"merges": None}, "tokenizer.ggml.merges is missing"),
    ({"merges": ["a b", "ab"]}, "merge 2: it is not two tokens"),
    ({"merges": ["b a"]}, 'merge 1: "ba" is not in the vocabulary'),
    ({"add_bos_token": True, "bos_token_id": 5}, "the file gives that token no valid id"),
    ({"model": "llama", "scores": [0.0]}, "scores has 1 items for 5 tokens"),
    ({"model": "llama", "scores": [float("nan")] * 5}, "token 0: its score is no number"),
    ({"model": "t5", "precompiled_charsmap": b"\xff" * 8}, "the character map is cut short"),
]


@pytest.mark.parametrize(("keys", "message"), REFUSALS, ids=[row[1] for row in REFUSALS])
def test_refusal_names_the_cause(keys, message, tmp_path):
    error = ask([write(tmp_path / "a.gguf", letters(**keys))])[0]["error"]
    assert error.startswith(f"{tmp_path}/a.gguf: ") and message in error


@pytest.mark.parametrize("model", ["gpt2", "llama", "bert", "t5"])
def test_damaged_file_loads_or_is_refused(model, tmp_path):
    rng = random.Random(7)
    keys = {"scores": [-1.0] * 7, "precompiled_charsmap": b"\x10\0\0\0" + bytes(range(24))}
    write(tmp_path / "whole.gguf", letters(("▁a", 1), ("<0x41>", 6), model=model, **keys))
    whole = (tmp_path / "whole.gguf").read_bytes()
    requests = []
    for i in range(300):
        damaged = bytearray(whole)
        damaged[rng.randrange(len(whole))] = rng.choice([0, 1, 5, 32, 0x7F, 0xFF])
        path = tmp_path / f"{i}.gguf"
        path.write_bytes(damaged)
        requests += [{"load": str(path)}, encode(" aA<s> 🦀ab", True), {"decode": [*range(-1, 9)]}]
    replies = ask(requests)
    assert 0 < sum(isinstance(loaded, int) for loaded in replies[::3]) < 300
    for loaded, decoded in zip(replies[::3], replies[2::3], strict=True):
        assert (
            len(chunks(decoded)) == 11 if isinstance(loaded, int) else ".gguf: " in loaded["error"]
        )
