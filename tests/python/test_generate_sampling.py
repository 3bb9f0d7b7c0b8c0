"""The sampler's flags, defaults and log-probabilities, through generate on a tiny random model."""

import functools
import math

import pytest
from claims import case
from commands import assert_refused, penstock, penstock_json, variant, write_babbler
from tokenizers import Tokenizer

PROMPT = "one two one two one three, one two: one two one three, one two one two one three, one"
NO_CUTS = ("--top-k", 0, "--top-p", 1, "--min-p", 0)


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return write_babbler(tmp_path_factory.mktemp("babbler"))


@pytest.fixture(scope="module")
def id_of(base):
    tokenizer = Tokenizer.from_file(str(base / "tokenizer.json"))
    return lambda character: tokenizer.encode(character).ids[0]


@pytest.fixture(scope="module")
def reference(base):
    import oracle

    return oracle.load(base)


@functools.cache
def generate(model, *flags):
    usual = ["--raw", "-p", PROMPT, "-n", 64, "--seed", 1]
    return penstock_json("generate", "-m", model, *usual, *flags)


def ids(model, *flags):
    return generate(model, *flags)["ids"]


def with_config(base, tmp_path, **keys):
    return variant(base, tmp_path / "m", {"generation_config.json": keys})


# ---- Against transformers ----


@pytest.mark.shows_effect("top-logprobs", "prompt-logprobs")
@pytest.mark.parametrize("step_tokens", [0, 7])
def test_logprobs_and_alternatives_match_transformers(base, reference, step_tokens):
    import oracle

    # Whatever the sampler does to the logits, what is reported is the model's own.
    stages = ["--temperature", 3, "--repeat-penalty", 1.5, "--logit-bias", "5+3", "--top-k", 3]
    wanted = ["--prompt-logprobs", "--top-logprobs", 20, "--step-tokens", step_tokens]
    result = generate(base, "--device", "ref", "-n", 5, *stages, *wanted)
    tokens = result["prompt_ids"] + result["ids"]
    first, *logprobs = result["prompt_logprobs"] + result["logprobs"]
    first_top, *tops = result["prompt_top_logprobs"] + result["top_logprobs"]
    assert first is None and first_top is None and len(tokens) == len(PROMPT) + 5

    rows = oracle.logprobs(reference, tokens[:-1])
    for row, token, logprob, top in zip(rows, tokens[1:], logprobs, tops, strict=True):
        listed = {entry["id"]: entry["logprob"] for entry in top}
        assert logprob == pytest.approx(row[token], abs=1e-3)
        assert list(listed.values()) == pytest.approx(sorted(row, reverse=True)[:20], abs=1e-3)
        assert list(listed.values()) == pytest.approx(row[list(listed)], abs=1e-3)
        assert listed.get(token, logprob) == logprob  # evaluations compare them exactly


@pytest.mark.parametrize("prompt, n_tokens", [("a", 0), ("abcdef", 0), ("abcdef", 1)])
def test_a_prompt_is_scored_with_little_or_no_reply(base, prompt, n_tokens):
    result = generate(base, "-p", prompt, "-n", n_tokens, "--prompt-logprobs")
    entries = result["prompt_logprobs"] + result["logprobs"]
    assert len(entries) == len(prompt) + n_tokens and result["finish_reason"] == "length"
    assert entries[0] is None and all(entry < 0 for entry in entries[1:])
    assert "top_logprobs" not in result and "prompt_top_logprobs" not in result


def test_the_models_repetition_penalty_and_bans_match_transformers(base, reference, tmp_path):
    import torch

    banned = ids(base, "--temperature", 0)[0]
    keys = {"do_sample": False, "repetition_penalty": 1.4, "suppress_tokens": [banned, 9999]}
    model = with_config(base, tmp_path, **keys)
    long = ["--device", "ref", "-n", 160]
    result = generate(model, *long)
    prompt = torch.tensor([result["prompt_ids"]])
    expected = reference.generate(prompt, max_new_tokens=160, eos_token_id=None, **keys)
    expected = expected[0, len(PROMPT) :].tolist()
    assert result["ids"] == expected

    stated = ["--temperature", 0, "--repeat-penalty", 1.4, "-l", f"{banned}-inf", *long]
    assert ids(base, *stated, "--repeat-last-n", -1) == expected
    assert ids(base, *stated) == ids(model, *long, "--repeat-last-n", 64) != expected


