"""What the tests of generate, run and bench share: the program, and small models."""

import functools
import json
import os
import subprocess
from pathlib import Path

import pytest
from paths import PENSTOCK

CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BASE_MODEL = "distilbert/distilgpt2"

ENVIRONMENT = {k: v for k, v in os.environ.items() if not k.startswith("PENSTOCK_")}
ENVIRONMENT |= {"PENSTOCK_DEVICE": "cpu", "PENSTOCK_THREADS": "1"}
ENVIRONMENT |= {"PENSTOCK_IDLE_RETRIES": "0"}  # tests run side by side
ENVIRONMENT |= {"PENSTOCK_TUNING_DIR": "/dev/null/tuning"}  # not the user's, and never written

# JSON has reals to 9 digits, so each is within this share of its true value.
PRINTED_ERROR = 5e-9


def penstock(*arguments, stdin=b"", stdout=subprocess.PIPE):
    command = [PENSTOCK, *map(str, arguments)]
    return subprocess.run(
        command, input=stdin, stdout=stdout, stderr=subprocess.PIPE, env=ENVIRONMENT, timeout=300
    )


def penstock_json(*arguments, stdin=b""):
    result = penstock(*arguments, "--json", stdin=stdin)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def assert_refused(result, *words):
    """One line that has the words, beside the line that names the device, and no output."""
    lines = [line for line in result.stderr.decode().splitlines() if not line.startswith("device:")]
    assert result.returncode in (1, 2) and len(lines) == 1 and not result.stdout, result
    assert all(word in lines[0] for word in words), lines[0]


def table_rows(text):
    """The cells of each line of a Markdown table, with its heading and the rule under it."""
    lines = [line for line in text.splitlines() if line.startswith("|")]
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines]


@functools.cache
def download(name):
    from huggingface_hub import snapshot_download

    result = penstock("download", name)
    try:
        return Path(snapshot_download(name, local_files_only=True, allow_patterns="config.json"))
    except OSError:
        return result.stderr.decode().strip()


def trained(name):
    """The model's folder. Skips the test where it can't be downloaded."""
    folder = download(name)
    if isinstance(folder, str):
        pytest.skip(f"{name} is not available: {folder}")
    return folder


@functools.cache
def reference_model(name):
    import torch
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(trained(name), dtype=torch.float32)


def reference_choices(name, prompt, ids):
    """The likeliest ids under transformers, and their log-probabilities, along a given reply."""
    import torch

    with torch.no_grad():
        logits = reference_model(name)(torch.tensor([prompt + ids[:-1]])).logits[0]
    best = logits[len(prompt) - 1 :].log_softmax(-1).max(-1)
    return best.indices.tolist(), best.values.tolist()


def write_babbler(folder):
    """A random model that loads at once. Its tokens are the 256 bytes, and it has no template."""
    import numpy as np
    from safetensors.numpy import save_file
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({token: id for id, token in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))

    config = {"model_type": "llama", "vocab_size": 256, "max_position_embeddings": 100000}
    config |= {"hidden_size": 64, "intermediate_size": 64, "tie_word_embeddings": False}
    config |= {"num_hidden_layers": 1, "num_attention_heads": 1}
    (folder / "config.json").write_text(json.dumps(config))

    layer = "model.layers.0"
    shapes = {"model.embed_tokens": (256, 64), "lm_head": (256, 64), "model.norm": 64}
    shapes |= {f"{layer}.{name}_layernorm": 64 for name in ["input", "post_attention"]}
    shapes |= {f"{layer}.self_attn.{name}_proj": (64, 64) for name in "qkvo"}
    shapes |= {f"{layer}.mlp.{name}_proj": (64, 64) for name in ["gate", "up", "down"]}
    random = np.random.default_rng(1)
    tensors = {f"{k}.weight": random.standard_normal(v, np.float32) / 2 for k, v in shapes.items()}
    save_file(tensors, folder / "model.safetensors")
    return folder


def variant(original, folder, changes):
    """A copy of a model by links, with keys of its JSON files changed. None removes a key."""
    folder.mkdir()
    for file in original.iterdir():
        if file.name not in changes:
            (folder / file.name).symlink_to(file)
    for name, keys in changes.items():
        content = json.loads((original / name).read_text()) if (original / name).exists() else {}
        content = {key: value for key, value in (content | keys).items() if value is not None}
        (folder / name).write_text(json.dumps(content))
    return folder
