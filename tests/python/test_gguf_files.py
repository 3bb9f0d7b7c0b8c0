"""GGUF files as they are found: split, old, truncated, inconsistent or of another kind."""

import os
import random
import struct
import subprocess

import gguf
import gguf_files
import numpy as np
import pytest
from checkpoints import assert_refused, logits, write_model
from gguf import GGMLQuantizationType as Type
from gguf_files import Tensor
from paths import BUILD, DRIVERS

KEYS = "blk.1.attn_k.weight"
ROOMY_SIZE = 1 << 36  # of a sparse file, in which a large count or length would fit
# AddressSanitizer reserves terabytes.
WITHIN_MEMORY = [] if "asan" in BUILD.name else ["prlimit", f"--data={256 << 20}"]


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="module")
def model(checkpoint):
    return gguf_files.llama(checkpoint).changed({"tokenizer.ggml.tokens": ["a", "bc", "def"]})


@pytest.fixture
def path(model, tmp_path):
    return model.write(tmp_path / "a model.gguf")


@pytest.fixture
def parts(model, tmp_path):
    model.write(tmp_path / "split.gguf", split_max_tensors=8)
    return sorted(tmp_path.glob("split-*"))


def opened(path):
    """Within 5 s, and without a large allocation."""
    options = {"capture_output": True, "text": True, "errors": "replace", "timeout": 5}
    result = subprocess.run([*WITHIN_MEMORY, DRIVERS / "plan", path], **options)
    assert "out of memory" not in result.stderr
    return result


def assert_bad(path, *causes):
    assert_refused(opened(path), path.name, *causes)


def patch(path, after, skip, layout, *values):
    """Overwrites what lies `skip` bytes past the first such text."""
    content = bytearray(path.read_bytes())
    struct.pack_into(
        f"<{layout}", content, content.index(after.encode()) + len(after) + skip, *values
    )
    path.write_bytes(content)


# ---- Files that load ----


def test_a_file_gives_its_checkpoints_logits(checkpoint, path):
    expected = logits(checkpoint)
    np.testing.assert_array_equal(logits(path), expected)
    patch(path, "GGUF", 0, "I", 2)
    np.testing.assert_array_equal(logits(path.rename(path.with_name("sha256-1f"))), expected)


@pytest.mark.parametrize("alignment", [1, 8, 4096])
def test_another_alignment(checkpoint, model, tmp_path, alignment):
    path = model.changed({"general.alignment": alignment}).write(tmp_path / "a.gguf")
    np.testing.assert_array_equal(logits(path), logits(checkpoint))


@pytest.mark.parametrize("small_first_shard", [False, True])
def test_a_split_file(checkpoint, model, tmp_path, small_first_shard):
    first = model.write(
        tmp_path / "a.gguf", split_max_tensors=8, small_first_shard=small_first_shard
    )
    assert first.name == f"a-00001-of-0000{3 + small_first_shard}.gguf"
    np.testing.assert_array_equal(logits(first), logits(checkpoint))


# ---- Other things under that name ----


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (b"<!DOCTYPE html><title>Sign in</title>", "web page"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:1f\nsize 9\n", "git lfs pull"),
        (b"tjgg\x03\0\0\0", "not a GGUF file"),
        (b"GGUF\x01\0\0\0" + bytes(16), "version 1 "),
        (b"GGUF\x04\0\0\0" + bytes(16), "version 4 "),
        (b"GGUF\x03\0\0\0" + bytes(16), "general.architecture is missing"),
    ],
)
def test_another_content(path, content, cause):
    path.write_bytes(content)
    assert_bad(path, cause)


def test_a_pipe_does_not_hang(tmp_path):
    os.mkfifo(tmp_path / "a.gguf")
    assert_bad(tmp_path / "a.gguf", "not a regular file")


def test_big_endian(model, tmp_path):
    assert_bad(model.write(tmp_path / "a.gguf", endianess=gguf.GGUFEndian.BIG), "big-endian")


# ---- Counts, sizes and offsets ----


