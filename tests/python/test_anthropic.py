"""/v1/messages, with Anthropic's SDK and in the shapes that Claude Code sends."""

import json
import re

import anthropic
import jsonschema
import pytest
from agent_requests import (
    CITY,
    COUNT,
    LAST_WORDS,
    OMITTED,
    cache_chat,
    call,
    chat_call,
    chat_tool,
    checked_events,
    whole_pages,
)
from anthropic.types import ErrorResponse, Message, RawMessageStreamEvent
from pydantic import TypeAdapter
from serving import HELLO, Server

PATH = "/v1/messages"
EVENT = TypeAdapter(RawMessageStreamEvent)
ASK = {"model": "claude-sonnet", "max_tokens": 200, "messages": HELLO}
TOOLS = [
    {"name": "weather", "description": "The weather", "input_schema": CITY},
    {"name": "count", "input_schema": COUNT},
]
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
DELTAS = {
    "text": {"text_delta"},
    "thinking": {"thinking_delta", "signature_delta"},
    "tool_use": {"input_json_delta"},
}


def text(words):
    return {"type": "text", "text": words}


def client(server, key="none"):
    return anthropic.Anthropic(base_url=server.url, api_key=key, max_retries=0)


def create(server, **fields):
    reply = server.post(PATH + "?beta=true", ASK | fields)
    assert reply.status == 200, reply.text
    return Message.model_validate_json(reply.body, strict=True)


def stream(server, watch=None, **fields):
    """The events, after checking their order."""
    events = checked_events(server, PATH, ASK | fields, EVENT, watch)
    order = "".join(event["type"] + " " for event in events if event["type"] != "ping")
    block = "content_block_start (content_block_delta )*content_block_stop "
    assert re.fullmatch(f"message_start ({block})*message_delta message_stop ", order)
    kinds = []
    for event in events:
        if event["type"] == "content_block_start":
            kinds.append(event["content_block"]["type"])
        if event["type"] == "content_block_delta":
            assert event["delta"]["type"] in DELTAS[kinds[-1]]
        assert event.get("index", len(kinds) - 1) == len(kinds) - 1
    return events


def accumulate(server, **fields):
    stream(server, **fields)
    with client(server).messages.stream(**ASK | fields) as events:
        return events.get_final_message()


def prompt_tokens(message):
    return message.usage.input_tokens + message.usage.cache_read_input_tokens


either_way = pytest.mark.parametrize("ask", [create, accumulate])


def test_a_trained_model_answers_alike_streamed_or_not(smollm):
    question = [{"role": "user", "content": "What is the capital of France?"}]
    request = ASK | {"messages": question, "max_tokens": 12, "extra_body": {"temperature": 0}}
    messages = client(smollm).messages
    whole = messages.create(**request)
    with messages.stream(**request) as events:
        assert "".join(events.text_stream) == whole.content[0].text
        streamed = events.get_final_message()
    assert "Paris" in whole.content[0].text
    count = messages.count_tokens(model="any", messages=question).input_tokens
    assert count == prompt_tokens(whole) == prompt_tokens(streamed)
    assert streamed.usage.cache_read_input_tokens == whole_pages(count) > 0


@either_way
def test_thinking_text_and_calls(scripted, ask):
    calls = call("weather", city='Zürich "😀"') + "\n" + call("count", n=2)
    scripted.script(f"<think>abc</think>Let me see.{calls}")
    message = ask(scripted, tools=TOOLS, thinking={"type": "adaptive"})
    thinking, words, first, second = message.content
    assert (thinking.thinking, words.text) == ("abc", "Let me see.") and thinking.signature
    assert (first.name, first.input) == ("weather", {"city": 'Zürich "😀"'})
    assert (second.name, second.input) == ("count", {"n": 2}) and first.id != second.id
    assert message.stop_reason == "tool_use"
    assert 3 <= message.usage.output_tokens_details.thinking_tokens <= 5  # with its two markers


@either_way
@pytest.mark.parametrize(
    ("fields", "words", "reason", "sequence"),
    [
        ({}, ["one two"], "end_turn", None),
        ({"max_tokens": 2}, ["on"], "max_tokens", None),
        ({"max_tokens": 0}, [], "max_tokens", None),
        ({"stop_sequences": ["x", " tw"]}, ["one"], "stop_sequence", " tw"),
    ],
)
def test_stop_reasons(scripted, ask, fields, words, reason, sequence):
    scripted.script("one two")
    message = ask(scripted, **fields)
    assert [block.text for block in message.content] == words
    assert (message.stop_reason, message.stop_sequence) == (reason, sequence)


@pytest.mark.parametrize("limit", [128_000, 10**12])
def test_a_huge_limit_is_clamped(scripted, limit):
    assert create(scripted, max_tokens=limit).stop_reason == "end_turn"


