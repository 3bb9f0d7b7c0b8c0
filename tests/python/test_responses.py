"""/v1/responses, with OpenAI's SDK and in the shapes that Codex CLI sends."""

import json
import re

import jsonschema
import openai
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
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import BaseModel, TypeAdapter
from serving import HELLO, Server

PATH = "/v1/responses"
EVENT = TypeAdapter(ResponseStreamEvent)
ASK = {"model": "gpt-codex", "input": "Hello", "max_output_tokens": 400}
PATCH = '*** Begin Patch\n+say("é\\n")\n*** End Patch'
GRAMMAR = {"type": "grammar", "syntax": "lark", "definition": "start: /.+/"}
WEATHER = {"type": "function", "name": "weather", "parameters": CITY, "strict": False}
COUNTER = {"type": "function", "name": "count", "description": "Counts", "parameters": COUNT}
TOOLS = [
    WEATHER,
    {"type": "custom", "name": "apply_patch", "description": "Edits", "format": GRAMMAR},
    {"type": "namespace", "name": "mcp__sums", "description": "Sums", "tools": [COUNTER]},
    {"type": "web_search"},
]
IMAGE = {"type": "input_image", "image_url": "data:image/png;base64,AAAA", "detail": "auto"}
PART = "content_part.added ({0}.delta )+{0}.done content_part.done ".format
ITEM_EVENTS = {
    "message": PART("output_text"),
    "reasoning": PART("reasoning_text"),
    "function_call": "(function_call_arguments.delta )+function_call_arguments.done ",
    "custom_tool_call": "custom_tool_call_input.delta custom_tool_call_input.done ",
}


def create(server, **fields):
    reply = server.post(PATH, ASK | fields)
    assert reply.status == 200, reply.text
    return Response.model_validate_json(reply.body, strict=True)


def body_of(item):
    return (
        item["content"][0]["text"]
        if "content" in item
        else item.get("arguments", item.get("input"))
    )


def stream(server, watch=None, **fields):
    """The events, after checking that they add up to the last one's output."""
    events = checked_events(server, PATH, ASK | fields, EVENT, watch)
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    assert events[0]["type"] == "response.created" and events[0]["response"]["output"] == []
    indexes = [event["output_index"] for event in events if "output_index" in event]
    assert indexes == sorted(indexes)
    for index, item in enumerate(events[-1]["response"]["output"]):
        own = [event for event in events if event.get("output_index") == index]
        if "call_id" in item and item["status"] == "incomplete":
            assert not any(event["type"].endswith(".done") for event in own)
            continue
        order = "".join(event["type"].removeprefix("response.") + " " for event in own)
        assert re.fullmatch(
            f"output_item.added {ITEM_EVENTS[item['type']]}output_item.done ", order
        )
        assert own[-1]["item"] == item and {event["item_id"] for event in own[1:-1]} == {item["id"]}
        assert "".join(event.get("delta", "") for event in own) == body_of(item)
    return events


def accumulate(server, **fields):
    stream(server, **fields)
    with server.openai().responses.stream(**ASK | fields) as events:
        return list(events)[-1].response


either_way = pytest.mark.parametrize("ask", [create, accumulate])


def test_a_trained_model_answers_alike_streamed_or_not(smollm):
    request = ASK | {"input": "What is the capital of France?", "temperature": 0}
    responses = smollm.openai().responses
    whole = responses.create(**request)
    with responses.stream(**request) as events:
        streamed = events.get_final_response()
    assert "Paris" in whole.output_text and streamed.output_text == whole.output_text
    usage = streamed.usage
    assert (
        usage.total_tokens == usage.input_tokens + usage.output_tokens == whole.usage.total_tokens
    )
    assert usage.input_tokens_details.cached_tokens == whole_pages(usage.input_tokens) > 0


@either_way
def test_every_kind_of_item(scripted, ask):
    calls = [
        call("weather", city="😀"),
        call("apply_patch", input=PATCH),
        call("mcp__sums__count", n=2),
    ]
    scripted.script("<think>abc</think>Let me see." + "\n".join(calls))
    response = ask(scripted, tools=TOOLS, reasoning={"effort": "xhigh", "summary": "auto"})
    reasoning, _, function, custom, namespaced = response.output
    assert (reasoning.content[0].text, response.output_text) == ("abc", "Let me see.")
    assert (function.name, function.namespace) == ("weather", None)
    assert json.loads(function.arguments) == {"city": "😀"}
    assert (custom.type, custom.name, custom.input) == ("custom_tool_call", "apply_patch", PATCH)
    assert (namespaced.namespace, namespaced.name) == ("mcp__sums", "count")
    assert len({function.call_id, custom.call_id, namespaced.call_id}) == 3
    assert response.status == "completed" and len(response.tools) == len(TOOLS)
    assert 3 <= response.usage.output_tokens_details.reasoning_tokens <= 5  # with its two markers


