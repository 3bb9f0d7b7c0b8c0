"""The tokenizer against the `tokenizers` library."""

import copy
import functools
import json
import random
import subprocess
import unicodedata
from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download
from paths import DRIVERS
from tokenizer_pipelines import CODE, PIPELINES, PROSE, random_texts
from tokenizers import Regex, Tokenizer, decoders, models, processors
from tokenizers import normalizers as norm
from tokenizers import pre_tokenizers as pre

PUBLISHED = [
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "openai-community/gpt2",
    "google-t5/t5-small",
    "FacebookAI/xlm-roberta-base",
    "sentence-transformers/all-MiniLM-L6-v2",
    "google-bert/bert-base-cased",
    "google-bert/bert-base-multilingual-cased",
]


def ask(requests):
    """The driver's replies; see tests/drivers/tokenize.c."""
    lines = "".join(json.dumps(request) + "\n" for request in requests).encode()
    run = subprocess.run([DRIVERS / "tokenize"], input=lines, stdout=subprocess.PIPE, check=True)
    replies = [json.loads(line.decode(errors="replace")) for line in run.stdout.splitlines()]
    assert len(replies) == len(requests)
    return replies


def save(folder, file):
    """Writes tokenizer.json and returns the request that loads it."""
    if isinstance(file, Tokenizer):
        file = file.to_str()
    if isinstance(file, dict):
        file = json.dumps(file)
    folder.mkdir(exist_ok=True)
    (folder / "tokenizer.json").write_bytes(file.encode() if isinstance(file, str) else file)
    return {"load": str(folder)}


def encode(text, add_special=False):
    return {"encode": text.encode().hex(), "add_special": add_special}


def chunks(reply):
    """Fails unless every chunk is valid UTF-8."""
    return [bytes.fromhex(chunk).decode() for chunk in reply]


def check_ids(load, oracle, texts):
    replies = ask([load, *map(encode, texts)])[1:]
    for text, reply in zip(texts, replies, strict=True):
        assert reply == oracle.encode(text, add_special_tokens=False).ids, ascii(text[:200])


def check_both_ways(load, oracle):
    """Ids for prose, code and random text; then text for those ids and for random ones."""
    added = oracle.get_added_tokens_decoder()
    tokens = [token.content for token in added.values()][:20]
    texts = ["", " ", PROSE, CODE, "e\u0301 ½", *random_texts(300, tokens)]
    texts += [
        f"{lead}{token}{gap}water" for token in tokens for lead in ("", "a ") for gap in ("", " ")
    ]
    size = oracle.get_vocab_size()
    rng = random.Random(3)
    id_lists = [
        oracle.encode(text, add_special_tokens=i % 2 == 1).ids for i, text in enumerate(texts)
    ]
    cases = [(load, size), ({"find": "no such token"}, -1)]
    cases += [({"find": token}, oracle.token_to_id(token)) for token in [*tokens, "a"]]
    cases += [(encode(text, i % 2 == 1), id_lists[i]) for i, text in enumerate(texts)]

    id_lists += [ids[rng.randrange(3) : rng.randrange(30)] for ids in id_lists[:100]]
    for limit in (size + 5, 300):  # the low ids are single bytes
        id_lists += [rng.choices(range(limit), k=8) for _ in range(100)]
    for ids in id_lists:
        skip = rng.random() < 0.5
        cases.append(({"decode": ids, "skip_special": skip}, oracle.decode(ids, skip)))
    prompt = [oracle.token_to_id("a")]
    for ids in id_lists[::10]:
        rest = oracle.decode(prompt + ids, False).removeprefix("a")
        cases.append(({"decode": ids, "continues_text": True}, rest))

    replies = ask([request for request, _ in cases])
    for (request, expected), reply in zip(cases, replies, strict=True):
        assert ("".join(chunks(reply)) if "decode" in request else reply) == expected, request


@functools.cache
def trained(name):
    return PIPELINES[name]().to_str()


@pytest.mark.parametrize("repository", PUBLISHED)
def test_published_tokenizer(repository):
    path = hf_hub_download(repository, "tokenizer.json")
    oracle = Tokenizer.from_file(path)
    oracle.no_padding()
    oracle.no_truncation()
    check_both_ways({"load": str(Path(path).parent)}, oracle)