@either_way
def test_a_limit_cuts_a_call_short(scripted, ask):
    scripted.script(call("weather", city="x" * 100))
    request = {"tools": TOOLS, "max_tokens": 70}
    message = ask(scripted, **request)
    assert message.stop_reason == "max_tokens"
    assert [(block.name, block.input) for block in message.content] == [("weather", {})]
    pieces = [e.get("delta", {}).get("partial_json", "") for e in stream(scripted, **request)]
    assert re.fullmatch('{"city": ?"x+', "".join(pieces))  # which no agent can take for whole


@either_way
@pytest.mark.parametrize("choice", [{"type": "any"}, {"type": "tool", "name": "weather"}])
def test_forced_tools(scripted, ask, choice):
    scripted.script(call("weather", city="Oslo") if choice["type"] == "any" else "Hello")
    message = ask(scripted, tools=TOOLS, tool_choice=choice)
    assert message.stop_reason == "tool_use" and message.content[-1].name == "weather"
    jsonschema.validate(message.content[-1].input, CITY)


def test_a_trained_model_calls_the_named_tool(smollm):
    schema = CITY | {"properties": {"city": {"enum": ["Oslo", "Rome"]}}}
    tools = [TOOLS[1], TOOLS[0] | {"input_schema": schema}]
    message = create(smollm, tools=tools, tool_choice={"type": "tool", "name": "weather"}, seed=1)
    assert message.content[0].name == "weather"
    jsonschema.validate(message.content[0].input, schema)


def test_no_tools_and_one_at_a_time(scripted):
    calls = call("count", n=1) + "\n" + call("count", n=2)
    scripted.script("So." + calls)
    message = create(scripted, tools=TOOLS, tool_choice={"type": "none"})
    assert [block.text for block in message.content] == ["So."]
    scripted.script(calls)
    single = {"type": "auto", "disable_parallel_tool_use": True}
    message = create(scripted, tools=TOOLS, tool_choice=single)
    assert [block.input for block in message.content] == [{"n": 1}]


def test_a_thinking_budget_still_ends_in_an_answer(scripted):
    scripted.script("<think>" + "a" * 100 + "</think>4")
    thinking = {"type": "enabled", "budget_tokens": 10}
    assert create(scripted, thinking=thinking).content[0].thinking in ("a" * 9, "a" * 10)


@pytest.mark.parametrize("place", ["output_config", "output_format"])
def test_a_format_binds_the_answer_and_not_the_thinking(scripted, place):
    scripted.script('<think>free</think>{"city": "Oslo", "more": 1}')
    form = {"type": "json_schema", "schema": CITY}
    fields = {place: {"format": form, "effort": "max"} if place == "output_config" else form}
    thinking, answer = create(scripted, **fields).content
    assert thinking.thinking == "free" and json.loads(answer.text) == {"city": "Oslo"}


def test_disabled_thinking_reaches_the_template(scripted):
    expected = cache_chat(scripted, HELLO, chat_template_kwargs={"enable_thinking": False})
    assert prompt_tokens(create(scripted, thinking={"type": "disabled"})) == expected
    assert prompt_tokens(create(scripted)) != expected


def test_a_last_assistant_message_is_continued(scripted):
    messages = [*HELLO, {"role": "assistant", "content": [text("Well,")]}]
    expected = cache_chat(scripted, messages, continue_final_message=True)
    assert prompt_tokens(create(scripted, messages=messages)) == expected


def test_history_gives_the_prompt_of_the_same_chat(scripted):
    plain = {"type": "document", "title": "Notes", "source": {"type": "text", "data": "Buy milk"}}
    pdf = {"type": "document", "source": {"type": "base64", "data": "AAAA"}}
    results = [
        text("And?"),
        {"type": "tool_result", "tool_use_id": "a", "content": [text("Rain"), IMAGE]},
        {"type": "tool_result", "tool_use_id": "b", "content": "No", "is_error": True},
    ]
    turn = [
        {"type": "thinking", "thinking": "Hm", "signature": ""},
        {"type": "redacted_thinking", "data": "AAAA"},
        text("Looking"),
        {"type": "tool_use", "id": "a", "name": "weather", "input": {"city": "Oslo"}},
        {"type": "tool_use", "id": "b", "name": "count", "input": {}},
    ]
    messages = [
        {"role": "user", "content": [IMAGE, plain, pdf]},
        {"role": "user", "content": "Well?"},
        {"role": "assistant", "content": turn},
        {"role": "user", "content": results},
        {"role": "system", "content": [text("Mind the time")]},
        LAST_WORDS,
    ]
    calls = [chat_call("a", "weather", city="Oslo"), chat_call("b", "count")]
    shown = [OMITTED("image"), "Notes", "Buy milk", OMITTED("document"), "Well?"]
    chat = [
        {"role": "system", "content": "Be\nbrief"},
        {"role": "user", "content": "\n".join(shown)},
        {"role": "assistant", "content": "Looking", "reasoning_content": "Hm", "tool_calls": calls},
        {"role": "tool", "tool_call_id": "a", "content": "Rain\n" + OMITTED("image")},
        {"role": "tool", "tool_call_id": "b", "content": "Error:\nNo"},
        {"role": "user", "content": "And?"},
        {"role": "system", "content": "Mind the time"},
        LAST_WORDS,
    ]
    functions = [
        chat_tool("weather", description="The weather", parameters=CITY),
        chat_tool("count", parameters=COUNT),
    ]
    expected = cache_chat(scripted, chat, tools=functions)
    tools = [*TOOLS, {"type": "web_search_20250305", "name": "web_search"}]
    request = {"system": [text("Be"), text("brief")], "messages": messages, "tools": tools}
    message = create(scripted, **request)
    assert prompt_tokens(message) == expected
    assert message.usage.cache_read_input_tokens == whole_pages(expected)
    assert scripted.post(PATH + "/count_tokens", request).json == {"input_tokens": expected}
    assert re.search("left out.*image.*document.*web_search_20250305", scripted.log)