def test_truncation_anywhere(path):
    content = path.read_bytes()
    data_start = gguf.GGUFReader(path).data_offset
    for size in [len(content) - 1, len(content) // 2, *range(data_start, 4, -37)]:
        os.truncate(path, size)
        assert_bad(path, "truncated")


def test_bytes_after_the_last_tensor(path):
    os.truncate(path, path.stat().st_size + 32)
    assert_bad(path, "too long")


# A tensor's name is followed by its rank, at 4 its two sizes, at 20 its type and at 24 its offset.
DAMAGE = {
    "tensor count": (("GGUF", 4, "Q", 1 << 40), "1099511627776 tensors"),
    "more tensors": (("GGUF", 4, "Q", 60000), "tensor 22 of 60000"),
    "key count": (("GGUF", 12, "Q", 2**64 - 1), "18446744073709551615 keys"),
    "key length": (("GGUF", 20, "Q", 1 << 33), "key 1 of 9"),
    "text length": (("general.architecture", 4, "Q", 1 << 33), "key general.architecture"),
    "text length wraps": (("general.architecture", 4, "Q", 2**64 - 9), "would pass its end"),
    "value type": (("llama.block_count", 0, "I", 13), "no value type 13"),
    "list count": (("ggml.tokens", 8, "Q", 1 << 31), "key tokenizer.ggml.tokens"),
    "list count wraps": (("ggml.tokens", 8, "Q", 1 << 61), "would pass its end"),
    "list of lists": (("ggml.tokens", 4, "I", 9), "lists of lists"),
    "rank": ((KEYS, 0, "I", 5), f"{KEYS}: it has 5 axes"),
    "no rows": ((KEYS, 12, "Q", 0), f"{KEYS}: one of its sizes is 0"),
    "huge rows": ((KEYS, 12, "Q", 1 << 63), f"{KEYS}: one of its sizes"),
    "size overflows": ((KEYS, 0, "I4QI", 4, *[1 << 30] * 4, 0), f"{KEYS}: its size in bytes"),
    "size": ((KEYS, 4, "2Q", 1 << 30, 1 << 30), f"tensor {KEYS} takes"),
    "type": ((KEYS, 20, "I", 999), f"{KEYS}: its type, number 999"),
    "partial blocks": ((KEYS, 20, "I", Type.Q4_K), "not whole blocks of Q4_K"),
    "smaller type": ((KEYS, 20, "I", Type.F16), "leaves a gap"),
    "overlap": ((KEYS, 24, "Q", 32), f"{KEYS} overlaps"),
    "offset wraps": ((KEYS, 24, "Q", 2**64 - 32), "leaves a gap"),
    "a tensor twice": ((KEYS, -len(KEYS), "5s", b"blk.0"), "blk.0.attn_k.weight is there twice"),
}


@pytest.mark.parametrize("case", DAMAGE)
def test_a_damaged_header(path, case):
    change, cause = DAMAGE[case]
    patch(path, *change)
    assert_bad(path, cause)
    os.truncate(path, ROOMY_SIZE)
    assert_bad(path)


def test_a_key_twice(model, tmp_path):
    path = model.changed({"llama.block_cOunt": 1}).write(tmp_path / "a.gguf")
    patch(path, "block_cO", -1, "c", b"o")
    assert_bad(path, "llama.block_count", "twice")


def test_random_damage_is_refused_in_one_line_or_harmless(path):
    original, data_start = path.read_bytes(), gguf.GGUFReader(path).data_offset
    words = [bytes([n]) for n in (0, 1, 2, 8, 9, 127, 255)] + [b"\xff" * 8, b"\xff\xff\xff\x7f"]
    chance, n_refused = random.Random(1), 0
    for _ in range(300):
        content = bytearray(original)
        for _ in range(chance.choice([1, 1, 3])):
            at, word = chance.randrange(4, data_start), chance.choice(words)
            content[at : at + len(word)] = word
        path.write_bytes(content)
        if (result := opened(path)).returncode:
            assert_refused(result, path.name)
            n_refused += 1
    assert n_refused > 200


# ---- Metadata and tensors that don't describe a model ----


@pytest.mark.parametrize(
    ("keys", "causes"),
    [
        ({"general.architecture": "rwkv7"}, ['"rwkv7"', "qwen3moe"]),
        ({"general.architecture": 3}, ["general.architecture", "string"]),
        ({"general.architecture": "clip"}, ["mmproj"]),
        ({"general.type": "adapter"}, ["LoRA"]),
        ({"general.type": "imatrix"}, ["importance matrix"]),
        ({"general.alignment": 48}, ["general.alignment", "power of two"]),
        ({"llama.block_count": None}, ["llama.block_count is missing"]),
        ({"llama.block_count": 2**31 - 1}, ["llama.block_count", "1 to 1024"]),
        ({"llama.block_count": "two"}, ["llama.block_count"]),
        ({"llama.block_count": 3}, ["blk.2.attn_norm.weight is missing"]),
        ({"llama.block_count": 1}, ["blk.1.", "has no place"]),
        ({"llama.embedding_length": 0}, ["llama.embedding_length"]),
        ({"llama.embedding_length": 128}, ["token_embd.weight has shape [61, 64]"]),
        ({"llama.feed_forward_length": [96, 64]}, ["llama.feed_forward_length"]),
        ({"llama.attention.head_count": -4}, ["llama.attention.head_count"]),
        ({"llama.attention.head_count_kv": 3}, ["llama.attention.head_count_kv", "divide"]),
        ({"llama.attention.key_length": 1 << 17}, ["llama.attention.key_length"]),
        ({"llama.attention.layer_norm_rms_epsilon": np.nan}, ["layer_norm_rms_epsilon"]),
        ({"llama.attention.causal": False}, ["llama.attention.causal", "not implemented"]),
        ({"llama.context_length": 0}, ["llama.context_length"]),
        ({"llama.rope.freq_base": np.inf}, ["llama.rope.freq_base"]),
        ({"llama.rope.dimension_count": 8}, ["llama.rope.dimension_count", "whole heads"]),
        ({"llama.rope.scaling.type": "ntk", "llama.rope.scaling.factor": 2.0}, ["scaling.type"]),
        ({"llama.rope.scaling.factor": -1.0}, ["llama.rope.scaling.factor"]),
        ({"llama.expert_count": 1 << 20}, ["llama.expert_count"]),
        ({"llama.expert_count": 8, "llama.expert_used_count": 9}, ["llama.expert_used_count"]),
        ({"llama.nextn_predict_layers": 2}, ["llama.nextn_predict_layers"]),
        ({"llama.pooling_type": 9}, ["llama.pooling_type"]),
    ],
    ids=lambda value: ",".join(value) if isinstance(value, dict) else "",
)
def test_bad_metadata_is_named_by_its_own_key(model, tmp_path, keys, causes):
    assert_bad(model.changed(keys).write(tmp_path / "a.gguf"), *causes)


@pytest.mark.parametrize(
    ("name", "shape", "cause"),
    [
        ("token_embd.weight", None, "is missing"),
        (KEYS, None, "is missing"),
        (KEYS, (16, 64), "has shape [16, 64]"),
        ("blk.0.attn_q_norm.weight", (16,), "has no place"),
        ("blk.0.ffn_up.scale", (1,), "has no place"),
        ("rope_freqs.weight", (7,), "8 numbers"),
        ("rope_freqs.weight", (4096,), "at most"),
    ],
)
def test_a_bad_tensor_is_named_by_its_own_name(model, tmp_path, name, shape, cause):
    tensor = shape and Tensor(np.ones(shape, np.float32))
    assert_bad(model.changed(tensors={name: tensor}).write(tmp_path / "a.gguf"), name, cause)


def test_a_norm_of_blocks(model, tmp_path):
    norm = gguf_files.random_blocks("norm", (64,), Type.Q8_0)
    path = model.changed(tensors={"output_norm.weight": norm}).write(tmp_path / "a.gguf")
    assert_bad(path, "output_norm.weight has type Q8_0")


# ---- Parts that don't belong together ----


def test_a_missing_or_truncated_part(parts):
    os.truncate(parts[2], 1000)
    assert_refused(opened(parts[0]), parts[2].name, "truncated")
    parts[1].unlink()
    assert_refused(opened(parts[0]), parts[1].name, "No such file")


def test_a_part_in_anothers_place(parts):
    parts[1].write_bytes(parts[2].read_bytes())
    assert_refused(opened(parts[0]), parts[1].name, "it is part 3 of 3")


def test_a_part_of_another_model(model, parts):
    smaller = model.changed(tensors={KEYS: None})
    smaller.write(parts[0].with_name("other.gguf"), split_max_tensors=8)
    parts[0].with_name("other-00002-of-00003.gguf").replace(parts[1])
    assert_refused(opened(parts[0]), parts[1].name, "with 20 tensors")


def test_a_wrong_count_of_all_tensors(parts):
    for part in parts:
        patch(part, "split.tensors.count", 4, "i", 22)
    assert_bad(parts[0], "split.tensors.count is 22")


def test_a_part_that_was_renamed(parts):
    assert_bad(parts[0].rename(parts[0].with_name("a.gguf")), "-00001-of-00003.gguf")
    assert_bad(parts[1].rename(parts[1].with_name("b.gguf")), "first part")
