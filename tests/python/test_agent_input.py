"""Bad input to /v1/messages and /v1/responses."""

import functools
import json
import operator
import random

import pytest
from agent_requests import CITY, call

TEXT = {"type": "text", "text": "Hi"}
FORMAT = {"type": "json_schema", "schema": CITY}
FUNCTION = {"type": "function", "name": "f", "description": "d", "parameters": CITY}
USE = {"type": "tool_use", "id": "a", "name": "f", "input": {"city": "x"}}
RESULT = {"type": "tool_result", "tool_use_id": "a", "content": [TEXT], "is_error": False}
DOCUMENT = {"type": "document", "title": "t", "source": {"type": "content", "content": [TEXT]}}
GRAMMAR = {"type": "grammar", "syntax": "regex", "definition": "x+"}
MESSAGES, RESPONSES = "/v1/messages", "/v1/responses"
VALID = {
    MESSAGES: {
        "max_tokens": 50,
        "stream": False,
        "system": [TEXT],
        "messages": [
            {"role": "user", "content": [TEXT, DOCUMENT, {"type": "image"}]},
            {"role": "assistant", "content": [{"type": "thinking", "thinking": "Hm"}, USE]},
            {"role": "user", "content": [RESULT]},
        ],
        "tools": [{"name": "f", "input_schema": CITY}, {"name": "g", "description": "d"}],
        "tool_choice": {"type": "tool", "name": "f", "disable_parallel_tool_use": True},
        "thinking": {"type": "enabled", "budget_tokens": 5},
        "output_config": {"effort": "low"},
        "stop_sequences": ["z"],
        "temperature": 1,
    },
    RESPONSES: {
        "max_output_tokens": 50,
        "stream": False,
        "instructions": "Be brief",
        "input": [
            {"role": "user", "content": [{"type": "input_text", "text": "Hi"}]},
            {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm"}]},
            {"type": "function_call", "call_id": "a", "name": "f", "arguments": "{}"},
            {"type": "custom_tool_call", "call_id": "b", "name": "c", "input": "x"},
            {"type": "function_call_output", "call_id": "a", "output": "1"},
            {"type": "custom_tool_call_output", "call_id": "b", "output": "2"},
        ],
        "tools": [
            FUNCTION,
            {"type": "custom", "name": "c", "format": GRAMMAR},
            {"type": "namespace", "name": "n", "description": "d", "tools": [FUNCTION]},
        ],
        "tool_choice": "auto",
        "parallel_tool_calls": True,
        "reasoning": {"effort": "low"},
        "text": {"format": FORMAT},
    },
}
BAD = {
    MESSAGES: [
        ("messages", None),
        ("messages", []),
        ("messages", "Hi"),
        ("messages.0", None),
        ("messages.0.role", "tool"),
        ("messages.0.content", 5),
        ("messages.0.content.0", "Hi"),
        ("messages.0.content.0", USE),
        ("messages.0.content.0.text", None),
        ("messages.0.content.1.source", None),
        ("messages.1.content.1", RESULT),
        ("messages.1.content.1.input", "{}"),
        ("messages.1.content.1.name", ""),
        ("messages.2.content.0.tool_use_id", 1),
        ("messages.2.content.0.content", {}),
        ("system", 1),
        ("max_tokens", -1),
        ("max_tokens", 1.5),
        ("tools", {}),
        ("tools.0.name", "a\0b"),
        ("tools.1.name", "a\nb"),
        ("tools.0.input_schema", []),
        ("tools.0.input_schema", {"type": "object", "dependentSchemas": {"a": {"not": {}}}}),
        ("tools.1", {"name": "f"}),
        ("tool_choice", "auto"),
        ("tool_choice", {"type": "tool", "name": "h"}),
        ("tool_choice.type", "required"),
        ("thinking.type", "on"),
        ("thinking.budget_tokens", -1),
        ("output_config.effort", "huge"),
        ("output_config.format", {"type": "yaml"}),
        ("stop_sequences.0", 1),
        ("temperature", -1),
    ],
    RESPONSES: [
        ("input", None),
        ("input", 5),
        ("input.0", {"type": "item_reference", "id": "x"}),
        ("input.0.role", "tool"),
        ("input.0.content", {}),
        ("input.0.content.0.text", 1),
        ("input.1.summary", "Hm"),
        ("input.2.arguments", "[1]"),
        ("input.2.arguments", '{"a"'),
        ("input.2.call_id", None),
        ("input.3.input", {}),
        ("input.4.output", None),
        ("instructions", 1),
        ("previous_response_id", "resp_1"),
        ("conversation", "conv_1"),
        ("background", True),
        ("top_logprobs", 2),
        ("max_output_tokens", "9"),
        ("tools.0.name", None),
        ("tools.0.parameters", "{}"),
        ("tools.1", FUNCTION),
        ("tools.1.format.definition", None),
        ("tools.2", {"type": "namespace", "name": "n" * 257, "tools": []}),
        ("tools.2.tools.0", {"type": "namespace", "name": "m", "tools": []}),
        ("tools.2.tools.0.name", "a\nb"),
        ("tool_choice", "any"),
        ("tool_choice", {"type": "web_search_preview"}),
        ("tool_choice", {"type": "function", "name": "h"}),
        ("parallel_tool_calls", 1),
        ("reasoning.effort", "huge"),
        ("text.format.schema", 1),
    ],
}
ODD_VALUES = [None, True, False, 0, -1, 2**31, 1e308, "", "\0", "é" * 300, "{}", [], {}, [None]]


def replaced(body, place, value):
    body = json.loads(json.dumps(body))
    functools.reduce(operator.getitem, place[:-1], body)[place[-1]] = value
    return body


def members(value, place=()):
    """Each value within, with the way to it."""
    if isinstance(value, dict | list):
        for key, member in value.items() if isinstance(value, dict) else enumerate(value):
            yield (*place, key), member
            yield from members(member, (*place, key))


@pytest.mark.parametrize(("path", "field", "value"), [(p, *row) for p in BAD for row in BAD[p]])
def test_a_refusal_names_the_field(scripted, path, field, value):
    place = [int(key) if key.isdigit() else key for key in field.split(".")]
    name = "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in place)[1:]
    reply = scripted.post(path, replaced(VALID[path], place, value) | {"stream": True})
    assert reply.status == 400 and reply.json["error"]["type"] == "invalid_request_error"
    assert reply.json["error"]["message"].startswith(name), reply.text


@pytest.mark.parametrize("path", VALID)
def test_mutated_requests_are_answered_or_refused(scripted, path):
    scripted.script(call("f", city="x"))
    generator = random.Random(4)
    values = [value for _, value in members(VALID[path])]
    statuses = set()
    for _ in range(400):
        body = VALID[path] | {"stream": generator.random() < 0.5}
        for _ in range(generator.randint(1, 2)):
            place, _ = generator.choice(list(members(body)))
            body = replaced(body, place, generator.choice(generator.choice([ODD_VALUES, values])))
        reply = scripted.post(path, body)
        statuses.add(reply.status)
        assert reply.status == 200 or (reply.status == 400 and reply.json["error"]["message"]), body
        assert "event: error" not in reply.text and "response.failed" not in reply.text, body
    assert statuses == {200, 400} and scripted.post(path, VALID[path]).status == 200