@either_way
def test_a_limit_cuts_the_text_short(scripted, ask):
    response = ask(scripted, max_output_tokens=2)
    assert (response.status, response.output[0].status) == ("incomplete", "incomplete")
    assert (response.output_text, response.incomplete_details.reason) == ("He", "max_output_tokens")


@either_way
@pytest.mark.parametrize("name", ["weather", "apply_patch"])
def test_a_call_cut_short_is_never_done_and_can_come_back(scripted, ask, name):
    scripted.script(call(name, input="x" * 100))
    response = ask(scripted, tools=TOOLS, max_output_tokens=80)
    (item,) = response.output
    assert (response.status, item.status, item.name) == ("incomplete", "incomplete", name)
    assert body_of(item.to_dict()) == ""
    assert create(scripted, tools=TOOLS, input=[*HELLO, item.to_dict(), *HELLO]).output


@pytest.mark.parametrize(
    ("choice", "name"),
    [
        ("required", "weather"),
        ({"type": "custom", "name": "apply_patch"}, "apply_patch"),
        ({"type": "function", "name": "count", "namespace": "mcp__sums"}, "count"),
        ({"type": "allowed_tools", "mode": "required", "tools": [TOOLS[1]]}, "apply_patch"),
    ],
)
def test_forced_tools(scripted, choice, name):
    scripted.script(call("weather", city="Oslo"))
    small = COUNTER | {"parameters": COUNT | {"properties": {"n": {"enum": [1]}}}}
    tools = [*TOOLS[:2], TOOLS[2] | {"tools": [small]}]
    response = create(scripted, tools=tools, tool_choice=choice)
    assert (response.status, response.output[-1].name) == ("completed", name)


def test_no_tools_and_one_at_a_time(scripted):
    calls = call("weather", city="a") + "\n" + call("weather", city="b")
    scripted.script("So." + calls)
    response = create(scripted, tools=TOOLS, tool_choice="none")
    assert ([item.type for item in response.output], response.output_text) == (["message"], "So.")
    scripted.script(calls)
    response = create(scripted, tools=TOOLS, parallel_tool_calls=False)
    assert [json.loads(item.arguments) for item in response.output] == [{"city": "a"}]


def test_a_format_binds_the_answer_and_not_the_reasoning(scripted):
    class Place(BaseModel):
        city: str

    scripted.script('<think>free</think>{"city": "Oslo", "more": 1}')
    response = scripted.openai().responses.parse(**ASK, text_format=Place)
    assert response.output[0].content[0].text == "free"
    assert response.output_parsed == Place(city="Oslo")
    jsonschema.validate(json.loads(response.output_text), CITY)


def test_history_gives_the_prompt_of_the_same_chat(scripted):
    def parts(*items):
        return [{"type": "input_text", "text": i} if isinstance(i, str) else i for i in items]

    namespaced = {"type": "function_call", "name": "count", "namespace": "mcp__sums"}
    items = [
        {"type": "additional_tools", "role": "developer", "tools": TOOLS[2:]},
        {"type": "message", "role": "developer", "content": parts("Sandbox on")},
        {"role": "user", "content": parts("See", IMAGE, {"type": "input_file", "file_id": "f"})},
        {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "Hm"}]},
        {"type": "web_search_call", "status": "completed"},
        {"role": "assistant", "content": [{"type": "output_text", "text": "Looking"}]},
        {"type": "custom_tool_call", "call_id": "a", "name": "apply_patch", "input": PATCH},
        namespaced | {"call_id": "b", "arguments": '{"n":1}'},
        {"type": "custom_tool_call_output", "call_id": "a", "output": "Done"},
        {"type": "function_call_output", "call_id": "b", "output": parts("One", IMAGE)},
        LAST_WORDS,
    ]
    calls = [chat_call("a", "apply_patch", input=PATCH), chat_call("b", "mcp__sums__count", n=1)]
    chat = [
        {"role": "system", "content": "Be brief"},
        {"role": "developer", "content": "Sandbox on"},
        {"role": "user", "content": "\n".join(["See", OMITTED("image"), OMITTED("file")])},
        {"role": "assistant", "content": "Looking", "reasoning_content": "Hm", "tool_calls": calls},
        {"role": "tool", "tool_call_id": "a", "content": "Done"},
        {"role": "tool", "tool_call_id": "b", "content": "One\n" + OMITTED("image")},
        LAST_WORDS,
    ]
    free_text = {"type": "string", "description": "The tool's whole input, as free text"}
    one_string = {"type": "object", "properties": {"input": free_text}, "required": ["input"]}
    described = "Edits\n\nThe input must follow this lark grammar:\n\nstart: /.+/"
    functions = [
        chat_tool("weather", parameters=CITY),
        chat_tool("apply_patch", description=described, parameters=one_string),
        chat_tool("mcp__sums__count", description="Sums\n\nCounts", parameters=COUNT),
    ]
    expected = cache_chat(scripted, chat, tools=functions)
    usage = create(scripted, instructions="Be brief", input=items, tools=TOOLS[:2]).usage
    assert usage.input_tokens == expected
    assert usage.input_tokens_details.cached_tokens == whole_pages(expected)
    assert re.search("left out.*tool web_search.*image.*file.*web_search_call", scripted.log)


