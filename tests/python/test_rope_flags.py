"""--rope-scaling and --rope-scale, against transformers with the config that they stand for."""

import json
import re
import shutil

import decoders
import hybrids
import latent_oracle
import latents
import numpy as np
import oracle
import pytest
from checkpoints import edit_config, read_config
from commands import ENVIRONMENT, assert_refused, penstock, penstock_json, write_babbler
from test_families import LLAMA3, TOLERANCE

TRAINED = 48
SIZES = {"vocab_size": 256, "max_position_embeddings": TRAINED}
PROMPT = "The dam held, and the water went down the penstock to the wheels."  # 65 tokens
LINEAR = {"rope_type": "linear", "factor": 3.0}
YARN = {"rope_type": "yarn", "factor": 3.0, "original_max_position_embeddings": TRAINED}
TUNED_YARN = YARN | {"factor": 2.0, "beta_fast": 3.0, "mscale": 2.0, "mscale_all_dim": 0.5}
SCALINGS = {"linear": LINEAR, "yarn": YARN}


def flags(kind=None, scale=None):
    return ["--rope-scaling", kind] * bool(kind) + ["--rope-scale", scale] * bool(scale)


def scaled(scaling):
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 500.0} | scaling}


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return write_babbler(tmp_path_factory.mktemp("babbler")) / "tokenizer.json"


@pytest.fixture
def folder(tokenizer, tmp_path):
    shutil.copy(tokenizer, tmp_path)
    return tmp_path


def save(folder, family="llama", scaling=None, **options):
    oracle.tiny_model(family, **SIZES | scaled(scaling or {}) | options).save_pretrained(folder)
    return folder


def generate(*arguments, prompt=PROMPT):
    greedy = ["--raw", "-p", prompt, "-n", 24, "--temperature", 0, "--ignore-eos"]
    return penstock_json("generate", "--device", "ref", *greedy, *arguments)


def distance(reply, logprobs_of):
    """From the log-probabilities that an oracle gives the reply's tokens."""
    n_prompt, ids = len(reply["prompt_ids"]), reply["ids"]
    rows = logprobs_of(reply["prompt_ids"] + ids)[n_prompt - 1 : -1]
    assert len(ids) == 24
    return np.abs(rows[range(len(ids)), ids] - reply["logprobs"]).max()


def with_scaling(folder, scaling):
    """transformers' model of the folder, were this scaling in its config."""
    config = read_config(folder)
    edit_config(folder, **scaled(scaling))
    model = oracle.load(folder)
    (folder / "config.json").write_text(json.dumps(config))
    return model


def distance_from(model, reply):
    return distance(reply, lambda ids: oracle.logprobs(model, ids))


def longest_sequence(folder, *arguments):
    result = penstock("generate", "-m", folder, "-p", "a", "-c", 10**6, *arguments)
    return int(re.search(rb"limit of (\d+)", result.stderr)[1])


@pytest.mark.parametrize("kind", SCALINGS)
@pytest.mark.parametrize(
    "family", ["llama", "mistral", "qwen2", "qwen3", "mixtral", "qwen3_moe", "granitemoehybrid"]
)
def test_each_family_goes_past_its_length(family, kind, folder):
    if family in hybrids.CONFIGS:
        rope = scaled({}) | {"position_embedding_type": "rope", "head_dim": 16}
        hybrids.write_random(folder, hybrids.CONFIGS[family] | SIZES | rope)
    else:
        save(folder, family, head_dim=12)
    reply = generate("-m", folder, *flags(kind, 3), "-c", 3 * TRAINED)
    assert len(reply["prompt_ids"]) > TRAINED
    assert distance_from(with_scaling(folder, SCALINGS[kind]), reply) < TOLERANCE


@pytest.mark.parametrize(
    ("name", "kind"), [("gemma3", "linear"), ("gpt_oss", "yarn"), ("qwen3_next", "yarn")]
)
def test_the_flags_replace_a_later_familys_scaling(name, kind, folder):
    """Gemma's windowed layers keep their own rope."""
    config = decoders.CONFIGS[name] | SIZES | {"rope_scaling": SCALINGS[kind]}
    model = oracle.load(decoders.write_random(folder, config))
    edit_config(folder, rope_scaling=SCALINGS[kind] | {"factor": 1.5})
    assert distance_from(model, generate("-m", folder, *flags(kind, 3))) < TOLERANCE


