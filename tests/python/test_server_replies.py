"""From a scripted model's tokens to a reply: characters, stops, limits and the thinking budget."""

import json
import random
import re

import jsonschema
import pytest
from serving import END, HELLO, Server, write_tiny_model

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
TOOL = {"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}
CALL = '<tool_call>\n{"name": "f", "arguments": {"a": "STOP"}}\n</tool_call>'
SCHEMA = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}
FORMAT = {"type": "json_schema", "json_schema": {"name": "n", "schema": SCHEMA}}


def accepted(server, path, body):
    reply = server.post(path, body)
    assert reply.status == 200, reply.text
    return reply.json


def complete(server, **fields):
    """Text, finish reason and count of tokens, which a stream must agree with."""
    body = {"prompt": "x", "max_tokens": 200} | fields
    whole = accepted(server, COMPLETIONS, body)
    *chunks, last, done = server.events(
        COMPLETIONS, body | {"stream_options": {"include_usage": True}}
    )
    (choice,) = whole["choices"]
    assert "".join(chunk.data["choices"][0]["text"] for chunk in chunks) == choice["text"]
    assert chunks[-1].data["choices"][0]["finish_reason"] == choice["finish_reason"]
    assert (last.data["choices"], last.data["usage"], done.data) == ([], whole["usage"], "[DONE]")
    return choice["text"], choice["finish_reason"], whole["usage"]["completion_tokens"]


def chat(server, **fields):
    """The message and its usage. A stream must have the same reasoning and content."""
    body = {"messages": HELLO, "max_tokens": 200} | fields
    whole = accepted(server, CHAT, body)
    message = whole["choices"][0]["message"]
    deltas = [event.data["choices"][0]["delta"] for event in server.events(CHAT, body)[:-1]]
    for key in ["reasoning_content", "content"]:
        message[key] = message.get(key) or ""
        assert "".join(delta.get(key) or "" for delta in deltas) == message[key]
    return message, whole["usage"]


def refusal(server, path, body):
    reply = server.post(path, body)
    assert reply.status == 400, reply.text
    assert server.post(COMPLETIONS, {"prompt": "x"}).status == 200
    return reply.json["error"]["message"]


def test_emoji_in_two_tokens(scripted):
    scripted.script("a😀b")
    assert complete(scripted) == ("a😀b", "stop", 5)
    assert complete(scripted, max_tokens=2) == ("a\ufffd", "length", 2)


@pytest.mark.parametrize(
    ("stops", "text", "n_tokens"),
    [
        (["two"], "one ", 7),
        (["three", "two"], "one ", 7),
        (["e", "one"], "", 3),  # both end together, and the one that begins first wins
        (["one two", "e t"], "on", 5),
        (["twelve", "three!"], "one two😀 three", 16),  # false starts, one of them at the end
        (["😀"], "one two", 9),
    ],
)
def test_stop_strings(scripted, stops, text, n_tokens):
    scripted.script("one two😀 three")
    assert complete(scripted, stop=stops) == (text, "stop", n_tokens)


def test_random_stop_strings(scripted):
    rng = random.Random(1)

    def draw(most):
        return "".join(rng.choices("abé\n", k=rng.randint(1, most)))

    for _ in range(40):
        text, stops = draw(30), [draw(4) for _ in range(3)]
        scripted.script(text)
        ids, expected = scripted.encode(text), text
        for count in range(1, len(ids) + 1):
            so_far = scripted.tokenizer.decode(ids[:count])
            if found := re.search("|".join(stops), so_far):
                expected = so_far[: found.start()]
                break
        assert complete(scripted, stop=stops)[0] == expected, (text, stops)


def test_stops_leave_reasoning_and_calls_alone(scripted):
    scripted.script(f"<think>no STOP here</think>{CALL}")
    message, _ = chat(scripted, tools=[TOOL], stop="STOP")
    assert message["reasoning_content"] == "no STOP here"
    assert json.loads(message["tool_calls"][0]["function"]["arguments"]) == {"a": "STOP"}
    scripted.script("<think>no STOP here</think>yes STOP there")
    assert chat(scripted, stop="STOP")[0]["content"] == "yes "


def test_special_tokens_are_left_out_unless_wanted_or_a_stop(scripted):
    scripted.script("a<|im_start|>b")
    assert complete(scripted) == ("ab", "stop", 4)
    assert complete(scripted, skip_special_tokens=False) == ("a<|im_start|>b", "stop", 4)
    assert complete(scripted, stop="<|im_start|>") == ("a", "stop", 2)


def test_stop_token_ids(scripted):
    scripted.script("abcd")
    assert complete(scripted, stop_token_ids=[ord("c")]) == ("ab", "stop", 3)


def test_min_tokens_holds_off_every_kind_of_stop(scripted):
    scripted.script("ab")
    assert complete(scripted, min_tokens=5, temperature=0) == ('ab"""', "stop", 6)
    scripted.script("a.bc.d")
    assert complete(scripted, min_tokens=3, stop=".") == ("a.bc", "stop", 5)
    assert complete(scripted, min_tokens=3, stop_token_ids=[ord(".")], temperature=0)[2] == 4
    assert "min_tokens" in refusal(
        scripted, COMPLETIONS, {"prompt": "x", "min_tokens": 3, "max_tokens": 2}
    )