# ---- Each flag ----

LOOPING = ("--top-k", 2)
PENALISED = (*LOOPING, "--repeat-penalty", 2)
DRY = (*LOOPING, "--dry-multiplier", 0.5)
EAGER_DRY = (*DRY, "--dry-allowed-length", 0)

# A setting, a value, llama.cpp's default, and the flags beside which the two differ.
STAGES = [
    ("repeat_penalty", 2, 1, ("--repeat-last-n", 64)),
    ("frequency_penalty", 2, 0, ()),
    ("presence_penalty", -2, 0, ()),
    ("repeat_last_n", 3, 64, PENALISED),
    ("dry_multiplier", 9, 0, ("--dry-allowed-length", 0)),
    ("dry_base", 50, 1.75, EAGER_DRY),
    ("dry_allowed_length", 0, 2, DRY),
    ("dry_penalty_last_n", 2, -1, EAGER_DRY),
    ("top_n_sigma", 0.2, -1, ()),
    ("top_k", 2, 40, ("--top-p", 1, "--min-p", 0, "--temperature", 9)),
    ("typical_p", 0.3, 1, ()),
    ("top_p", 0.3, 0.95, ("--min-p", 0, "--temperature", 9)),
    ("min_p", 0.7, 0.05, ("--temperature", 9)),
    ("xtc_probability", 1, 0, ()),
    ("xtc_threshold", 0.3, 0.1, ("--xtc-probability", 1)),
    ("temperature", 3, 0.8, ()),
]


@pytest.mark.parametrize(
    "key, value, usual, beside",
    [case(row[0].replace("_", "-"), *row) for row in STAGES],
)
def test_a_stage_follows_its_flag_else_the_model(base, tmp_path, key, value, usual, beside):
    flag = "--" + key.replace("_", "-")
    model = with_config(base, tmp_path, **{key: value})
    assert ids(base, *beside, flag, value) == ids(model, *beside) != ids(base, *beside)
    assert ids(model, *beside, flag, usual) == ids(base, *beside)


def test_llama_cpps_other_spellings(base):
    assert ids(base, "--top-nsigma", 0.2) == ids(base, "--top-n-sigma", 0.2)
    assert ids(base, "--typical", 0.3) == ids(base, "--typical-p", 0.3)


@pytest.mark.shows_effect("temperature-first")
def test_temperature_first_matters_only_to_the_cuts(base):
    hot = ("--temperature", 3)
    assert ids(base, *hot, "--temperature-first") != ids(base, *hot)
    assert ids(base, *hot, *NO_CUTS, "--temperature-first") == ids(base, *hot, *NO_CUTS)


@pytest.mark.shows_effect("logit-bias")
def test_biases_add_up_and_a_ban_wins(base):
    assert set(ids(base, "--logit-bias", "9+100")) == {9}
    assert set(ids(base, "-l", "9+100", "-l", "8=80", "-l", "8=80")) == {8}
    assert ids(base, "-l", "9+100", "-l", "9-100") == ids(base)
    assert 9 not in ids(base, "-l", "9-inf", "-l", "9+100")


@pytest.mark.parametrize(
    "breakers, exempt",
    [
        pytest.param([], '\n:"*', id="default"),
        case("dry-sequence-breaker", ["x", r"\n"], "x\n"),
        pytest.param(["x", "none"], "", id="none"),
    ],
)
def test_dry_exempts_the_breakers(base, id_of, breakers, exempt):
    flags = ["-n", 8, "--dry-multiplier", 1000]
    flags += [word for breaker in breakers for word in ("--dry-sequence-breaker", breaker)]
    for character in '\n:"*x':
        text = generate(base, *flags, "-l", f"{id_of(character)}+100")["text"]
        assert (text == character * 8) == (character in exempt)


