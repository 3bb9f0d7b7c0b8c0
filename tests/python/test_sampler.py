"""The host's sampler against sampler_oracle, transformers and the exact distribution."""

import struct
import subprocess

import numpy as np
import pytest
from checkpoints import log_softmax
from paths import DRIVERS
from sampler_oracle import Case, Sampling, expected_tokens, final_logits, gumbel_noise

SELECT, REJECTION = ROUTES = (0, 1)
TOKEN_LOGPROB = [("token", "<i4"), ("logprob", "<f4")]
SAMPLED = np.dtype(
    [*TOKEN_LOGPROB, ("confirms", "?"), ("rounds", "<i4"), ("top", TOKEN_LOGPROB, 20)], align=True
)


def encode(case, n_draws, route, target, n_top):
    size = len(case.logits)
    sets = [case.breakers, case.spared, case.mask]
    present = [part is not None for part in (case.bias, *sets)]
    parts = [
        struct.pack("<10i", size, n_draws, len(case.history), target, n_top, route, *present),
        struct.pack("<fffi ffii fi5f f?3x 4xQi4x", *case.sampling),
        np.float32(case.logits).tobytes(),
        np.int32(case.history).tobytes(),
        b"" if case.bias is None else np.float32(case.bias).tobytes(),
    ]
    for members in sets:
        if members is not None:
            parts.append(np.packbits(np.pad(members, (0, -size % 32)), bitorder="little").tobytes())
    return b"".join(parts)


def sample(cases, n_draws, route=SELECT, target=-1, n_top=0):
    """For each case, the draws with its seed and the n_draws - 1 seeds after it."""
    request = b"".join(encode(case, n_draws, route, target, n_top) for case in cases)
    reply = subprocess.run([DRIVERS / "sample"], input=request, capture_output=True, check=True)
    return np.frombuffer(reply.stdout, SAMPLED).reshape(len(cases), n_draws)


def random_logits(random, size):
    logits = random.normal(random.choice([0, -20, 30]), random.choice([0.1, 2, 8]), size)
    shape = random.choice(["plain", "tied", "rising"])
    logits = {"plain": logits, "tied": logits.round(), "rising": np.sort(logits)}[shape]
    return np.float64(np.float32(logits))


def random_history(random, logits):
    """Likely tokens, in phrases that repeat."""
    likely = np.argsort(-logits)[:6]
    phrases = [random.choice(likely, random.integers(1, 6)) for _ in range(3)]
    return np.concatenate([phrases[i] for i in random.integers(3, size=random.integers(1, 30))])


def stage_settings(random, size):
    """Each stage's fields of a Sampling. The shares avoid the exact fractions that ties give."""
    pick = random.choice
    return {
        "bias": {},
        "mask": {},
        "repeat": {"repeat_penalty": pick([0.7, 1.1, 2]), "repeat_last_n": pick([-1, 1, 5, 64])},
        "frequency": {"frequency_penalty": pick([-0.21, 0.43]), "repeat_last_n": pick([-1, 9])},
        "presence": {"presence_penalty": pick([-1.3, 2.7]), "repeat_last_n": pick([-1, 0, 3])},
        "dry": {
            "dry_multiplier": pick([0.83, 4.1, 19.3]),
            "dry_base": pick([0.9, 1, 1.1, 1.1, 1.75, 1.75, 1.75]),
            "dry_allowed_length": pick([0, 1, 1, 2, 4]),
            "dry_penalty_last_n": pick([-1, -1, -1, -1, 0, 6, 20, 40]),
        },
        "top_n_sigma": {"top_n_sigma": pick([0.31, 1.13, 2.71])},
        "top_k": {"top_k": min(pick([1, 2, 5, 40, 900]), size - 1)},
        "typical": {"typical_p": pick([0, 0.2137, 0.9013])},
        "top_p": {"top_p": pick([0, 0.0123, 0.5137, 0.9513])},
        "min_p": {"min_p": pick([0.001, 0.05, 0.7, 1])},
        "xtc": {"xtc_probability": pick([0.5, 1]), "xtc_threshold": pick([0.0031, 0.1013, 0.6])},
    }


STAGES = list(stage_settings(np.random.default_rng(0), 1))


