"""/v1/completions, and the sampler's fields."""

import json

import pytest
from commands import penstock_json
from serving import END

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the SDK's word on this route

ROUTE = "/v1/completions"
LISTS = ["tokens", "token_logprobs", "top_logprobs", "text_offset"]


@pytest.fixture(params=["whole", "streamed"])
def complete(request, scripted):
    """The choices, either at once or put together from a stream."""
    client = scripted.openai()

    def complete(prompt, **fields):
        fields |= {"model": "any", "prompt": prompt}
        if request.param == "whole":
            return client.completions.create(**fields).to_dict()["choices"]
        choices = {}
        for chunk in client.completions.create(**fields, stream=True):
            [part] = chunk.to_dict()["choices"]
            choice = choices.setdefault(part["index"], part)
            if choice is not part:
                assert choice["finish_reason"] is None
                choice["text"] += part["text"]
                choice["finish_reason"] = part["finish_reason"]
                for name in part["logprobs"] or []:
                    choice["logprobs"][name] += part["logprobs"][name]
        return [choices[index] for index in range(len(choices))]

    with client:
        yield complete


@pytest.mark.parametrize(
    "prompt, texts",
    [
        ("ab", ["ab"]),
        ([97, 98], ["ab"]),
        (["ab", "c"], ["ab", "c"]),
        ([[97, 98], [99]], ["ab", "c"]),
        ([97, "bc", 100], ["abcd"]),
    ],
    ids=str,
)
def test_each_shape_of_prompt(scripted, complete, prompt, texts):
    scripted.script("!", "?")
    choices = complete(prompt, echo=True, n=2)
    assert [choice["text"] for choice in choices] == [t + end for t in texts for end in "!?"]


def test_echo_scores_all_but_the_first_token(scripted, complete):
    scripted.script("")  # lm-eval needs an entry for the generated token even if it is the end
    [choice] = complete("a😀bcd", echo=True, logprobs=1, max_tokens=1)
    tokens, scores, tops, offsets = (choice["logprobs"][name] for name in LISTS)
    assert choice["text"] == "a😀bcd"
    assert tokens == ["a", r"bytes:\xf0\x9f", r"bytes:\x98\x80", "b", "c", "d", END]
    assert offsets == [0, 1, 2, 2, 3, 4, 5]
    assert (scores[0], tops[0]) == (None, None)
    assert [top[token] for token, top in zip(tokens[1:], tops[1:], strict=True)] == scores[1:]


def test_a_prompt_can_be_only_scored(complete):
    [choice] = complete("abc", echo=True, logprobs=0, max_tokens=0)
    assert (choice["text"], choice["finish_reason"]) == ("abc", "length")
    assert [len(choice["logprobs"][name]) for name in LISTS] == [3] * 4


def test_a_cached_prompt_is_scored_all_the_same(tiny):
    body = {"prompt": "scored twice " * 8, "echo": True, "logprobs": 20, "max_tokens": 1, "seed": 1}
    first, second = (tiny.post(ROUTE, body).json["choices"][0]["logprobs"] for _ in range(2))
    assert first == second and len(first["tokens"]) == len(body["prompt"]) + 1
    assert all(len(top) in (20, 21) for top in first["top_logprobs"][1:])


def test_what_ends_a_reply(scripted, complete):
    def ending(**fields):
        [choice] = complete("x", extra_body=fields)
        return choice["text"], choice["finish_reason"]

    scripted.script("one<think>two")
    assert ending() == ("onetwo", "stop")
    assert ending(skip_special_tokens=False, stop="tw") == ("one<think>", "stop")
    assert ending(stop_token_ids=scripted.encode("e")) == ("on", "stop")
    assert ending(n_predict=2) == ("on", "length")
    assert ending(ignore_eos=True, max_tokens=20)[1] == "length"
    assert ending(min_tokens=20, max_tokens=20)[1] == "length"


def test_the_context_is_the_limit(tiny):
    reply = tiny.post(ROUTE, {"prompt": [7] * 4084, "ignore_eos": True}).json
    assert (reply["usage"]["total_tokens"], reply["choices"][0]["finish_reason"]) == (
        4096,
        "length",
    )

    refusal = tiny.post(ROUTE, {"prompt": [7] * 5000, "stream": True})
    error = refusal.json["error"]
    assert refusal.status == 400 and "5000" in error["message"] and "4096" in error["message"]
    assert (error["type"], error["code"]) == (
        "exceed_context_size_error",
        "context_length_exceeded",
    )
    assert (error["n_prompt_tokens"], error["n_ctx"]) == (5000, 4096)