@pytest.mark.parametrize("name", PIPELINES)
def test_pipeline(name, tmp_path):
    check_both_ways(save(tmp_path, trained(name)), Tokenizer.from_str(trained(name)))


def piece_revealer(pre_tokenizer, texts):
    """A tokenizer with a token for each piece that the oracle cuts, and no other."""
    pieces = {piece for text in texts for piece, _ in pre_tokenizer.pre_tokenize_str(text)}
    vocab = {piece: id for id, piece in enumerate(["<unk>", *sorted(pieces)])}
    tokenizer = Tokenizer(models.BPE(vocab, [], unk_token="<unk>", ignore_merges=True))
    tokenizer.pre_tokenizer = pre_tokenizer
    return tokenizer


@pytest.mark.parametrize(
    "behavior",
    ["removed", "isolated", "merged_with_previous", "merged_with_next", "contiguous"],
)
def test_split_behavior(behavior, tmp_path):
    rng = random.Random(4)
    texts = ["".join(rng.choices("ab-é\n.", k=rng.randrange(9))) for _ in range(100)]
    patterns = ["-", "ab", Regex("[-é]"), Regex("-*"), Regex("^a|b$")]
    steps = [
        pre.Split(pattern, behavior, invert) for pattern in patterns for invert in (False, True)
    ]
    for step in [*steps, pre.Punctuation(behavior)]:
        oracle = piece_revealer(step, texts)
        check_ids(save(tmp_path, oracle), oracle, texts)


@pytest.mark.parametrize(
    "step", [pre.Whitespace(), pre.WhitespaceSplit(), pre.Digits(False), pre.Digits(True)], ids=str
)
def test_fixed_split(step, tmp_path):
    texts = [*random_texts(300), "a\U00011de0\U00016ff6b\U00010d40"]  # digits of Unicode 17 and 16
    oracle = piece_revealer(step, texts)
    check_ids(save(tmp_path, oracle), oracle, texts)


def test_roberta_processing_and_no_decoder(tmp_path):
    oracle = Tokenizer.from_str(trained("qwen"))
    oracle.post_processor = processors.RobertaProcessing(("</s>", 7), ("<s>", 9))
    oracle.decoder = None
    check_both_ways(save(tmp_path, oracle), oracle)


def template(pair, single="<s> $A </s>"):
    return processors.TemplateProcessing(single, pair, [("<s>", 9), ("</s>", 7)])


FRAMES = {
    "none": None,
    "bert": processors.BertProcessing(("</s>", 7), ("<s>", 9)),
    "roberta": processors.RobertaProcessing(("</s>", 7), ("<s>", 9)),
    "two types": template("<s> $A </s> $B:1 </s>:1"),
    "one type": template("<s> $A </s> </s> $B </s>"),
    "opened twice": template("<s> $A </s> <s>:1 $B:1", single="<s> $A"),
}


@pytest.mark.parametrize("name", FRAMES)
def test_pairs_and_truncation(name, tmp_path):
    oracle = Tokenizer.from_str(trained("wordpiece"))
    oracle.post_processor = FRAMES[name]
    load = save(tmp_path, oracle)
    rng = random.Random(6)
    requests, expected = [], []
    for _ in range(400):
        texts = [
            " ".join(rng.choices("abt,", k=rng.randrange(12))) for _ in rng.choice(["1", "12"])
        ]
        limit = rng.choice([0, *range(4, 24)])
        oracle.no_truncation()
        n_whole = len(oracle.encode(*texts))
        if limit:
            oracle.enable_truncation(limit, strategy="longest_first")
        cut = oracle.encode(*texts)
        assert cut.type_ids == sorted(cut.type_ids)
        expected.append([cut.ids, cut.type_ids.count(0), n_whole - len(cut)])
        hexes = (text.encode().hex() for text in texts)
        requests.append(dict(zip(["segments", "second"], hexes, strict=False), max_ids=limit))
    for request, reply, wanted in zip(requests, ask([load, *requests])[1:], expected, strict=True):
        assert reply == wanted, request


