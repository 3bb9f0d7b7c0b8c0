"""Bad requests to OpenAI's and llama-server's routes."""

import copy
import json
import random

import pytest
from serving import HELLO

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
GOOD = {
    CHAT: {"messages": HELLO},
    COMPLETIONS: {"prompt": "x"},
    "/completion": {"prompt": "x"},
    "/tokenize": {"content": "x"},
    "/detokenize": {"tokens": [1]},
    "/apply-template": {"messages": HELLO},
}
TOOL = {"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}


def history(arguments):
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": arguments}}
    result = {"role": "tool", "tool_call_id": "1", "content": "2"}
    return [*HELLO, {"role": "assistant", "tool_calls": [call]}, result]


# The fields, and the one that the error names if that isn't the first.
BAD_ANYWHERE = [
    {"model": 5},
    {"stream": "yes"},
    {"stream_options": True},
    ({"stream_options": {"include_usage": 1}}, "stream_options.include_usage"),
    {"max_tokens": -5},
    {"max_completion_tokens": 1.5},
    {"n_predict": "10"},
    {"n": 0},
    {"n": 1025},
    {"n_probs": 21},
    {"seed": "1"},
    {"seed": 1e30},
    {"temperature": -0.1},
    {"temperature": 1e39},
    {"top_k": 2.5},
    {"top_p": 1.01},
    {"min_p": True},
    {"repeat_penalty": 0},
    {"repetition_penalty": 1e-60},
    {"repeat_last_n": -2},
    ({"dry_sequence_breakers": [""]}, "dry_sequence_breakers[0]"),
    ({"dry_sequence_breakers": ["x" * 257]}, "dry_sequence_breakers[0]"),
    {"dry_sequence_breakers": ["x"] * 65},
    {"stop": 5},
    {"stop": ["x"] * 65},
    {"stop": "x" * 1025},
    ({"stop": ["x", None]}, "stop[1]"),
    ({"stop_token_ids": [10**6]}, "stop_token_ids[0]"),
    {"stop_token_ids": [1] * 1025},
    {"min_tokens": -1},
    {"logit_bias": {"1000000": 1}},
    {"logit_bias": {"-1": 1}},
    ({"logit_bias": {"5": "much"}}, "logit_bias.5"),
    ({"logit_bias": [[5]]}, "logit_bias[0]"),
    {"logit_bias": [[id, False] for id in range(265)]},
    {"samplers": ["top_p", "top_k"]},
    {"samplers": "ktp"},
    {"samplers": "kk"},
    {"samplers": "q"},
    ({"samplers": ["magic"]}, "samplers[0]"),
    {"mirostat": 2},
    {"dynatemp_range": 0.5},
    {"min_keep": 5},
    {"lora": [{"id": 0, "scale": 1}]},
    {"best_of": 3, "n": 2},
    {"use_beam_search": True},
    {"truncate_prompt_tokens": 5},
    {"guided_regex": "a+"},
    ({"structured_outputs": {"regex": "a+"}}, "structured_outputs.regex"),
    ({"response_format": {"type": "yaml"}}, "response_format.type"),
    ({"response_format": {"type": "json_schema"}}, "response_format.schema"),
    {"json_schema": {"type": "object"}, "grammar": 'root ::= "a"'},
    {"json_schema": {"type": "colour"}},
    {"guided_json": "{"},
    {"guided_choice": []},
    {"grammar": "root ::= missing"},
    {"chat_template_kwargs": "{}"},
    {"thinking_budget_tokens": -2},
    {"cache_salt": 5},
]
BAD = {
    CHAT: [
        *BAD_ANYWHERE,
        {"messages": None},
        {"messages": []},
        {"messages": "Hello"},
        ({"messages": history("[1]")}, "messages[1].tool_calls[0].function.arguments"),
        ({"messages": history('{"n":')}, "messages[1].tool_calls[0].function.arguments"),
        {"top_logprobs": 5000000, "logprobs": True},
        {"top_logprobs": 2},
        {"logprobs": 2},
        {"tools": "f"},
        {"tool_choice": "any", "tools": [TOOL]},
        {"tool_choice": "required"},
        ({"tool_choice": {"type": "function"}}, "tool_choice.function.name"),
        {"reasoning_effort": "utmost"},
        {"functions": [TOOL["function"]]},
        {"modalities": ["text", "audio"]},
    ],
    COMPLETIONS: [
        *BAD_ANYWHERE,
        {"prompt": None},
        {"prompt": ""},
        {"prompt": []},
        {"prompt": 5},
        ({"prompt": [1, -1]}, "prompt[1]"),
        ({"prompt": [[1], [2, 265]]}, "prompt[1][1]"),
        ({"prompt": ["a", ""]}, "prompt[1]"),
        {"prompt": ["a"] * 513, "n": 2},
        {"logprobs": 21},
        {"suffix": "end"},
    ],
    "/completion": [*BAD_ANYWHERE, {"response_fields": ["content"]}],
    "/tokenize": [
        {"content": None},
        {"content": 5},
        {"parse_special": False, "content": "<think>"},
    ],
    "/detokenize": [{"tokens": None}, {"tokens": "a"}, ({"tokens": [265]}, "tokens[0]")],
    "/apply-template": [{"messages": None}],
}


@pytest.mark.parametrize("route", BAD)
def test_a_bad_field_is_named_and_the_next_request_succeeds(scripted, route):
    wrong = []
    for case in BAD[route]:
        fields, param = case if isinstance(case, tuple) else (case, next(iter(case)))
        reply = scripted.post(route, GOOD[route] | fields)
        error = reply.json.get("error", {})
        found = (reply.status, error.get("type"), error.get("param"))
        if found != (400, "invalid_request_error", param):
            wrong.append((str(fields)[:80], reply.text[:200]))
        assert scripted.post(route, GOOD[route]).status == 200
    assert not wrong


def test_biases_have_a_limit(scripted):
    body = GOOD[COMPLETIONS] | {"logit_bias": [["x" * 1024, 1]] * 1024 + [[1, 1]]}
    message = scripted.post(COMPLETIONS, body).json["error"]["message"]
    assert message == "logit_bias[1024] is beyond the limit of 1048576 biases"


def test_a_refusal_states_the_limit_and_spares_a_running_stream(scripted):
    scripted.script("Hello", stalls=True)
    with scripted.stream(COMPLETIONS, GOOD[COMPLETIONS]) as stream:
        assert stream.response.status == 200
        body = GOOD[CHAT] | {"logprobs": True, "top_logprobs": 5000000, "stream": True}
        refusal = scripted.post(CHAT, body)
        scripted.script("Hello")
        events = [event for event in stream if event.data][:-1]
    assert refusal.status == 400 and "0 to 20" in refusal.json["error"]["message"]
    assert "".join(event.data["choices"][0]["text"] for event in events) == "Hello"


@pytest.mark.parametrize("body", [b"", b"{", b"[]", b'{"prompt": "\xff"}'])
def test_a_broken_body(scripted, body):
    reply = scripted.post(COMPLETIONS, body)
    assert (reply.status, reply.json["error"]["type"]) == (400, "invalid_request_error")


OPTIONS = {
    "stream": False,
    "stream_options": {"include_usage": True, "continuous_usage_stats": True},
    "max_tokens": 30,
    "n": 2,
    "seed": 1,
    "stop": ["z", "lo"],
    "stop_token_ids": [7],
    "min_tokens": 1,
    "temperature": 0.5,
    "top_k": 5,
    "top_p": 0.9,
    "xtc_probability": 0.5,
    "repetition_penalty": 1.1,
    "frequency_penalty": 0.1,
    "dry_multiplier": 1,
    "dry_base": 2,
    "dry_sequence_breakers": ["\n"],
    "samplers": ["penalties", "dry", "top_k", "top_p", "xtc", "temperature"],
    "logit_bias": [[5, 1], ["ab", False]],
    "return_token_ids": True,
    "n_probs": 2,
}
SCHEMA = {"type": "object", "properties": {"a": {"type": "integer"}}, "required": ["a"]}
FULL_CHAT = OPTIONS | {
    "messages": history('{"n": 1}'),
    "tools": [TOOL],
    "tool_choice": {"type": "function", "function": {"name": "f"}},
    "parallel_tool_calls": False,
    "logprobs": True,
    "top_logprobs": 2,
    "reasoning_effort": "low",
    "thinking_budget_tokens": 3,
    "chat_template_kwargs": {"enable_thinking": True},
}
FORMAT = {"type": "json_schema", "json_schema": {"name": "a", "schema": SCHEMA}}
FULL = [
    (CHAT, FULL_CHAT),
    (CHAT, FULL_CHAT | {"stream": True, "tool_choice": "auto", "response_format": FORMAT}),
    (COMPLETIONS, OPTIONS | {"prompt": ["a😀", [1, "b"]], "echo": True, "logprobs": 3}),
    (COMPLETIONS, OPTIONS | {"prompt": "a", "stream": True, "guided_choice": ["a", "b"]}),
    ("/completion", OPTIONS | {"prompt": [1, 2], "stream": True, "logit_bias": {"5": 1, "a": 2}}),
    ("/tokenize", {"content": ["é", 5], "with_pieces": True, "parse_special": False}),
    ("/detokenize", {"tokens": [200, 97, 256]}),
    ("/apply-template", FULL_CHAT),
]
VALUES = [None, True, False, 0, 1, -1, 2, 20, 264, 2**31, -(2**63), 10**30, 0.5, 1e-40, 3e38, 1e308]
VALUES += ["", "a", "\0", "😀", "\ud800", "<think>", "x" * 2000, [], [None], [[]], [0], ["a"], {}]
VALUES += [{"": None}, {"type": "function"}, float("nan"), float("-inf")]


def places(value):
    """Every (container, key) inside a value."""
    if isinstance(value, dict | list):
        for key in list(value) if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from places(value[key])


@pytest.mark.parametrize("route, good", FULL, ids=[route for route, _ in FULL])
def test_no_change_to_a_body_is_the_servers_fault(scripted, route, good):
    generator = random.Random(json.dumps(good))
    assert scripted.post(route, good).status == 200
    statuses = set()
    for _ in range(120):
        body = copy.deepcopy(good)
        for _ in range(generator.choice([1, 1, 2])):
            container, key = generator.choice(list(places(body)))
            container[key] = copy.deepcopy(generator.choice(VALUES))
        reply = scripted.post(route, body)
        assert reply.status in (200, 400), (body, reply.text)
        for part in reply.text.split("\n\n"):
            if part not in ("", ":", "data: [DONE]"):
                parsed = json.loads(part.removeprefix("data: "))
                assert ("error" in parsed) == (reply.status == 400), (body, part)
        statuses.add(reply.status)
    assert statuses == {200, 400}
