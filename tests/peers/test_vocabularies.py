"""Real vocabularies on awkward text, against llama.cpp's own program."""

import json
import struct
import unicodedata

import llama_cpp
import pytest
from test_tokenizer import ask, encode
from tokenizer_pipelines import CODE, PROSE, random_texts

MARKERS = ["<|im_end|>", "<|eot_id|>", "<|endoftext|>", "<s>", "<bos>", " " * 40, "\n\n\n"]
# Without the characters that llama.cpp's tables may be too old for.
TEXT = "".join([PROSE, CODE, *random_texts(1500, MARKERS)])
TEXT = "".join(c for c in TEXT if unicodedata.category(c) != "Cn" and ord(c) < 0x10000 or c in "🙂")


def with_key(content, key, old, new):
    """A file without tensors has no offsets that would move."""

    def entry(value):
        return f"tokenizer.ggml.{key}".encode() + struct.pack("<IQ", 8, len(value)) + value.encode()

    assert entry(old) in content
    return content.replace(entry(old), entry(new)) + bytes(32)


CASES = {name: (name, None) for name in "gpt-2 llama-bpe llama-spm nomic-bert-moe qwen35".split()}
CASES |= {
    pre: ("llama-bpe", ("pre", "llama-bpe", pre))
    for pre in "dbrx deepseek-v3 glm4 gpt-4o qwen2 smollm tekken".split()
}
CASES["gemma-3"] = ("gemma-4", ("model", "gemma4", "llama"))  # the same kinds of tokens


@pytest.mark.parametrize("case", CASES)
def test_ids(case, tmp_path):
    name, change = CASES[case]
    content = (llama_cpp.folder("source") / f"models/ggml-vocab-{name}.gguf").read_bytes()
    model, text = tmp_path / "a.gguf", tmp_path / "text"
    model.write_bytes(with_key(content, *change) if change else content)
    text.write_bytes(TEXT.encode())
    output, _ = llama_cpp.run("llama-tokenize", "-m", model, "-f", text, "--ids", "--no-escape")
    assert ask([{"load": str(model)}, encode(TEXT, add_special=True)])[1] == json.loads(output)