def random_case(random, stages):
    size = random.choice([1, 2, 15, 16, 17, 257, 1000, 5003], p=[0.03] * 2 + [0.186] * 5 + [0.01])
    logits = random_logits(random, size)
    settings = stage_settings(random, size)
    sampling = Sampling(
        temperature=random.choice([0, 0.3, 1, 2, 50], p=[0.1, 0.2, 0.2, 0.25, 0.25]),
        temperature_first=random.random() < 0.5,
        seed=random.integers(2**63),
        choice=random.integers(3),
        **{name: value for stage in stages for name, value in settings[stage].items()},
    )
    bias = random.choice([0, 0, 0, 1.53, -3.17, -np.inf], size)
    mask = random.random(size) < 0.5
    always = random.integers(size)
    bias[always], mask[always] = 0, True
    return Case(
        logits,
        sampling,
        random_history(random, logits),
        bias=bias if "bias" in stages else None,
        breakers=random.random(size) < random.choice([0, 0.15]),
        spared=random.random(size) < 0.3,
        mask=mask if "mask" in stages else None,
    )


def assert_draws_equal_the_oracle(cases, n_draws=24):
    expected = [expected_tokens(case, n_draws) for case in cases]
    for route in ROUTES:
        for case, draws, tokens in zip(cases, sample(cases, n_draws, route), expected, strict=True):
            assert draws["token"].tolist() == tokens, case.sampling
    return expected


@pytest.mark.parametrize("stage", STAGES)
def test_each_stage_equals_numpy(stage):
    random = np.random.default_rng(STAGES.index(stage))
    cases = [random_case(random, [stage]) for _ in range(50)]
    with_stage = assert_draws_equal_the_oracle(cases)
    kept = ("temperature", "temperature_first", "seed", "choice")
    n_changed = 0
    for case, tokens in zip(cases, with_stage, strict=True):
        neutral = Sampling(**{name: getattr(case.sampling, name) for name in kept})
        n_changed += tokens != expected_tokens(Case(case.logits, neutral, case.history), 24)
    assert n_changed >= 10


def test_stages_together_equal_numpy():
    random = np.random.default_rng(100)
    subsets = [[stage for stage in STAGES if random.random() < 0.5] for _ in range(250)]
    assert_draws_equal_the_oracle([random_case(random, stages) for stages in subsets])


@pytest.mark.parametrize("cuts", [{"top_p": 0.83, "min_p": 0.07}, {"typical_p": 0.61}], ids=str)
def test_temperature_first_equals_transformers(cuts):
    """transformers runs typical last, so that stage is compared without top-p and min-p."""
    import torch
    import transformers as hf

    classes = {
        "top_p": hf.TopPLogitsWarper,
        "min_p": hf.MinPLogitsWarper,
        "typical_p": hf.TypicalLogitsWarper,
    }
    random = np.random.default_rng(101)
    cases, expected = [], []
    for temperature in np.geomspace(0.2, 5, 30).tolist():
        logits = np.float64(np.float32(random.normal(-4, 2, 300)))
        sampling = Sampling(1.3, repeat_last_n=-1, top_k=50, temperature=temperature, **cuts)
        case = Case(
            logits, sampling._replace(temperature_first=True), random_history(random, logits)
        )
        processors = [
            hf.RepetitionPenaltyLogitsProcessor(1.3),
            hf.TemperatureLogitsWarper(temperature),
            hf.TopKLogitsWarper(50),
            *(classes[name](value) for name, value in cuts.items()),
        ]
        scores = hf.LogitsProcessorList(processors)(
            torch.tensor(case.history[None]), torch.tensor(logits[None])
        )
        cases.append(case)
        expected.append((scores.numpy() + gumbel_noise(case, 100, np.arange(300))).argmax(axis=1))
    for route in ROUTES:
        np.testing.assert_array_equal(sample(cases, 100, route)["token"], expected)


def test_logprobs_targets_and_alternatives_are_the_models_own():
    random = np.random.default_rng(102)
    cases = [random_case(random, STAGES) for _ in range(80)]
    cases = [case for case in cases if len(case.logits) >= 20]
    drawn, scored = sample(cases, 1, n_top=20)[:, 0], sample(cases, 1, target=7)[:, 0]
    for case, draw, score in zip(cases, drawn, scored, strict=True):
        logprobs = log_softmax(case.logits)
        assert score["token"] == 7
        assert (
            draw["top"]["token"].tolist() == np.argsort(-case.logits, kind="stable")[:20].tolist()
        )
        for found in (draw, score, draw["top"]):
            assert np.abs(found["logprob"] - logprobs[found["token"]]).max() < 1e-5