@pytest.mark.parametrize("pair", ["$B $A:1", "$A:1 $B:0", "$A $B:1 <s>:2", "$A $B </s>:1"])
def test_pair_that_cannot_be_framed(pair, tmp_path):
    oracle = Tokenizer.from_str(trained("wordpiece"))
    oracle.post_processor = template(pair)
    requests = [{"segments": "61", "second": "61"}, {"segments": "61", "max_ids": 1}]
    _, unusual, short, single = ask([save(tmp_path, oracle), *requests, {"segments": "61"}])
    assert "template for a pair of texts is not supported" in unusual["error"]
    assert "no room for the tokenizer's 2 special tokens" in short["error"]
    assert single == [oracle.encode("a").ids, 3, 0]


# The blocks in which Unicode 15 and 16 assign or change characters, among others.
CHANGING_CHARACTERS = "".join(
    chr(code)
    for first, last in [
        (0, 0x33FF),
        (0xA700, 0xABFF),
        (0xFB00, 0x11FFF),
        (0x13400, 0x13470),
        (0x143F0, 0x14400),
        (0x16100, 0x16200),
        (0x16D00, 0x17000),
        (0x18CF0, 0x18D20),
        (0x1B100, 0x1B170),
        (0x1CC00, 0x1FBFF),
        (0x2B730, 0x2B740),
        (0x2EBE0, 0x2EE60),
        (0x31340, 0x31360),
        (0x323A0, 0x323C0),
    ]
    for code in range(first, last + 1)
)


def byte_speller(normalizer):
    """A tokenizer whose ids are the bytes of the normalized text."""
    vocab = {f"<0x{byte:02X}>": byte for byte in range(256)}
    tokenizer = Tokenizer(models.BPE(vocab, [], byte_fallback=True))
    tokenizer.normalizer = normalizer
    return tokenizer


def check_normalized(folder, normalizer, text):
    reply = ask([save(folder, byte_speller(normalizer)), encode(text)])[1]
    assert bytes(reply).decode().split("\n") == normalizer.normalize_str(text).split("\n")


def test_character_classes_have_the_oracles_unicode_version(tmp_path):
    # Every member of a class becomes that class's own ASCII letter.
    classes = [rf"\p{{{name}}}" for name in "Lu Ll Lt Lm Lo Mn M N P S".split()] + [r"\s"]
    steps = [
        norm.Replace(Regex(rf"(?![\x00-\x7f]){members}"), letter + "\n")
        for members, letter in zip(classes, "abcdefghijk", strict=True)
    ]
    check_normalized(tmp_path, norm.Sequence(steps), CHANGING_CHARACTERS)


def test_bert_classes_have_the_oracles_unicode_version(tmp_path):
    edges = [0x3400, 0x4DC0, 0x4E00, 0xA000, 0xF900, 0xFB00, 0x12FF2, 0x20000, 0x2A6E0]
    edges += [0x2A700, 0x2B820, 0x2B920, 0x2CEB0, 0x2F800, 0x2FA20, 0xE0001, 0xE0100, 0xFFFFE]
    text = CHANGING_CHARACTERS + "".join(chr(code - 1) + chr(code) for code in edges)
    check_normalized(tmp_path, norm.BertNormalizer(strip_accents=True, lowercase=False), text)
    texts = ["a".join(text[at : at + 500]) for at in range(0, len(text), 500)]
    oracle = piece_revealer(pre.BertPreTokenizer(), texts)
    check_ids(save(tmp_path, oracle), oracle, texts)


@pytest.mark.parametrize("form", [norm.NFC(), norm.NFKD()], ids=str)
def test_normal_forms_have_the_oracles_unicode_version(form, tmp_path):
    # U+0334 sorts before nearly every other mark, and so shows which characters count as marks.
    lines = [
        c + "\u0334" for c in CHANGING_CHARACTERS if unicodedata.category(c) in ("Mn", "Mc", "Cn")
    ]
    lines += [CHANGING_CHARACTERS, unicodedata.normalize("NFD", CHANGING_CHARACTERS)]
    check_normalized(tmp_path, form, "\n".join(lines))