def test_the_context_chooses_longropes_factors(folder):
    config = decoders.PHI4_MINI | SIZES | {"original_max_position_embeddings": TRAINED}
    model = oracle.load(decoders.write_random(folder, config | {"max_position_embeddings": 200}))
    assert distance_from(model, generate("-m", folder, prompt="The dam")) < TOLERANCE
    assert_refused(penstock("generate", "-m", folder, "--raw", "-p", PROMPT), str(TRAINED))
    assert distance_from(model, generate("-m", folder, "-c", 100)) < TOLERANCE
    assert longest_sequence(folder) == 200
    assert longest_sequence(folder, *flags("linear", 2)) == 2 * TRAINED


@pytest.mark.shows_effect("rope-scaling", "rope-scale")
def test_each_setting_changes_the_result(folder):
    model = with_scaling(save(folder), YARN)
    assert distance_from(model, generate("-m", folder, *flags("yarn", 3))) < TOLERANCE
    for other in (flags("linear", 3), flags("yarn", 4)):
        assert distance_from(model, generate("-m", folder, *other)) > 100 * TOLERANCE
    assert_refused(penstock("generate", "-m", folder, "--raw", "-p", PROMPT), str(TRAINED))


DEEPSEEK_YARN = TUNED_YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}


@pytest.mark.parametrize(
    ("family", "own", "given", "equivalent"),
    [
        ("deepseek_v3", DEEPSEEK_YARN, flags(scale=5), DEEPSEEK_YARN | {"factor": 5.0}),
        ("deepseek_v3", DEEPSEEK_YARN, flags("linear", 3), LINEAR),
        ("deepseek_v32", TUNED_YARN, flags("yarn", 5), TUNED_YARN | {"factor": 5.0}),
        ("glm_moe_dsa", {}, flags("yarn", 3), YARN),
        ("glm_moe_dsa", {}, flags("linear", 3), LINEAR),
    ],
)
def test_latent_attention_and_its_indexer(family, own, given, equivalent, folder):
    config = {key: value for key, value in latents.CONFIGS[family].items() if key != "rope_scaling"}
    latents.Checkpoint(config | SIZES | scaled(own)).write(folder)
    checkpoint = latents.Checkpoint(config | SIZES | scaled(equivalent))
    reply = generate("-m", folder, *given)  # the MTP layer drafts
    assert (
        distance(reply, lambda ids: latent_oracle.Reference(checkpoint, ids).logprobs) < TOLERANCE
    )


# The config's scaling, the flags, the scaling that they come to, and the longest sequence.
CORNERS = {
    "a-scale-alone-is-linear": ({}, flags(scale=2.5), LINEAR | {"factor": 2.5}, 120),
    "a-scale-alone-keeps-yarn": (TUNED_YARN, flags(scale=4), TUNED_YARN | {"factor": 4.0}, 192),
    "a-smaller-scale": (YARN, flags(scale=2), YARN | {"factor": 2.0}, 96),
    "a-new-linear-factor": (LINEAR, flags(scale=2), LINEAR | {"factor": 2.0}, 96),
    "a-kind-alone-keeps-the-factor": (YARN, flags("linear"), LINEAR, 144),
    "yarn-for-linear": (LINEAR, flags("yarn"), YARN, 144),
    "the-configs-own-kind": (TUNED_YARN, flags("yarn"), TUNED_YARN, 96),
    "none": (YARN, flags("none"), {}, 48),
    "none-of-none": ({}, flags("none", 1), {}, 48),
    "dynamic": (LINEAR | {"rope_type": "dynamic"}, flags("yarn", 3), YARN, 144),
}


@pytest.mark.parametrize("case", CORNERS)
def test_what_the_flags_leave_out_comes_from_the_config(case, folder):
    own, given, equivalent, longest = CORNERS[case]
    save(folder, scaling=own)
    if own.get("rope_type") == "yarn":  # as published: the length is the stretched one
        edit_config(folder, max_position_embeddings=int(own["factor"] * TRAINED))
    reply = generate("-m", folder, *given, prompt=PROMPT[: longest - 24])
    assert distance_from(with_scaling(folder, equivalent), reply) < TOLERANCE
    assert longest_sequence(folder, *given) == longest


