"""Small tokenizers with the pipelines of published models, and text to try them on."""

import json
import random

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, processors, trainers
from tokenizers import normalizers as norm
from tokenizers import pre_tokenizers as pre

PROSE = """The penstock carries water from the reservoir down to the turbine. It's 1,250 m long,
and they'd said in 1987 that it WOULDN'T last; we've measured 3.14159 m³/s since — “twice”.

  Das Wasser fließt über die Straße. L'été dernier, ça coûtait 12,50 €. İstanbul'da ΟΔΟΣ.
Вода течёт вниз. 水は高いところから流れます。水往低处流。물은 아래로 흐른다. पानी नीचे बहता है।
الماء يجري ٣٤٥ น้ำไหลลง 🙂🙂 👩‍👩‍👧 🇳🇴 HTTPServerError camelCase path/to/file.txt\r\n\tdone\n\n\n"""
CODE = r"""#include <stdint.h>
#include "valves/gate_table.h"

#define MAX_OPENING_PERCENT 100u
enum { N_GATES = 12, SAMPLE_HZ = 4096, ALARM_MASK = 0x7F00FFUL };

/* One reading of a gate. Pressures are in kPa, and flows in litres/second. */
typedef struct gate_reading {
    uint64_t timestamp_ns;
    double   pressure[2];    /* upstream, downstream */
    float    flow, **history;
    _Bool    isJammed;       // SWITCH(b): is it shut?
} GateReading;

static inline size_t round_up(size_t bytes, size_t alignment)
{
    return (bytes + alignment - 1) & ~(alignment - 1);
}

int describe_gates(const GateReading *readings, size_t count, char *out, size_t capacity)
{
    int written = 0;
    for (size_t i = 0; i < count && (size_t)written < capacity; i++) {
        const GateReading *next = &readings[i];
        if (!next->isJammed || next->flow <= -1.5e-3f) {
            continue;
        } else if ((next->timestamp_ns >> 32) % 86400 != 0) {
            written += snprintf(out + written, capacity - written, "gate %02zu:\t%8.3f\r\n", i,
                                next->pressure[0] - next->pressure[1]);
        }
    }
    switch (out[0]) {
    case '\0': case '\'': return -EINVAL;
    default:              return written > 0 ? written : ~0;
    }
}

#if defined(__linux__) && !defined(NDEBUG)
__attribute__((unused)) static const char *const SPILLWAY_NAMES[] = {
	"north-overflow", "emergency_bypass", "Fish Ladder #3", "tailrace/outlet.v2", NULL,
};
#endif

/* Whoever calls this owns the result, and releases it with free(). It returns NULL when memory is
 * exhausted, or when multiplying the two arguments would overflow. */
void *allocate_zeroed_array(size_t n_items, size_t item_size)
{
    if (item_size && n_items > SIZE_MAX / item_size)
        return NULL;
    void *memory = aligned_alloc(64, round_up(n_items * item_size, 64));
    return memory ? memset(memory, 0, n_items * item_size) : NULL;
}
"""

FRAGMENTS = [
    *PROSE.split(),
    *[" "] * 30,
    *["  ", "    ", "\n", "\n\n", "\r\n", "\t", " \n ", "\0", "▁", "▁▁", "Ġ", "'S", "'ſ", "'ll"],
    *"\x0b\x1c\x7f\x85\xa0\xad\u180e\u200b\u200d\u2028\u3000\ufeff\ufffd\U0010ffff",
    *["e\u0301", "\u0323\u0307", "\u0307\u0323", "½", "ﬁ", "Å", "ｶﾞ", "ǅ", "\ufdfa", "¨", "Ⅷ"],
    *["\u1100\u1161\u11a8", "가\u11a7", "1234567", "...", "_", "<0x41>", "aaaaa", "00000"],
]
# Where scripts, marks and symbols are dense, and then anywhere.
CODE_RANGES = [(0, 0x7F), (0x80, 0x24F), (0x300, 0x36F), (0x370, 0x33FF), (0xA000, 0xD7FF)]
CODE_RANGES += [(0xF900, 0xFFFF), (0x10000, 0x1FBFF), (0x20000, 0x10FFFF)]