@pytest.mark.parametrize("name", ["qwen", "llama2", "unigram", "wordpiece"])
def test_long_runs(name, tmp_path):
    texts = ["water" * 4000, " " * 20000 + "x", "\n " * 5000, "a" + "\u0301\u0323" * 5000]
    check_ids(save(tmp_path, trained(name)), Tokenizer.from_str(trained(name)), texts)


def test_group_repeated_past_the_jit_stack(tmp_path):
    texts = ["ab\r\n" * 20000 + "c"]
    step = pre.Sequence([pre.Split(Regex(r"(?:a|b|\r?\n)+"), "removed")])
    oracle = piece_revealer(step, texts)
    check_ids(save(tmp_path, oracle), oracle, texts)


@pytest.mark.parametrize("name", ["qwen", "mistral"])
def test_character_that_spans_tokens(name, tmp_path):
    oracle = Tokenizer.from_str(trained(name))
    ids = oracle.encode("a🦀a", add_special_tokens=False).ids
    assert len(ids) > 3
    requests = [{"decode": ids[:n]} for n in range(len(ids) + 1)]
    replies = ask([save(tmp_path, oracle), *requests])[1:]
    for request, reply in zip(requests, replies, strict=True):
        assert "".join(chunks(reply)) == oracle.decode(request["decode"])
    whole = chunks(replies[-1])
    assert whole[-1] == ""  # nothing is left for the end
    assert "".join(whole) == "a🦀a"


def test_keys_that_differ_after_a_zero_byte(tmp_path):
    vocab = {"a": 0, "\0": 1, "b": 2, "a\0": 3, "a\0b": 4, "\0\0": 5}
    oracle = Tokenizer(models.BPE(vocab, [("a", "\0"), ("a\0", "b"), ("\0", "\0")]))
    oracle.decoder = decoders.Fuse()
    check_both_ways(save(tmp_path, oracle), oracle)


def test_file_as_other_programs_save_it(tmp_path):
    file = json.loads(trained("qwen"))
    spaced = copy.deepcopy(file)
    spaced["model"]["merges"] = [" ".join(pair) for pair in file["model"]["merges"]]
    windows = "\ufeff" + json.dumps(file, indent=2, ensure_ascii=False).replace("\n", "\r\n")
    for variant in [spaced, windows, json.dumps(file, sort_keys=True)]:
        load = save(tmp_path / "my model", variant)
        check_ids({"load": load["load"] + "/"}, Tokenizer.from_str(trained("qwen")), [PROSE])


def changed(name, path, value):
    file = node = json.loads(trained(name))
    *parents, last = path.split(".")
    for key in parents:
        node = node[key]
    node[last] = value
    return file


def split_on(expression):
    return {"type": "Split", "pattern": {"Regex": expression}, "behavior": "Isolated"}


def sequence(key, *steps):
    return {"type": "Sequence", key: list(steps)}


