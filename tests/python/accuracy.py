"""KL divergence from transformers on trained models, with the oracle's side cached.

As a program it writes a 4-bit model that carries its own test data, for a machine that can't
download the original:

    python tests/python/accuracy.py distilbert/distilgpt2 DIR
    ACCURACY_MODEL=DIR python -m pytest -s tests/python/test_accuracy.py
"""

import functools
import hashlib
import importlib.metadata
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
from paths import PENSTOCK, ROOT

CACHE = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "penstock" / "accuracy"
# Two passages of Python's reference manual, each within GPT-2's 1,024 positions.
TOPICS = ("naming", "objects", "exceptions", "truth", "import", "customization")
N_PASSAGES, PASSAGE_TOKENS = 2, 1000
# Log-probabilities are cached in 16 bits, in these steps. That alone is a divergence of 4e-8.
STEP = -1 / 1024


def cached(inputs, make):
    """The path that `make` wrote, now or earlier, for these inputs."""
    path = CACHE / hashlib.sha256(repr(inputs).encode()).hexdigest()[:24]
    if not path.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=CACHE) as staging:
            make(Path(staging) / "result")
            if not path.exists():
                (Path(staging) / "result").rename(path)
    return path


@functools.cache
def fingerprint(folder):
    """A file in the hub's cache links to a name that is its hash."""
    files = [folder / "config.json", *sorted(folder.glob("*.safetensors"))]
    return [
        path.resolve().name if path.is_symlink() else hashlib.sha256(path.read_bytes()).hexdigest()
        for path in files
    ]


def passages(folder):
    from tokenizers import Tokenizer

    paragraphs = "\n\n".join(topics[name] for name in TOPICS).split("\n\n")
    # Headings and examples are left out, and wrapped lines are joined.
    prose = [" ".join(text.split()) for text in paragraphs if text[:1].isalpha() and ". " in text]
    ids = Tokenizer.from_file(str(folder / "tokenizer.json")).encode("\n".join(prose)).ids
    return np.reshape(ids[: N_PASSAGES * PASSAGE_TOKENS], (N_PASSAGES, PASSAGE_TOKENS)).tolist()


def reference(folder, texts):
    """transformers' log-probabilities over STEP, as [passages, tokens, vocabulary]."""

    def compute(path):
        import oracle

        is_quantized = "quantization" in json.loads((folder / "config.json").read_text())
        model = oracle.load_dequantized(folder) if is_quantized else oracle.load(folder)
        steps = [(oracle.logprobs(model, ids) / STEP).round().clip(0, 65535) for ids in texts]
        with path.open("wb") as file:
            np.save(file, np.array(steps, np.uint16))

    code = Path(__file__).with_name("oracle.py").read_text()
    inputs = (fingerprint(folder), texts, STEP, code, importlib.metadata.version("transformers"))
    return np.load(cached(inputs, compute), mmap_mode="r")


def divergences(expected, found):
    """KL(expected, found) of each row, from cached steps and from logits."""
    results = []
    for steps, logits in zip(expected, found, strict=True):
        log_p, log_q = steps * np.float32(STEP), logits - logits.max()
        p = np.exp(log_p)
        results.append(p @ (log_p - log_q) / p.sum() + np.log(np.exp(log_q).sum() / p.sum()))
    return np.float64(results)


def rounding_divergence(folder, texts, key_type, value_type):
    """What a cache of these types costs transformers itself."""

    def compute(path):
        import cache_oracle
        import oracle

        model = cache_oracle.round_cache(oracle.load(folder), key_type, value_type)
        pairs = zip(reference(folder, texts), texts, strict=True)
        caused = [divergences(steps, oracle.logprobs(model, ids)) for steps, ids in pairs]
        path.write_text(str(np.mean(caused)))

    code = Path(__file__).with_name("cache_oracle.py").read_text()
    inputs = (fingerprint(folder), texts, key_type, value_type, code)
    return float(cached(inputs, compute).read_text())


def write_quantized(original, target):
    """A 4-bit copy with accuracy.json: the passages, and the divergence that quantising causes."""
    subprocess.run([PENSTOCK, "quantize", "-m", original, "-o", target, "--bits=4"], check=True)
    texts = passages(original)
    caused = [
        divergences(exact, (row * np.float32(STEP) for row in quantized))
        for exact, quantized in zip(
            reference(original, texts), reference(target, texts), strict=True
        )
    ]
    facts = {"passages": texts, "quantization_divergence": np.mean(caused)}
    (target / "accuracy.json").write_text(json.dumps(facts))


def quantized(original):
    sources = [ROOT / "src/models/quantize.c", ROOT / "src/format/affine.c", Path(__file__)]
    inputs = (fingerprint(original), passages(original), [path.read_text() for path in sources])
    return cached(inputs, lambda target: write_quantized(original, target))


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    snapshot = subprocess.check_output([PENSTOCK, "download", sys.argv[1]], text=True).strip()
    only_the_model = shutil.ignore_patterns("tokenizer*", "vocab.json", "merges.txt")
    shutil.copytree(quantized(Path(snapshot)), sys.argv[2], ignore=only_the_model)