@pytest.mark.parametrize("constraint", [{}, {"grammar": 'root ::= "yes"'}])
def test_ignore_eos_reaches_the_limit(scripted, constraint):
    scripted.script("yes")
    assert complete(scripted, ignore_eos=True, max_tokens=64, **constraint) == ("yes", "length", 64)
    assert complete(scripted, **constraint) == ("yes", "stop", 4)


def test_a_grammar_may_end_before_min_tokens(scripted):
    assert complete(scripted, grammar='root ::= "no"', min_tokens=9) == ("no", "stop", 3)


def test_no_tokens_at_all(scripted):
    assert complete(scripted, max_tokens=0) == ("", "length", 0)


def test_more_choices_than_slots(scripted):
    scripted.script("a", "bb", "ccc")
    reply = accepted(scripted, COMPLETIONS, {"prompt": ["x", "yz"], "n": 21})
    assert [choice["text"] for choice in reply["choices"]] == ["a", "bb", "ccc"] * 14
    assert (reply["usage"]["prompt_tokens"], reply["usage"]["completion_tokens"]) == (3, 14 * 9)


def test_call_ids_differ_under_one_seed(scripted):
    scripted.script(f"{CALL}\n{CALL}")
    messages = [chat(scripted, tools=[TOOL], seed=1)[0] for _ in range(2)]
    assert len({call["id"] for message in messages for call in message["tool_calls"]}) == 4


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"n": 1024, "max_tokens": 16000}, "lower max_tokens"),
        ({"prompt": ["x", "y"], "n": 1000}, "1024"),
        ({"prompt": "x" * 16385}, "16385 tokens, but the context holds only 16384"),
        ({"prompt": ["x", ""]}, "prompt[1]"),
        ({"grammar": "root ::= missing"}, "grammar: "),
        ({"json_schema": {"not": {"pattern": "a"}}}, "json_schema: "),
    ],
)
def test_refusals_come_before_a_stream(scripted, fields, words):
    assert words in refusal(scripted, COMPLETIONS, {"prompt": "x", "stream": True} | fields)


@pytest.mark.parametrize(
    ("template", "words"), [(None, "has no chat template"), ("{% if %}", "template")]
)
def test_a_model_that_cannot_chat_still_completes(tmp_path, template, words):
    model = write_tiny_model(tmp_path / "model", template=None)
    if template:
        (model / "chat_template.jinja").write_text(template)
    with Server(model) as server:
        assert words in refusal(server, CHAT, {"messages": HELLO})


# ---- The thinking budget ----


@pytest.mark.parametrize(
    ("budget", "reasoning"),
    [(0, ""), (3, "abc"), (4, "abc😀"), (5, "abc😀"), (6, "abc😀d"), (100, "abc😀def")],
)
def test_thinking_budget(scripted, budget, reasoning):
    scripted.script("<think>abc😀def</think>Four")
    message, usage = chat(scripted, thinking_budget_tokens=budget)
    assert (message["reasoning_content"], message["content"]) == (reasoning, "Four")
    assert usage["completion_tokens_details"]["reasoning_tokens"] == len(scripted.encode(reasoning))


def test_thinking_budget_leaves_an_answer_alone(scripted):
    scripted.script("No thought at all")
    assert chat(scripted, thinking_budget_tokens=0)[0]["content"] == "No thought at all"


@pytest.mark.parametrize("budget", [0, 3])
def test_thinking_budget_under_a_grammar(scripted, budget):
    scripted.script('<think>abcdef</think>{"n": 4}')
    message, _ = chat(scripted, thinking_budget_tokens=budget, response_format=FORMAT)
    assert message["reasoning_content"] == "abcdef"[:budget]
    jsonschema.validate(json.loads(message["content"]), SCHEMA)
    scripted.script(f"<think>abcdef</think>{CALL}")
    message, _ = chat(scripted, thinking_budget_tokens=budget, tools=[TOOL], tool_choice="required")
    assert message["reasoning_content"] == "abcdef"[:budget]
    assert message["tool_calls"][0]["function"]["name"] == "f"


@pytest.mark.shows_effect("reasoning-budget")
def test_the_servers_budget_with_markers_of_many_tokens(tmp_path):
    model = write_tiny_model(tmp_path, markers=[END, "<|im_start|>"])
    with Server(model, "--reasoning-budget", 3, scripted=True) as server:
        server.script("<think>abcXYZ")
        message, _ = chat(server)
        assert (message["reasoning_content"], message["content"]) == ("abc", "XYZ")
        assert chat(server, thinking_budget_tokens=-1)[0]["reasoning_content"] == "abcXYZ"


@pytest.mark.shows_effect("chat-template-kwargs")
def test_a_requests_template_variables_go_over_the_servers(tmp_path):
    template = tmp_path / "template.jinja"
    template.write_text("{{ a }} {{ b }} {{ enable_thinking }} {{ messages[0].content }}")
    model = write_tiny_model(tmp_path / "model", template)
    defaults = json.dumps({"a": 1, "b": 2, "enable_thinking": False})
    with Server(model, "--chat-template-kwargs", defaults) as server:
        for own, prompt in [
            ({"b": 3, "enable_thinking": True}, "1 3 True Hello"),
            (None, "1 2 False Hello"),
        ]:
            body = {"messages": HELLO, "chat_template_kwargs": own}
            assert accepted(server, "/apply-template", body)["prompt"] == prompt