TENFOLD = {"type": "Replace", "pattern": {"String": "a"}, "content": "a" * 10}
LONG_FRAME = {
    "type": "TemplateProcessing",
    "single": [{"SpecialToken": {"id": "s"}}, {"Sequence": {"id": "A"}}],
    "special_tokens": {"s": {"ids": [1] * 1025}},
}
REFUSALS = [
    ("normalizer", {"type": "Nmt"}, "normalizer: Nmt: this type is not"),
    ("pre_tokenizer", {"type": "UnicodeScripts"}, "pre_tokenizer: UnicodeScripts: this type"),
    ("post_processor", {"type": "Novel"}, "post_processor: Novel: this type is not supported"),
    ("decoder", {"type": "CTC"}, "decoder: CTC: this type is not supported"),
    ("model.type", "WordLevel", '"WordLevel" is not supported'),
    ("model.type", "Unigram", "wrong form"),
    ("model.dropout", 0.1, '"dropout" is not supported'),
    ("model.end_of_word_suffix", "</w>", '"end_of_word_suffix" is not supported'),
    ("model.fuse_unk", "yes", '"fuse_unk" must be true or false'),
    ("model.vocab", {}, '"vocab" is missing or empty'),
    ("model.vocab.new", 2_000_000_000, "token id 2000000000 is outside"),
    ("model.vocab.new", -1, "token id -1 is outside"),
    ("model.vocab.new", 1.5, "expected a token id"),
    ("model.vocab.new", 0, "two tokens have the id 0"),
    ("model.merges", [["a", "🦀"]], 'merge 1: "🦀" is not in the vocabulary'),
    ("model.merges", ["a b c"], "expected a merge of two tokens"),
    ("added_tokens", [{"id": 1}], 'added_tokens[0]: "content" must be a string'),
    ("pre_tokenizer", split_on("(a"), "invalid pattern"),
    ("pre_tokenizer", split_on(r"\w+"), r'"\w" at byte 0 is not supported'),
    ("pre_tokenizer", split_on(r"[\p{L}&&[^a]]"), '"&&" at byte 6 is not supported'),
    ("pre_tokenizer", split_on(r"a|\p{Han}"), r'"\p" at byte 2 is not supported'),
    ("pre_tokenizer", split_on(r"\p{N}{1,3}+"), '"}+" at byte 9 is not supported'),
    ("pre_tokenizer", split_on(r"(a|aa)+\d"), "pattern fails on this text"),
    ("model.vocab." + "a" * (2**16 + 1), 99999, "longer than the limit of 65536 bytes"),
    ("post_processor", LONG_FRAME, "more special tokens than the limit of 1024"),
    ("normalizer", sequence("normalizers", *[{"type": "NFC"}] * 33), "limit of 32"),
    ("normalizer", sequence("normalizers", *[TENFOLD] * 20), "over 64 times longer"),
    ("normalizer", {"type": "Precompiled", "precompiled_charsmap": "/////w=="}, "cut short"),
    ("decoder", sequence("decoders", {"type": "Fuse"}, TENFOLD), "after Fuse"),
    ("post_processor", {"type": "BertProcessing", "cls": ["", 1], "sep": ["", 99999]}, "99999"),
]


@pytest.mark.parametrize(("path", "value", "message"), REFUSALS, ids=[row[2] for row in REFUSALS])
def test_refusal_names_the_cause(path, value, message, tmp_path):
    loaded, encoded = ask([save(tmp_path, changed("mistral", path, value)), encode("a" * 60)])
    assert message in (encoded if isinstance(loaded, int) else loaded)["error"]


def test_a_pattern_has_a_limit_of_memory(tmp_path):
    """Each repeat keeps a copy of all the groups, so this would take about 500 MB."""
    greedy = changed("mistral", "pre_tokenizer", split_on("(a|b)+|x" + "()" * 2000))
    _, short, long = ask([save(tmp_path, greedy), encode("a" * 60), encode("a" * 8000)])
    assert "error" not in short
    assert "heap limit exceeded" in long["error"]


RUN = "a" * 60000 + "b"
ONE_LETTER = {"model": {"type": "BPE", "vocab": {"a": 0}, "merges": []}}
PIECES = {"unk_token": "a", "continuing_subword_prefix": "", "max_input_chars_per_word": 10**6}
COSTLY = {
    "each match reads on": ONE_LETTER | {"pre_tokenizer": split_on("a++b|a")},
    "each attempt reads on": ONE_LETTER | {"pre_tokenizer": split_on("(?=a*+$)[0-9]")},
    "a count fails late": ONE_LETTER | {"pre_tokenizer": split_on("a{60000}|a")},
    "a group is read again": ONE_LETTER | {"pre_tokenizer": split_on(r"(a+)\1[0-9]|a")},
    "a replacement": ONE_LETTER | {"normalizer": TENFOLD | {"pattern": {"Regex": "a++b|a"}}},
    "an added token": ONE_LETTER | {"added_tokens": [{"content": RUN}]},
    "Unigram": {"model": {"type": "Unigram", "vocab": [["a", -1], [RUN, -1]]}},
    "WordPiece": {"model": {"type": "WordPiece", "vocab": {"a": 0, RUN: 1}} | PIECES},
}