@pytest.mark.parametrize("kind", SCALINGS)
def test_a_stretch_goes_on_top_of_llama3s_frequencies(kind, folder):
    llama3 = LLAMA3 | {"original_max_position_embeddings": 16}
    model = oracle.load(save(folder, scaling=llama3))
    short = generate("-m", folder, *flags("none"), prompt=PROMPT[:20])
    assert distance_from(model, short) < TOLERANCE

    plain, stretched = (with_scaling(folder, s).model.rotary_emb for s in ({}, SCALINGS[kind]))
    model.model.rotary_emb.inv_freq *= stretched.inv_freq / plain.inv_freq
    model.model.rotary_emb.attention_scaling = stretched.attention_scaling
    assert distance_from(model, generate("-m", folder, *flags(kind, 3))) < TOLERANCE
    assert longest_sequence(folder, *flags(kind, 3)) == 3 * TRAINED


@pytest.mark.usefixtures("small_device")
def test_a_config_with_random_weights(folder):
    bench = ["bench", "--config", save(folder) / "config.json", "--prompt-tokens", 2 * TRAINED]
    bench += ["--decode-tokens", 8]
    assert_refused(penstock(*bench), str(TRAINED))
    result = penstock(*bench, *flags("yarn", 3))
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (flags("yarn"), "needs a --rope-scale"),
        (flags("linear"), "needs a --rope-scale"),
        (flags("none", 2), "--rope-scale 2 needs --rope-scaling linear or yarn"),
    ],
)
def test_flags_that_stretch_nothing_are_refused(given, message, folder):
    assert_refused(penstock("generate", "-m", save(folder), "-p", "a", *given), message)


@pytest.mark.parametrize("family", ["gpt2", "granitemoehybrid", "nemotron_h"])
def test_a_model_without_rope(family, folder):
    if family == "gpt2":
        oracle.tiny_model(family, vocab_size=256).save_pretrained(folder)
    else:
        hybrids.write_random(folder, hybrids.CONFIGS[family] | {"vocab_size": 256})
    for given in (flags(scale=2), flags("yarn")):
        assert_refused(penstock("generate", "-m", folder, "-p", "a", *given), "has no rope")
    assert generate("-m", folder, *flags("none"))["ids"] == generate("-m", folder)["ids"]


@pytest.mark.parametrize("draft", ["itself", "no-factor", "no-rope"])
def test_a_draft_model_is_stretched_if_it_can_be(draft, folder, tokenizer):
    other = folder / "draft"
    given = flags("yarn") if draft == "no-factor" else flags("yarn", 3)
    save(folder, scaling=YARN if draft == "no-factor" else {})
    if draft == "no-rope":
        oracle.tiny_model("gpt2", vocab_size=256, n_positions=TRAINED).save_pretrained(other)
    else:
        save(other)
    shutil.copy(tokenizer, other)
    prompt = PROMPT if draft == "itself" else PROMPT[: TRAINED - 8]  # the reply outgrows the draft
    drafting = ["--draft-model", other, "--draft-min", 3, "--draft-max", 3]
    reply = generate("-m", folder, *given, *drafting, prompt=prompt)
    assert distance_from(with_scaling(folder, YARN), reply) < TOLERANCE
    assert reply["timings"]["draft_n"] > 0
    if draft == "itself":
        assert reply["timings"]["draft_n_accepted"] == reply["timings"]["draft_n"]


def test_quantize_bakes_nothing_in(folder, monkeypatch):
    save(folder, hidden_size=64, num_attention_heads=4)
    assert penstock("quantize", "-m", folder, "-o", folder / "plain").returncode == 0
    for name, value in {"PENSTOCK_ROPE_SCALING": "yarn", "PENSTOCK_ROPE_SCALE": "3"}.items():
        monkeypatch.setitem(ENVIRONMENT, name, value)
    assert penstock("quantize", "-m", folder, "-o", folder / "other").returncode == 0
    for path in (folder / "plain").iterdir():
        assert path.read_bytes() == (folder / "other" / path.name).read_bytes()
    assert longest_sequence(folder / "other") == 3 * TRAINED  # the variables do count elsewhere