@pytest.mark.parametrize("character, is_spared", [("\n", True), ("!", True), ("a", False)])
def test_xtc_spares_newlines_and_stop_tokens(base, id_of, tmp_path, character, is_spared):
    model = with_config(base, tmp_path, eos_token_id=id_of("!"))
    # At this temperature the two biased tokens have about 60% and 40%.
    flags = ["--temperature-first", "--temperature", 100, "--xtc-probability", 1, "--ignore-eos"]
    flags += ["-l", f"{id_of(character)}+10040", "-l", f"{id_of('b')}+10000"]
    assert set(generate(model, *flags)["text"]) == ({character, "b"} if is_spared else {"b"})


def test_run_takes_the_flags_too(base, id_of):
    result = penstock("run", base, "-n", 3, "-l", f"{id_of('z')}+100", stdin=b"a\nb\n")
    assert result.stdout == b"zzz\nzzz\n"


def test_the_flags_reach_the_benchmarks_engine(base):
    flags = ["bench", "-m", base, "-p", 0, "-n", 2, "--repeats", 1, "--dry-multiplier", 1]
    assert_refused(penstock(*flags, "-l", "256+1"), "logit_bias", "256")


# ---- Values that have broken other engines ----


@pytest.mark.parametrize("top_k", [256, 1000000, 5000000, 2**31 - 1, 2**32 + 1, -1])
def test_a_top_k_that_cannot_bind_is_off(base, top_k):
    assert ids(base, "--temperature", 1, "--top-k", top_k) == ids(base, "--temp", 1, "--top-k", 0)


@pytest.mark.parametrize("temperature", [1e-4, 1e-5, 1e-30, 1e-60])
@pytest.mark.parametrize("order", [(), ("--temperature-first",)], ids=["last", "first"])
def test_a_tiny_temperature_is_greedy(base, temperature, order):
    result = generate(base, "-n", 16, "--temperature", temperature, *order)
    assert result["ids"] == ids(base, "--temperature", 0)[:16]
    assert all(map(math.isfinite, result["logprobs"]))


def test_seeds_give_different_replies(base):
    for seeds in [range(1, 6), [-1] * 5]:
        flags = [("--temperature", 1, "--seed", seed) for seed in seeds]
        assert len({tuple(generate.__wrapped__(base, *row)["ids"]) for row in flags}) == 5


@pytest.mark.parametrize(
    "flags, words",
    [
        (["--repeat-penalty", 0], ["--repeat-penalty", "above 0"]),
        (["--repeat-last-n", -2], ["--repeat-last-n", "-1"]),
        (["--xtc-probability", 2], ["--xtc-probability", "0 to 1"]),
        (["--logit-bias", "256+1"], ["logit_bias", "256", "255"]),
        (["--logit-bias", "hello+1"], ["--logit-bias", "ID+BIAS"]),
        ([f"--logit-bias={token}-inf" for token in range(256)], ["bans every token"]),
        (["--dry-sequence-breaker", "a" * 257], ["dry_breakers", "256"]),
        (["--top-logprobs", 5000000, "--json"], ["--top-logprobs", "20"]),
        (["--top-logprobs", 1], ["--top-logprobs needs --json"]),
        (["--prompt-logprobs"], ["--prompt-logprobs needs --json"]),
    ],
)
def test_a_bad_value_gets_one_line(base, flags, words):
    assert_refused(penstock("generate", "-m", base, "--raw", "-p", "a", *flags), *words)


@pytest.mark.parametrize(
    "key, value",
    [("repetition_penalty", 0), ("typical_p", "1"), ("top_k", 1.5), ("suppress_tokens", 3)],
)
def test_a_bad_value_of_the_models_is_refused_by_name(base, tmp_path, key, value):
    model = with_config(base, tmp_path, **{key: value})
    assert_refused(penstock("generate", "-m", model, "-p", "a"), "generation_config.json", key)