@pytest.mark.parametrize("name", COSTLY)
def test_work_that_grows_faster_than_the_text_is_refused(name, tmp_path):
    _, long, short = ask([save(tmp_path, COSTLY[name]), encode("a" * 50000), encode("aaa")])
    assert "passes its limit on this text: 100000000 steps" in long["error"]
    assert "error" not in short


def test_missing_file(tmp_path):
    assert "tokenizer.json: No such file" in ask([{"load": str(tmp_path)}])[0]["error"]


def test_invalid_utf8_is_refused(tmp_path):
    faults = ["ff", "c3", "c080", "eda080", "f4908080", "e28241"]
    requests = [{"encode": "6162" + fault} for fault in faults]
    replies = ask([save(tmp_path, trained("qwen")), *requests])[1:]
    assert replies == [{"error": "the text is not valid UTF-8 at byte 2"}] * len(faults)


@pytest.mark.parametrize(
    "model",
    [models.BPE({"a": 0}, [], unk_token="?"), models.Unigram([("a", -1.0)], None, False)],
    ids=["BPE", "Unigram"],
)
def test_text_without_a_token_or_an_unknown_token(model, tmp_path):
    _, refused, accepted = ask([save(tmp_path, Tokenizer(model)), encode("ab"), encode("aa")])
    assert 'no token for "b"' in refused["error"]
    assert accepted == [0, 0]


def places(node):
    """Every (container, key) in a JSON value, but only the start of a long container."""
    keys = list(node) if isinstance(node, dict) else range(len(node))
    for key in keys[:12] if len(keys) < 20 else keys[:2]:
        yield node, key
        if isinstance(node[key], dict | list):
            yield from places(node[key])


@pytest.mark.parametrize("name", ["deepseek-v3", "llama2", "unigram", "wordpiece"])
def test_damaged_file_loads_or_is_refused(name, tmp_path):
    rng = random.Random(5)
    file = json.loads(trained(name))
    whole = trained(name).encode()
    damaged = [whole[: rng.randrange(len(whole))] for _ in range(20)]
    n_cut = len(damaged)
    for at in rng.choices(range(len(whole)), k=40):
        damaged.append(
            whole[:at] + rng.choice([b"\0", b"\xff", b'"', b"\\", b"]"]) + whole[at + 1 :]
        )
    for node, key in list(places(file)):
        kept, node[key] = node[key], rng.choice([None, -1, 2**40, 1e308, "", "\0", [], [[]], {}])
        damaged.append(json.dumps(file))
        node[key] = kept
    uses = [encode(" a<s> 🦀", True), {"decode": [-1, 0, 200, 300, 2**31 - 1]}]
    loads = [save(tmp_path / str(i), content) for i, content in enumerate(damaged)]
    replies = ask([request for load in loads for request in [load, *uses]])
    for i, (loaded, decoded) in enumerate(zip(replies[::3], replies[2::3], strict=True)):
        if isinstance(loaded, int):
            assert i >= n_cut and len(chunks(decoded)) == 6
        else:
            assert "tokenizer.json: " in loaded["error"]


@pytest.mark.parametrize(
    ("kind", "source"),
    [("GemmaTokenizer", "gemma3"), ("Qwen3_5Tokenizer", "qwen"), ("LlamaTokenizer", "llama2")],
)
def test_a_pipeline_as_transformers_builds_it(kind, source, tmp_path):
    """Gemma 3's, Qwen3.5's and Phi-3's, around a small vocabulary."""
    import transformers

    model = json.loads(PIPELINES[source]().to_str())["model"]
    built = getattr(transformers, kind)(model["vocab"], list(map(tuple, model["merges"])))
    built.add_tokens([transformers.AddedToken("<|end|>", rstrip=True, special=True), "\n\n"])
    built.save_pretrained(tmp_path)
    oracle = Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    load, texts = {"load": str(tmp_path)}, [PROSE, CODE, *random_texts(200, ["<|end|>"])]
    check_ids(load, oracle, texts)
    id_lists = [encoding.ids for encoding in oracle.encode_batch(texts)]
    replies = ask([load, *({"decode": ids, "skip_special": True} for ids in id_lists)])[1:]
    assert ["".join(chunks(reply)) for reply in replies] == oracle.decode_batch(id_lists)
