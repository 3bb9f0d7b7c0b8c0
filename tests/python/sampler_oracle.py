"""The sampler's chain as docs/sampling.md defines it, in float64 and with sorts. A token that is
no longer a candidate has the logit minus infinity."""

from typing import NamedTuple

import numpy as np
from checkpoints import log_softmax

GOLDEN = np.uint64(0x9E3779B97F4A7C15)


class Sampling(NamedTuple):
    """The fields of ps_sampling, with every stage off."""

    repeat_penalty: float = 1
    frequency_penalty: float = 0
    presence_penalty: float = 0
    repeat_last_n: int = 64
    dry_multiplier: float = 0
    dry_base: float = 1.75
    dry_allowed_length: int = 2
    dry_penalty_last_n: int = -1
    top_n_sigma: float = 0
    top_k: int = 0
    typical_p: float = 1
    top_p: float = 1
    min_p: float = 0
    xtc_probability: float = 0
    xtc_threshold: float = 0.1
    temperature: float = 1
    temperature_first: bool = False
    seed: int = 0
    choice: int = 0


class Case(NamedTuple):
    """The history ends with the sampled row's token. The three sets are arrays of booleans."""

    logits: np.ndarray
    sampling: Sampling
    history: np.ndarray = np.zeros(1, int)
    bias: np.ndarray | None = None
    breakers: np.ndarray | None = None
    spared: np.ndarray | None = None
    mask: np.ndarray | None = None


def window(history, last_n):
    return history if last_n < 0 else history[max(len(history) - last_n, 0) :]


def penalise(logits, history, sampling):
    counts = np.bincount(window(history, sampling.repeat_last_n), minlength=len(logits))
    factor = np.where(logits > 0, 1 / sampling.repeat_penalty, sampling.repeat_penalty)
    offset = counts * sampling.frequency_penalty + sampling.presence_penalty
    return np.where(counts > 0, logits * factor - offset, logits)


def dry(logits, history, breakers, sampling):
    if sampling.dry_multiplier == 0 or sampling.dry_base < 1:
        return logits
    tokens = window(history, sampling.dry_penalty_last_n).tolist()
    breaks = [breakers is not None and breakers[token] for token in tokens]
    since_breaker = breaks[::-1].index(True) if any(breaks) else len(tokens)
    penalties = np.zeros_like(logits)
    for place in range(1, len(tokens)):
        lengths = range(min(place, since_breaker) + 1)
        n = max(n for n in lengths if tokens[place - n : place] == tokens[len(tokens) - n :])
        if n >= sampling.dry_allowed_length and not breaks[place]:
            power = sampling.dry_base ** (n - sampling.dry_allowed_length)
            penalties[tokens[place]] = max(
                penalties[tokens[place]], sampling.dry_multiplier * power
            )
    return logits - penalties


def keep(logits, tokens):
    kept = np.full_like(logits, -np.inf)
    kept[tokens] = logits[tokens]
    return kept


def ranked(logits):
    """The candidates, best first, and their log-probabilities."""
    order = np.argsort(-logits, kind="stable")[: np.isfinite(logits).sum()]
    return order, log_softmax(logits[order])


def top_n_sigma(logits, n):
    return keep(logits, logits >= logits.max() - n * logits[np.isfinite(logits)].std())


def typical(logits, share):
    tokens, logprobs = ranked(logits)
    entropy = -(np.exp(logprobs) * logprobs).sum()
    order = np.lexsort((tokens, np.abs(-logprobs - entropy)))
    mass = np.cumsum(np.exp(logprobs[order]))
    return keep(logits, tokens[order][: np.searchsorted(mass, share, side="right") + 1])


def top_p(logits, share):
    tokens, logprobs = ranked(logits)
    return keep(logits, tokens[: np.searchsorted(np.cumsum(np.exp(logprobs)), share) + 1])


def xtc(logits, threshold, spared):
    tokens, logprobs = ranked(logits)
    removed = np.isin(np.arange(len(logits)), tokens[np.exp(logprobs) >= threshold][:-1])
    return keep(logits, ~removed if spared is None else ~removed | spared)


def temper(logits, temperature):
    return logits / temperature if temperature > 0 else keep(logits, logits.argmax())


def final_logits(case, xtc_strikes):
    sampling = case.sampling
    logits = case.logits if case.bias is None else case.logits + case.bias
    logits = logits if case.mask is None else keep(logits, case.mask)
    logits = dry(penalise(logits, case.history, sampling), case.history, case.breakers, sampling)
    if sampling.temperature_first:
        logits = temper(logits, sampling.temperature)
    if sampling.top_n_sigma > 0:
        logits = top_n_sigma(logits, sampling.top_n_sigma)
    if sampling.top_k > 0:
        logits = keep(logits, ranked(logits)[0][: sampling.top_k])
    if sampling.typical_p < 1:
        logits = typical(logits, sampling.typical_p)
    if sampling.top_p < 1:
        logits = top_p(logits, sampling.top_p)
    if sampling.min_p > 0:
        logits = keep(logits, logits >= logits.max() + np.log(sampling.min_p))
    if xtc_strikes and sampling.xtc_threshold <= 0.5:
        logits = xtc(logits, sampling.xtc_threshold, case.spared)
    return logits if sampling.temperature_first else temper(logits, sampling.temperature)


def mix(x):
    x = (x ^ x >> 30) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ x >> 27) * np.uint64(0x94D049BB133111EB)
    return x ^ x >> 31


def uniforms(case, n_draws, tokens):
    """[n_draws, tokens], for the case's seed and those after it."""
    seeds = np.uint64(case.sampling.seed) + np.arange(n_draws, dtype=np.uint64)
    place = np.uint64(case.sampling.choice << 32 | len(case.history) - 1)
    streams = mix(mix(seeds + GOLDEN) ^ place)
    return (mix(streams[:, None] + GOLDEN * np.uint64(tokens + 1)) >> 16 | 1) / 2**48


def gumbel_noise(case, n_draws, tokens):
    return -np.log(-np.log1p(-uniforms(case, n_draws, tokens)))


def expected_tokens(case, n_draws):
    def draw(xtc_strikes):
        logits = final_logits(case, xtc_strikes)
        tokens = np.flatnonzero(np.isfinite(logits))
        return tokens[(logits[tokens] + gumbel_noise(case, n_draws, tokens)).argmax(axis=1)]

    strikes = uniforms(case, n_draws, np.array([-1]))[:, 0] < case.sampling.xtc_probability
    return (np.where(strikes, draw(True), draw(False)) if strikes.any() else draw(False)).tolist()