def random_texts(count, tokens=()):
    """Seeded mixtures of words, awkward fragments, `tokens` and arbitrary code points."""
    rng = random.Random(1)

    def part():
        kind = rng.random()
        if kind < 0.15 and tokens:
            return rng.choice(tokens)
        if kind < 0.75:
            return rng.choice(FRAGMENTS)
        return chr(rng.randint(*rng.choice(CODE_RANGES)))

    return ["".join(part() for _ in range(rng.randint(1, 20))) for _ in range(count)]


CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
LEAD = r"[^\r\n\p{L}\p{N}]?"
UPPER, LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"


def llama3_pattern(digits):
    return rf"{CONTRACTION}|{LEAD}\p{{L}}+|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{SPACES}"


def cased_pattern(ending, digits):
    words = f"{LEAD}{UPPER}*{LOWER}+{ending}|{LEAD}{UPPER}+{LOWER}*{ending}"
    return rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{SPACES}"


DEEPSEEK_PATTERNS = [
    r"\p{N}{1,3}",
    "[一-龥\u3040-ゟ゠-ヿ]+",
    r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+"""
    rf"| ?[\p{{P}}\p{{S}}]+[\r\n]*|{SPACES}",
]


def train(tokenizer, trainer):
    tokenizer.train_from_iterator([*PROSE.splitlines(keepends=True) * 3, CODE], trainer)


def add_tokens(tokenizer):
    """A token with each flag, some overlapping, and a BOS that the post-processor adds."""
    tokenizer.add_special_tokens(["<s>", "</s>", "<｜end▁of▁text｜>"])
    tokenizer.add_special_tokens([AddedToken("<Old>", normalized=True, special=True)])
    tokenizer.add_tokens(
        [
            AddedToken("<think>", normalized=False),
            AddedToken("<think>\n", normalized=False),
            AddedToken("<left>", lstrip=True, normalized=False),
            AddedToken("<right>", rstrip=True, normalized=False),
            AddedToken("<both>", lstrip=True, rstrip=True, normalized=True),
            AddedToken("ing", single_word=True, normalized=False),
            AddedToken("Cafe\u0301 ½", normalized=True),
            AddedToken("\n\n", normalized=False),
        ]
    )
    bos = processors.TemplateProcessing(
        "<s> $A", special_tokens=[("<s>", tokenizer.token_to_id("<s>"))]
    )
    tokenizer.post_processor = processors.Sequence([processors.ByteLevel(), bos])
    return tokenizer


def byte_level(*patterns, normalizer=None, ignore_merges=False):
    tokenizer = Tokenizer(models.BPE(ignore_merges=ignore_merges))
    tokenizer.normalizer = normalizer
    splits = [pre.Split(Regex(pattern), "isolated") for pattern in patterns]
    spelling = pre.ByteLevel(add_prefix_space=not patterns, use_regex=not patterns)
    tokenizer.pre_tokenizer = pre.Sequence([*splits, spelling])
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre.ByteLevel.alphabet()
    train(tokenizer, trainers.BpeTrainer(initial_alphabet=alphabet, show_progress=False))
    if ignore_merges:  # leaves tokens that no merge makes
        file = json.loads(tokenizer.to_str())
        del file["model"]["merges"][::5]
        tokenizer = Tokenizer.from_str(json.dumps(file))
    return add_tokens(tokenizer)


BYTE_TOKENS = [f"<0x{byte:02X}>" for byte in range(256)]


def sentencepiece(normalizer, pre_tokenizer, strip=True, byte_tokens=BYTE_TOKENS, fuse_unk=True):
    learner = Tokenizer(models.BPE())
    learner.pre_tokenizer = pre.Metaspace()
    specials = ["<unk>", *byte_tokens]
    train(learner, trainers.BpeTrainer(special_tokens=specials, show_progress=False))
    learned = json.loads(learner.to_str())["model"]
    vocab, merges = learned["vocab"], [tuple(pair) for pair in learned["merges"]]
    vocab["▁▁"] = len(vocab)
    model = models.BPE(
        vocab, [*merges, ("▁", "▁")], unk_token="<unk>", fuse_unk=fuse_unk, byte_fallback=True
    )
    tokenizer = Tokenizer(model)
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizer, pre_tokenizer
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence(steps + [decoders.Strip(" ", 1, 0)] * strip)
    return add_tokens(tokenizer)


def unigram(normalizer, scheme, byte_fallback):
    """The scores take few values, so that many cuts tie."""
    rng = random.Random(2)
    text = PROSE.replace(" ", "▁") + "aaaa0000"
    pieces = sorted({text[i : i + n] for n in (1, 2, 3) for i in range(len(text))})
    scores = [-2.0122928619384766, -3.4635426998138428, -5.4758355617523194, -1.25e-7]
    vocab = [(piece, rng.choice(scores)) for piece in pieces if rng.random() < 0.9 or piece == "a"]
    specials = [(token, 0.0) for token in ["<unk>", *BYTE_TOKENS]]
    tokenizer = Tokenizer(models.Unigram(specials + vocab, 0, byte_fallback))
    tokenizer.normalizer = normalizer
    tokenizer.pre_tokenizer = pre.Metaspace(prepend_scheme=scheme)
    last = decoders.Metaspace(prepend_scheme=scheme)
    tokenizer.decoder = decoders.Sequence([decoders.ByteFallback(), last])
    return add_tokens(tokenizer)


def wordpiece(normalizer, prefix="##", cleanup=True, **options):
    """The pieces are BPE's, since WordPieceTrainer learns other ones in each run."""
    learner = Tokenizer(models.BPE())
    learner.normalizer, learner.pre_tokenizer = normalizer, pre.BertPreTokenizer()
    train(learner, trainers.BpeTrainer(show_progress=False))
    pieces = [learner.id_to_token(id) for id in range(learner.get_vocab_size())]
    continuing = [prefix + piece for id, piece in enumerate(pieces) if id % 5]
    vocab = {token: id for id, token in enumerate(["[UNK]", *pieces, *continuing])}
    tokenizer = Tokenizer(
        models.WordPiece(vocab, unk_token="[UNK]", continuing_subword_prefix=prefix, **options)
    )
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizer, pre.BertPreTokenizer()
    tokenizer.decoder = decoders.WordPiece(prefix, cleanup)
    tokenizer.add_special_tokens(["[UNK]"])
    tokenizer.add_tokens(["do not", "n't", "' x"])
    return add_tokens(tokenizer)


def metaspace_first():
    return pre.Metaspace(prepend_scheme="first", split=False)


PIPELINES = {
    "llama3": lambda: byte_level(llama3_pattern(r"\p{N}{1,3}"), ignore_merges=True),
    "qwen": lambda: byte_level(llama3_pattern(r"\p{N}"), normalizer=norm.NFC()),
    "gpt-oss": lambda: byte_level(cased_pattern(CONTRACTION + "?", r"\p{N}{1,3}")),
    "tekken": lambda: byte_level(cased_pattern("", r"\p{N}"), ignore_merges=True),
    "deepseek-v3": lambda: byte_level(*DEEPSEEK_PATTERNS, normalizer=norm.Sequence([])),
    "prefix-space": lambda: byte_level(normalizer=norm.Sequence([norm.NFKD(), norm.Lowercase()])),
    "llama2": lambda: sentencepiece(
        norm.Sequence([norm.Prepend("▁"), norm.Replace(" ", "▁")]), None
    ),
    "mistral": lambda: sentencepiece(None, metaspace_first()),
    "gemma3": lambda: sentencepiece(
        norm.Replace(" ", "▁"), pre.Split(" ", "merged_with_previous"), strip=False
    ),
    "fused-unknown": lambda: sentencepiece(
        norm.Strip(), metaspace_first(), byte_tokens=BYTE_TOKENS[:0xE0]
    ),
    "unfused-unknown": lambda: sentencepiece(
        norm.NFD(), pre.Metaspace(), byte_tokens=[], fuse_unk=False
    ),
    "unigram": lambda: unigram(
        norm.Sequence([norm.Replace(Regex(r"\s{2,}"), "_"), norm.NFKC()]), "first", False
    ),
    "unigram-bytes": lambda: unigram(None, "never", True),
    "wordpiece": lambda: wordpiece(norm.BertNormalizer()),
    "wordpiece-plain": lambda: wordpiece(
        norm.BertNormalizer(False, False, False, True), "@@", False, max_input_chars_per_word=6
    ),
}