def fits(tokens, probabilities):
    """Pearson's chi-square test, which a true sampler passes 999 times in 1000."""
    counts = np.bincount(tokens, minlength=len(probabilities))
    possible = probabilities > 0
    assert not counts[~possible].any()
    expected = len(tokens) * probabilities[possible]
    assert len(expected) > 2
    assert expected.min() > 5
    # Wilson and Hilferty's approximation of the 99.9th percentile.
    variance = 2 / (9 * (len(expected) - 1))
    limit = (len(expected) - 1) * (1 - variance + 3.09 * variance**0.5) ** 3
    return ((counts[possible] - expected) ** 2 / expected).sum() < limit


def distribution(case):
    chance = case.sampling.xtc_probability
    struck, whole = (np.exp(log_softmax(final_logits(case, xtc))) for xtc in (True, False))
    return chance * struck + (1 - chance) * whole


N_DRAWS = 20_000
BELL = np.float64(np.float32(np.random.default_rng(2).normal(size=50)))
DISTRIBUTIONS = {
    "plain": Sampling(),
    "top-k": Sampling(temperature=0.7, top_k=12),
    "top-p": Sampling(temperature=1.5, top_p=0.8),
    "min-p": Sampling(temperature=3, min_p=0.1),
    "joint": Sampling(temperature=0.8, top_k=20, top_p=0.9, min_p=0.05),
    "joint-first": Sampling(temperature=0.8, top_k=20, top_p=0.9, temperature_first=True),
    "history": Sampling(1.2, 0.1, 0.3, dry_multiplier=0.8, top_n_sigma=2.5),
    "typical-xtc": Sampling(typical_p=0.9, xtc_probability=0.4, xtc_threshold=0.04),
}


@pytest.mark.parametrize("name", DISTRIBUTIONS)
def test_draws_follow_the_distribution(name):
    case = Case(BELL, DISTRIBUTIONS[name], np.tile(np.argsort(-BELL)[:3], 2))
    for route in ROUTES:
        assert fits(sample([case], N_DRAWS, route)["token"][0], distribution(case))


def test_the_chi_square_test_fails_wrong_samplers():
    case = Case(BELL, DISTRIBUTIONS["joint"])
    too_warm = case._replace(sampling=case.sampling._replace(temperature=0.88))
    assert not fits(sample([too_warm], N_DRAWS)["token"][0], distribution(case))

    logits, noise = final_logits(case, False), gumbel_noise(case, N_DRAWS, np.arange(len(BELL)))
    assert fits((logits + noise).argmax(axis=1), distribution(case))
    assert not fits((logits - noise).argmax(axis=1), distribution(case))
    # A rejection sampler that gives up after one round, and takes the best token.
    candidates = (BELL / 0.8 + noise).argmax(axis=1)
    impatient = np.where(np.isfinite(logits[candidates]), candidates, BELL.argmax())
    assert not fits(impatient, distribution(case))


@pytest.mark.parametrize("temperature", [1e-4, 1e-5, 1e-30])
@pytest.mark.parametrize("first", [False, True])
def test_tiny_temperatures_are_greedy(temperature, first):
    case = Case(BELL * 10, Sampling(temperature=temperature, temperature_first=first))
    assert (sample([case], 50)["token"] == BELL.argmax()).all()


@pytest.mark.parametrize("route", ROUTES)
def test_the_strictest_filters_leave_one_token(route):
    strictest = {"top_n_sigma": 1e-30, "top_k": 1, "top_p": 0, "min_p": 1}
    alone = [Sampling(**{name: value}) for name, value in strictest.items()]
    together = Sampling(**strictest, typical_p=0, xtc_probability=1, xtc_threshold=0)
    cases = [Case(BELL, sampling) for sampling in (*alone, together)]
    assert (sample(cases, 50, route)["token"] == BELL.argmax()).all()
    xtc = Case(BELL, Sampling(xtc_probability=1, xtc_threshold=0))
    assert (sample([xtc], 50, route)["token"] == BELL.argmin()).all()


def test_logits_that_are_not_finite_give_no_token():
    cases = [
        Case(np.where(np.arange(37) == place, value, 1.0), Sampling(temperature=temperature))
        for place in (0, 20, 36)
        for value in (np.nan, np.inf, -np.inf)
        for temperature in (0, 1)
    ]
    for target in (-1, 5):
        assert (sample(cases, 1, target=target)["token"] == -1).all()


def test_the_largest_finite_logits_give_a_token():
    logits = [-3e38, 3e38] + [-3e38] * 30
    draws = sample([Case(logits, Sampling(temperature=1e-3, top_p=p)) for p in (1, 0.5)], 4)
    assert (draws["token"] == 1).all()
    assert (draws["logprob"] == 0).all()
