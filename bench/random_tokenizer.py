"""Makes up a byte-level BPE tokenizer of any size, with the kinds of token that a real one has."""

import json
import random
import string
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

SPECIAL = ["<|im_start|>", "<|im_end|>"]  # the last ids; the very last ends a reply
TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
QWEN_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
LETTERS = "e" * 6 + "taoin" * 4 + "shrdl" * 2 + "cumwfgypb" + string.ascii_lowercase
PUNCTUATION = '(){}[]"",,..::;' * 2 + string.punctuation
CYRILLIC = "".join(map(chr, range(0x430, 0x450)))
CHINESE = "".join(map(chr, range(0x4E00, 0x6400)))
PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
HIDDEN = [byte for byte in range(256) if byte not in PRINTABLE]
SPELLING = {byte: chr(byte) for byte in PRINTABLE} | {b: chr(256 + i) for i, b in enumerate(HIDDEN)}


@dataclass(frozen=True)
class Vocabulary:
    tokens: list[str]  # by id, without the special ones, in the byte-level alphabet
    merges: list[str]
    words: list[str]  # each is one token, and starts with a space


def random_words(generator: random.Random) -> Iterator[str]:
    def run(alphabet: str, longest: int) -> str:
        return "".join(generator.choices(alphabet, k=generator.randint(1, longest)))

    while True:
        kind = generator.random()
        if kind < 0.55:
            start = generator.choice([" "] * 5 + ["", "", ".", "_", "("])
            word = run(LETTERS, 10)
            yield start + (word.title() if generator.random() < 0.25 else word)
        elif kind < 0.62:
            ending = generator.choice(["", "", "\n", "\n\n"])
            yield generator.choice(["", " "]) + run(PUNCTUATION, 3) + ending
        elif kind < 0.63:
            yield generator.choice(" \t\n") * generator.randint(2, 40)
        elif kind < 0.72:
            yield generator.choice(["", " "]) + run(CYRILLIC, 7)
        else:
            yield run(CHINESE, 2)


def random_vocabulary(size: int) -> Vocabulary:
    """Each token is an earlier one and one more character, or byte of a character."""
    tokens = dict.fromkeys(bytes([byte]) for byte in range(256))
    merges: list[tuple[bytes, bytes]] = []
    room = size - len(SPECIAL)

    def join(pieces: list[bytes]) -> bytes:
        token = pieces[0]
        for piece in pieces[1:]:
            if token + piece not in tokens and len(tokens) < room:
                tokens[token + piece] = None
                merges.append((token, piece))
            token += piece
        return token

    for word in random_words(random.Random(0)):
        if len(tokens) >= room:
            break
        join([join([bytes([byte]) for byte in character.encode()]) for character in word])

    def spell(token: bytes) -> str:
        return token.decode("latin-1").translate(SPELLING)

    # Merges rank by what they start with, so that a word grows from its space and stays whole.
    merges.sort(key=lambda pair: not pair[0].startswith(b" "))
    return Vocabulary(
        [spell(token) for token in tokens],
        [f"{spell(left)} {spell(right)}" for left, right in merges],
        [token.decode() for token in tokens if token[:1] == b" " and token[1:].isalpha()],
    )


def write_tokenizer(vocabulary: Vocabulary, folder: Path) -> None:
    """Writes tokenizer.json and the chat template."""
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
    split = {"type": "Split", "pattern": {"Regex": QWEN_PATTERN}, "behavior": "Isolated"}
    tokenizer = {
        "version": "1.0",
        "added_tokens": [
            {"id": len(vocabulary.tokens) + index, "content": text, "special": True, **flags}
            for index, text in enumerate(SPECIAL)
        ],
        "pre_tokenizer": {
            "type": "Sequence",
            "pretokenizers": [split | {"invert": False}, byte_level | {"use_regex": False}],
        },
        "decoder": byte_level,
        "model": {
            "type": "BPE",
            "vocab": {token: index for index, token in enumerate(vocabulary.tokens)},
            "merges": vocabulary.merges,
        },
    }
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (folder / "chat_template.jinja").write_text(TEMPLATE)
