"""The host's sampler against NumPy, which sorts and works in float64."""

import struct
import subprocess
from typing import NamedTuple

import numpy as np
import pytest
from checkpoints import log_softmax
from paths import DRIVERS

GOLDEN = np.uint64(0x9E3779B97F4A7C15)


class Sampling(NamedTuple):
    temperature: float = 1
    top_k: int = 0
    top_p: float = 1
    min_p: float = 0
    seed: int = 0


def sample(cases, n_draws):
    """For each (logits, sampling): the draws at positions 0 to n_draws - 1."""
    request = b"".join(
        struct.pack("<iififfQ", len(logits), n_draws, *sampling) + np.float32(logits).tobytes()
        for logits, sampling in cases
    )
    reply = subprocess.run([DRIVERS / "sample"], input=request, capture_output=True, check=True)
    draws = np.frombuffer(reply.stdout, [("token", "<i4"), ("logprob", "<f4")])
    return draws.reshape(len(cases), n_draws)


def kept_tokens(logits, sampling):
    order = np.argsort(-logits, kind="stable")[: sampling.top_k or None]
    mass = np.exp(logits[order] - logits.max())
    keep = mass >= sampling.min_p
    if sampling.top_p < 1:
        keep &= np.cumsum(mass) - mass < sampling.top_p * mass.sum()
    keep[0] = True
    return order[keep]


def mix(x):
    x = (x ^ x >> 30) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ x >> 27) * np.uint64(0x94D049BB133111EB)
    return x ^ x >> 31


def expected_tokens(logits, sampling, n_draws):
    if sampling.temperature == 0:
        return [logits.argmax()] * n_draws
    tokens = kept_tokens(logits, sampling)
    streams = mix(mix(np.uint64([sampling.seed]) + GOLDEN) ^ np.arange(n_draws, dtype=np.uint64))
    uniform = (mix(streams[:, None] + GOLDEN * np.uint64(tokens + 1)) >> 16 | 1) / 2**48
    scores = logits[tokens] / sampling.temperature - np.log(-np.log1p(-uniform))
    return tokens[scores.argmax(axis=1)].tolist()


def random_case(random):
    size = random.choice([1, 2, 15, 16, 17, 257, 1000, 5003, 50257], p=[0.12] * 8 + [0.04])
    logits = random.normal(random.choice([0, -100, 30]), random.choice([0.1, 2, 8]), size)
    shape = random.choice(["plain", "tied", "rising"])
    logits = {"plain": logits, "tied": logits.round(), "rising": np.sort(logits)}[shape]
    sampling = Sampling(
        random.choice([0, 0.3, 1, 2, 50]),
        random.choice([0, 0, 1, 2, 40, 900, 5_000_000]),
        random.choice([1, 1, 0.9513, 0.5137, 0.0123, 0]),
        random.choice([0, 0, 0.001, 0.05, 1]),
        random.integers(2**64, dtype=np.uint64),
    )
    return np.float64(np.float32(logits)), sampling


def test_draws_and_logprobs_equal_numpy():
    random = np.random.default_rng(0)
    cases = [random_case(random) for _ in range(500)]
    for (logits, sampling), draws in zip(cases, sample(cases, 8), strict=True):
        assert draws["token"].tolist() == expected_tokens(logits, sampling, 8), sampling
        assert np.abs(draws["logprob"] - log_softmax(logits)[draws["token"]]).max() < 1e-5


@pytest.mark.parametrize(
    "sampling",
    [Sampling(), Sampling(0.7, top_k=12), Sampling(1.5, top_p=0.8), Sampling(3, min_p=0.1, seed=9)],
    ids=str,
)
def test_draws_follow_the_distribution(sampling):
    n_draws = 40_000
    logits = np.random.default_rng(2).normal(size=50)
    counts = np.bincount(sample([(logits, sampling)], n_draws)["token"][0], minlength=50)
    tokens = kept_tokens(logits, sampling)
    assert counts[tokens].sum() == n_draws

    def chi_square(temperature):
        expected = n_draws * np.exp(log_softmax(logits[tokens] / temperature))
        return ((counts[tokens] - expected) ** 2 / expected).sum()

    # Wilson and Hilferty's approximation of the 99.9th percentile.
    variance = 2 / (9 * (len(tokens) - 1))
    limit = (len(tokens) - 1) * (1 - variance + 3.09 * variance**0.5) ** 3
    assert chi_square(sampling.temperature) < limit < chi_square(sampling.temperature * 1.5)


@pytest.mark.parametrize("temperature", [1e-4, 1e-5, 1e-30])
def test_tiny_temperatures_are_greedy(temperature):
    logits = np.random.default_rng(3).normal(size=300) * 10
    assert (sample([(logits, Sampling(temperature))], 50)["token"] == logits.argmax()).all()


def test_logits_that_are_not_finite_give_no_token():
    cases = [
        (np.where(np.arange(37) == place, value, 1.0), Sampling(temperature))
        for place in (0, 20, 36)
        for value in (np.nan, np.inf, -np.inf)
        for temperature in (0, 1)
    ]
    assert (sample(cases, 1)["token"] == -1).all()


def test_the_largest_finite_logits_give_a_token():
    draws = sample([([-3e38, 3e38] + [-3e38] * 30, Sampling(1e-3, top_p=p)) for p in (1, 0.5)], 4)
    assert (draws["token"] == 1).all()
    assert (draws["logprob"] == 0).all()
