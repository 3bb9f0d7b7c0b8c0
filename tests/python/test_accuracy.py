"""The tuned back ends against transformers, on trained weights. `pytest -s` shows the figures.

Trained activations have outliers that random weights hide, so only these tests can tell whether a
kernel's types are wide enough. ACCURACY_MODEL names a folder from accuracy.py to test instead.
"""

import functools
import json
import os
from pathlib import Path

import accuracy
import numpy as np
import pytest
from checkpoints import log_softmax, logits, run_logits
from commands import CHAT_MODEL, trained

GIVEN_MODEL = os.environ.get("ACCURACY_MODEL")
MODELS = [] if GIVEN_MODEL else [CHAT_MODEL, "openai-community/gpt2"]
# Generated rows have one arithmetic however many share a step, so they are fed many at once.
ROWS = {"prompt": {}, "generated": {"prompt": 0, "span": 50}}
DEVICES = ["cpu", "cuda"]


@functools.cache
def cuda_fault(folder):
    """Why no GPU opens, or None. Any other fault is left for the test to fail on."""
    message = run_logits(folder, [0], device="cuda").stderr.decode().strip()
    return message if message.startswith("device cuda:") else None


def require(device, folder):
    if device == "cuda" and cuda_fault(folder):
        pytest.skip(cuda_fault(folder))


def check(folder, texts, device, limit, **settings):
    expected = accuracy.reference(folder, texts)
    for kind in ["prompt"] if device == "cpu" else ROWS:
        rows = []
        for ids, steps in zip(texts, expected, strict=True):
            found = logits(folder, ids, device, **ROWS[kind], **settings)
            rows.append(accuracy.divergences(steps, found))
        print(f"\n{device}, {kind} rows: mean KL {np.mean(rows):.2e}, limit {limit:.2e}")
        assert np.mean(rows) < limit, kind
    if device == "cpu":
        # Both kinds of row have the same bits here, which needs fewer rows to show.
        generated = logits(folder, ids[:100], device, **ROWS["generated"], **settings)
        assert np.array_equal(generated, found[:100])


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", MODELS)
def test_published_weights(name, device):
    folder = trained(name)
    require(device, folder)
    check(folder, accuracy.passages(folder), device, 2e-3)


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", MODELS or [GIVEN_MODEL])
def test_4_bit_kernels_add_under_a_tenth_to_the_quantisation(name, device):
    folder = Path(name) if GIVEN_MODEL else accuracy.quantized(trained(name))
    require(device, folder)
    facts = json.loads((folder / "accuracy.json").read_text())
    check(folder, facts["passages"], device, facts["quantization_divergence"] / 10)


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", MODELS)
def test_an_8_bit_cache_costs_what_its_rounding_does(name, device):
    folder = trained(name)
    require(device, folder)
    texts = accuracy.passages(folder)
    limit = 1.25 * accuracy.rounding_divergence(folder, texts, "q8_0", "q8_0")
    check(folder, texts, device, limit, **{"cache-type-k": "q8_0", "cache-type-v": "q8_0"})


def test_the_divergence_equals_its_definition():
    random = np.random.default_rng(0)
    log_p = log_softmax(random.normal(size=(4, 500)) * 3)
    found = np.float32(log_p + random.normal(size=log_p.shape) * 0.05 + 70)
    expected = (np.exp(log_p) * (log_p - log_softmax(np.float64(found)))).sum(axis=1)
    steps = np.uint16((log_p / accuracy.STEP).round())
    assert np.allclose(accuracy.divergences(steps, found), expected, rtol=0.03)