# ---- The sampler ----

SAMPLED = {"prompt": "abcabc", "seed": 5, "max_tokens": 60, "ignore_eos": True}


def sample(server, **fields):
    reply = server.post(ROUTE, SAMPLED | fields | {"return_token_ids": True})
    assert reply.status == 200, reply.text
    return reply.json["choices"][0]["token_ids"]


@pytest.mark.parametrize(
    "fields, flags",
    [
        ({"seed": 2**64 - 2}, None),
        ({"temperature": 2.5}, None),
        ({"top_k": 3}, None),
        ({"top_p": 0.3}, None),
        ({"min_p": 0.7}, None),
        ({"typical_p": 0.2}, None),
        ({"top_n_sigma": 0.3}, None),
        ({"xtc_probability": 0.9, "xtc_threshold": 0.02}, None),
        ({"repeat_penalty": 3, "repeat_last_n": 30}, None),
        ({"frequency_penalty": -1}, None),
        ({"presence_penalty": -2}, None),
        ({"dry_multiplier": 9, "dry_base": 2, "dry_allowed_length": 1, "temperature": 0}, None),
        ({"repetition_penalty": 0.5}, "--repeat-penalty 0.5 --repeat-last-n -1"),
        ({"samplers": ["top_k"]}, "--top-p 1 --min-p 0 --temperature 1"),
        ({"samplers": "etkpm", "temperature": 0.2}, "--temperature 0.2 --temperature-first"),
        ({"logit_bias": {"97": 4.5}}, "--logit-bias 97+4.5"),
        ({"logit_bias": {"ab": 4}}, "--logit-bias 97+4 --logit-bias 98+4"),
        ({"logit_bias": [["ab", 6], [97, False]]}, "--logit-bias 97-inf --logit-bias 98+6"),
    ],
    ids=str,
)
def test_a_field_does_what_its_flag_does(tiny, fields, flags):
    flags = flags or " ".join(f"--{k.replace('_', '-')} {v}" for k, v in fields.items())
    common = ["--raw", "-p", "abcabc", "--seed", 5, "-n", 60, "--ignore-eos"]
    expected = penstock_json("generate", "-m", tiny.model, *common, *flags.split())["ids"]
    # DRY has work only in a reply that repeats itself, as a greedy one does.
    plain = {"temperature": 0} if "dry_multiplier" in fields else {}
    assert sample(tiny, **fields) == expected != sample(tiny, **plain)


@pytest.mark.parametrize("top_p", [1.0, 0.9, None])
def test_any_whole_top_k_beyond_the_vocabulary_keeps_every_token(tiny, top_p):
    expected = sample(tiny, top_k=0, top_p=top_p)
    for top_k in [1000000, 2**31, 2**32 + 1, 2**64, 10**40, 1e300, -1]:
        assert sample(tiny, top_k=top_k, top_p=top_p) == expected


def test_seeds(tiny):
    assert sample(tiny, seed=-2) == sample(tiny, seed=2**64 - 2) != sample(tiny, seed=2**63 - 1)
    assert sample(tiny, seed=-1) != sample(tiny, seed=-1)
    choices = tiny.post(ROUTE, SAMPLED | {"n": 3, "return_token_ids": True}).json["choices"]
    assert choices[0]["token_ids"] == sample(tiny)
    assert len({json.dumps(choice["token_ids"]) for choice in choices}) == 3


def test_fields_that_ask_for_nothing_are_accepted(tiny):
    order = "penalties dry top_n_sigma top_k typ_p top_p min_p xtc temperature".split()
    neutral = {"mirostat": 0, "mirostat_tau": 5, "dynatemp_range": 0.0, "min_keep": 0, "lora": []}
    neutral |= {"samplers": order, "suffix": "", "best_of": 1, "use_beam_search": False}
    neutral |= {"repetition_penalty": 1.0, "logprobs": None, "logit_bias": {}, "stop": []}
    assert sample(tiny, **neutral) == sample(tiny)
    assert sample(tiny, samplers="xyedskpmt") == sample(tiny)  # the first two are off
    defaults = tiny.get("/props").json["default_generation_settings"]["params"]
    assert sample(tiny, **defaults | SAMPLED) == sample(tiny)
