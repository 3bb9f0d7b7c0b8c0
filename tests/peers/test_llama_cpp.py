"""Files that llama.cpp's own programs made, against those programs. `make test-peers` runs it."""

import re
from pydoc_data.topics import topics

import accuracy
import embedders
import gguf_files
import gguf_models
import llama_cpp
import numpy as np
import pytest
from checkpoints import log_softmax, logits, plan
from commands import CHAT_MODEL, trained
from gguf_models import IDS
from serving import Server

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
# llama-quantize refuses the first, and the second is quantised already.
LEFT_OUT = ("deepseek_v3-one-query-matrix", "gpt_oss-mxfp4")
QUANTISABLE = [name for name in gguf_models.CONFIGS if name not in LEFT_OUT]
CHUNK_TOKENS, N_CHUNKS = 512, 8
MANUAL = "\n".join(topics[name] for name in accuracy.TOPICS)
ODD_TEXT = (
    "  Two spaces,\ttabs\r\n\n\n and 12345.678 or 1,000,000; it's WE'LL they'Re. Où est le café? "
    "東京タワー 안녕 Привет مرحبا नमस्ते 😀👩‍👩‍👧 e\u0301 ½² "
    "<|im_start|>user\nx<|im_end|> \\n <b>a</b>  ."
)


def quantize(original, kind):
    path = original.with_stem(f"{original.stem}-{kind}")
    llama_cpp.run("llama-quantize", original, path, kind, 1)
    return path


def convert(name, folder):
    llama_cpp.convert([[trained(name), "--outtype=f16", f"--outfile={folder}/model.gguf"]])
    return folder / "model.gguf"


# ---- Trained models ----


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return convert(CHAT_MODEL, tmp_path_factory.mktemp("smollm"))


@pytest.fixture(scope="module", params=["Q8_0", "Q4_K_M", "Q4_0"])
def server(request, original):
    with Server(quantize(original, request.param), "--ctx-size", 2 * CHUNK_TOKENS) as server:
        yield server


def token_ids(server, text):
    return server.post("/tokenize", {"content": text, "add_special": True}).json["tokens"]


def test_the_same_token_ids(server, tmp_path):
    text = ODD_TEXT + "".join(topics.values()).strip()
    (tmp_path / "text").write_bytes(text.encode())
    flags = ["-m", server.model, "-f", tmp_path / "text", "--ids", "--no-escape"]
    expected = list(map(int, re.findall(r"\d+", llama_cpp.run("llama-tokenize", *flags)[0])))
    print(f"\n{server.model.name}: {len(expected)} token ids")
    assert len(expected) > 50_000 and token_ids(server, text) == expected


def test_perplexity_within_one_percent(server, tmp_path):
    """llama-perplexity scores the second half of each chunk, but for that half's first token."""
    (tmp_path / "text").write_text(MANUAL)
    flags = ["-m", server.model, "-f", tmp_path / "text", "--no-escape", "--threads", 1]
    flags += ["-c", CHUNK_TOKENS, "-b", CHUNK_TOKENS, "--chunks", N_CHUNKS]
    report = "".join(llama_cpp.run("llama-perplexity", *flags))
    expected = float(re.search(r"Final estimate: PPL = ([\d.]+)", report)[1])

    ids, scored = token_ids(server, MANUAL)[: N_CHUNKS * CHUNK_TOKENS], []
    for chunk in np.reshape(ids, (N_CHUNKS, CHUNK_TOKENS)).tolist():
        body = {"prompt": chunk, "echo": True, "logprobs": 1, "max_tokens": 0}
        (choice,) = server.post("/v1/completions", body).json["choices"]
        scored += choice["logprobs"]["token_logprobs"][CHUNK_TOKENS // 2 + 1 :]
    found = np.exp(-np.mean(scored))
    print(f"\n{server.model.name}: perplexity {found:.4f}, and llama.cpp's {expected:.4f}")
    assert found == pytest.approx(expected, rel=0.01)


def test_an_embedding_model_matches_sentence_transformers(tmp_path):
    texts = [*embedders.TEXTS, MANUAL[:600]]
    expected = embedders.reference_vectors(trained(EMBEDDER), texts)
    original = convert(EMBEDDER, tmp_path)
    for path, limit in [(original, 0.9999), (quantize(original, "Q8_0"), 0.999)]:
        worst = embedders.cosines(embedders.embed(path, texts), expected).min()
        print(f"\n{path.name}: the lowest cosine is {worst:.6f}")
        assert worst > limit


# ---- Tiny models ----


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return gguf_models.write_all(tmp_path_factory.mktemp("converted"))


def divergence(expected, found):
    """The median, since a router's near-tie changes a few rows by far more."""
    return np.median(accuracy.divergences(log_softmax(expected) / accuracy.STEP, found))


@pytest.mark.parametrize("kind", ["Q2_K", "Q3_K_M", "Q4_K_M", "Q5_K_M", "IQ4_XS"])
@pytest.mark.parametrize("name", QUANTISABLE)
def test_llama_quantizes_mixes_in_parts(root, name, kind, tmp_path):
    """ref has the values that the gguf package has. As in test_accuracy.py, the CPU may add a
    tenth of what quantising costs."""
    whole = quantize(root / f"{name}.gguf", kind)
    llama_cpp.run("llama-gguf-split", "--split-max-tensors", 9, whole, tmp_path / "part")
    first, *others = sorted(tmp_path.glob("part-*"))
    growth = 100 / 84 if kind == "Q2_K" else 1.05  # each factor takes a whole byte in memory
    assert others and plan(first)["weight_bytes"] < growth * whole.stat().st_size
    expected = gguf_models.assert_values_kept(first, gguf_files.read(whole))
    caused = divergence(logits(root / f"{name}.gguf", IDS), expected)
    assert divergence(expected, logits(first, IDS, "cpu", threads=1, prompt=50)) < caused / 10


def test_parts_that_were_merged_again(root, tmp_path):
    whole, merged = root / "llama.gguf", tmp_path / "merged.gguf"
    flags = ["--split-max-tensors", 12, "--no-tensor-first-split"]
    llama_cpp.run("llama-gguf-split", *flags, whole, tmp_path / "part")
    first = min(tmp_path.glob("part-*"))
    llama_cpp.run("llama-gguf-split", "--merge", first, merged)
    for path in (first, merged):
        np.testing.assert_array_equal(logits(path, IDS), logits(whole, IDS))