def test_a_last_assistant_message_is_history(scripted):
    messages = [*HELLO, {"role": "assistant", "content": "Hi"}]
    fields = {"add_generation_prompt": True, "continue_final_message": False}
    expected = cache_chat(scripted, messages, **fields)
    assert create(scripted, input=messages).usage.input_tokens == expected


def test_codexs_second_turn_finds_the_first_in_the_cache(scripted):
    def turn(items):
        request = ASK | {"instructions": "You are a coding agent. " * 9, "input": items}
        request |= {"tools": TOOLS, "tool_choice": "auto", "parallel_tool_calls": True}
        request |= {"store": False, "include": ["reasoning.encrypted_content"]}
        with scripted.openai().responses.stream(**request, prompt_cache_key="k") as events:
            done = [event.item for event in events if event.type == "response.output_item.done"]
            return [item.to_dict() for item in done], events.get_final_response()

    scripted.script("<think>Edit</think>" + call("apply_patch", input=PATCH))
    items, first = turn(HELLO)
    result = {"type": "custom_tool_call_output", "call_id": items[-1]["call_id"], "output": "Done"}
    scripted.script("<think>So</think>Edited")
    _, second = turn([*HELLO, *items, result])
    assert second.output_text == "Edited"
    assert second.usage.input_tokens_details.cached_tokens >= whole_pages(first.usage.input_tokens)


@pytest.fixture(scope="module")
def small(tiny_model):
    environment = {"PENSTOCK_KEEP_ALIVE_SECONDS": "0.01"}
    with Server(tiny_model, "--ctx-size", 128, scripted=True, environment=environment) as server:
        yield server


def test_silence_brings_the_response_so_far(small):
    def watch(event):
        if event["type"] == "response.in_progress":
            texts.append([body_of(item) for item in event["response"]["output"]])
            if len(texts) == 2:  # the first comes at the start
                small.script("Hi", stalls=True, after=1)
            elif texts[-1] == ["H"]:
                small.script("Hi")
            assert len(texts) < 5000

    texts = []
    small.script("Hi", stalls=True)
    stream(small, watch)
    assert texts[:2] == [[], []] and ["H"] in texts
    small.script("Hi", step_ms=30)
    assert accumulate(small).output_text == "Hi"


def test_a_prompt_that_is_too_long(small):
    request = ASK | {"input": "x" * 200}
    with pytest.raises(openai.BadRequestError) as caught:
        small.openai().responses.create(**request)
    assert caught.value.code == "context_length_exceeded"
    with small.openai().responses.stream(**request) as events:
        created, failed = events
    assert (created.type, failed.type) == ("response.created", "response.failed")
    assert failed.response.error.code == "context_length_exceeded"


def test_a_failed_device_fails_the_response(tiny_model):
    with Server(tiny_model, scripted=True) as server:
        server.script("la ", repeats=True, step_ms=20)
        with server.stream(PATH, {"input": "Hello"}) as events:
            next(event for event in events if event.name == "response.output_text.delta")
            server.script(fails=True)
            last = EVENT.validate_python(list(events)[-1].data)
        assert (last.type, last.response.error.code) == ("response.failed", "server_error")
        assert last.response.output[0].status == "incomplete"
        server.process.wait(60)