def test_claude_codes_second_turn_finds_the_first_in_the_cache(scripted):
    def turn(messages, checksum):
        header = f"x-anthropic-billing-header: cc_version=2.1.{checksum}; cch={checksum};"
        rules = text("You are a coding agent. " * 9) | {"cache_control": {"type": "ephemeral"}}
        request = ASK | {"messages": messages, "system": [text(header), rules], "tools": TOOLS}
        request |= {"max_tokens": 64000, "thinking": {"type": "adaptive"}}
        with client(scripted).messages.stream(**request, metadata={"user_id": "me"}) as events:
            return events.get_final_message()

    scripted.script("<think>Look</think>" + call("weather", city="Oslo"))
    first = turn(HELLO, "1a2b3")
    result = {"type": "tool_result", "tool_use_id": first.content[-1].id, "content": "Rain"}
    scripted.script("<think>So</think>It rains")
    second = turn([*HELLO, first.to_param(), {"role": "user", "content": [result]}], "9f8e7")
    assert (second.content[-1].text, second.stop_reason) == ("It rains", "end_turn")
    assert second.usage.cache_read_input_tokens >= whole_pages(prompt_tokens(first))


@pytest.fixture(scope="module")
def small(tiny_model):
    environment = {"PENSTOCK_KEEP_ALIVE_SECONDS": "0.01"}
    with Server(tiny_model, "--ctx-size", 128, scripted=True, environment=environment) as server:
        yield server


@pytest.mark.shows_effect("keep-alive-seconds")
def test_silence_brings_pings_and_empty_deltas(small):
    def watch(event):
        seen.append(event["delta"].get("text") if "delta" in event else event["type"])
        if seen == ["message_start", "ping"]:
            small.script("Hi", stalls=True, after=1)
        elif seen[-2:] == ["ping", ""]:
            small.script("Hi")
        assert seen[:2] == ["message_start", "ping"][: len(seen)] and seen.count("ping") < 5000

    seen = []
    small.script("Hi", stalls=True)
    stream(small, watch)
    assert "" in seen[seen.index("H") : seen.index("i")]
    small.script("Hi", step_ms=30)
    assert accumulate(small).content[0].text == "Hi"


@pytest.mark.parametrize("streams", [False, True])
def test_a_prompt_that_is_too_long(small, streams):
    request = {"model": "any", "messages": [{"role": "user", "content": "x" * 200}]}
    count = client(small).messages.count_tokens(**request).input_tokens
    with pytest.raises(anthropic.BadRequestError) as caught:
        client(small).messages.create(**request, max_tokens=1, stream=streams)
    error = ErrorResponse.model_validate(caught.value.body).error
    assert error.type == "invalid_request_error"
    assert error.message == f"prompt is too long: {count} tokens > 128 maximum"


def test_a_reply_that_fills_the_context(small):
    small.script("la ", repeats=True)
    assert create(small, max_tokens=64000).stop_reason == "model_context_window_exceeded"


def test_a_wrong_key_and_a_failed_device(tiny_model):
    with Server(tiny_model, "--api-key", "right", scripted=True) as server:
        with pytest.raises(anthropic.AuthenticationError) as refused:
            client(server, "wrong").messages.create(**ASK)
        assert refused.value.body["error"]["type"] == "authentication_error"
        server.script("la ", repeats=True, step_ms=20)
        with client(server, "right").messages.stream(**ASK | {"max_tokens": 9999}) as events:
            next(events)
            server.script(fails=True)
            with pytest.raises(anthropic.APIStatusError) as failed:
                events.until_done()
        assert ErrorResponse.model_validate(failed.value.body).error.type == "api_error"
        server.process.wait(60)
