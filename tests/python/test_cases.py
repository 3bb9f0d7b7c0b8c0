"""Faults that users have met in other engines, tried in every chat protocol, streamed and not."""

import json
from dataclasses import dataclass, field

import jsonschema
import pytest
from agent_requests import CITY, COUNT, call, chat_call, chat_tool
from commands import assert_refused, penstock
from serving import HELLO, Server, write_tiny_model

SCHEMAS = {"weather": CITY, "count": COUNT}


@dataclass
class Call:
    id: str
    name: str
    arguments: str = ""  # JSON


@dataclass
class Answer:
    """What a reply says, whatever its protocol."""

    reasoning: str = ""
    text: str = ""
    calls: list[Call] = field(default_factory=list)
    ending: str | None = None
    n_tokens: int | None = None


class Chat:
    path, limit = "/v1/chat/completions", "max_completion_tokens"
    tools = [chat_tool(name, parameters=schema) for name, schema in SCHEMAS.items()]
    required, none = "required", "none"
    called, cut, full = "tool_calls", "length", "length"

    def conversation(self, messages):
        return {"messages": messages, "stream_options": {"include_usage": True}}

    def exchange(self, id, name, **arguments):
        asked = {"role": "assistant", "tool_calls": [chat_call(id, name, **arguments)]}
        return [asked, {"role": "tool", "tool_call_id": id, "content": "2"}]

    def named(self, name):
        return chat_tool(name)

    def answer_in(self, schema):
        form = {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}
        return {"response_format": form}

    def read_message(self, answer, message):
        answer.reasoning += message.get("reasoning_content") or ""
        answer.text += message.get("content") or ""
        for piece in message.get("tool_calls") or []:
            if "id" in piece:
                answer.calls.append(Call(piece["id"], piece["function"]["name"]))
            answer.calls[piece.get("index", -1)].arguments += piece["function"]["arguments"]

    def read(self, reply):
        [choice] = reply["choices"]
        answer = Answer(ending=choice["finish_reason"])
        answer.n_tokens = reply["usage"]["completion_tokens"]
        self.read_message(answer, choice["message"])
        return answer

    def read_stream(self, events):
        *chunks, last, done = events
        assert (last["choices"], done) == ([], "[DONE]")
        answer = Answer(ending=chunks[-1]["choices"][0]["finish_reason"])
        answer.n_tokens = last["usage"]["completion_tokens"]
        for chunk in chunks:
            self.read_message(answer, chunk["choices"][0]["delta"])
        return answer


class Messages:
    path, limit = "/v1/messages", "max_tokens"
    tools = [{"name": name, "input_schema": schema} for name, schema in SCHEMAS.items()]
    required, none = {"type": "any"}, {"type": "none"}
    called, cut, full = "tool_use", "max_tokens", "model_context_window_exceeded"

    def conversation(self, messages):
        return {"messages": messages, "max_tokens": 64000}  # which this protocol requires

    def exchange(self, id, name, **arguments):
        use = {"type": "tool_use", "id": id, "name": name, "input": arguments}
        result = {"type": "tool_result", "tool_use_id": id, "content": "2"}
        return [{"role": "assistant", "content": [use]}, {"role": "user", "content": [result]}]

    def named(self, name):
        return {"type": "tool", "name": name}

    def answer_in(self, schema):
        return {"output_config": {"format": {"type": "json_schema", "schema": schema}}}

    def read(self, reply):
        answer = Answer(ending=reply["stop_reason"], n_tokens=reply["usage"]["output_tokens"])
        for block in reply["content"]:
            answer.reasoning += block.get("thinking", "")
            answer.text += block.get("text", "")
            if block["type"] == "tool_use":
                answer.calls.append(Call(block["id"], block["name"], json.dumps(block["input"])))
        return answer

    def read_stream(self, events):
        *parts, last, stop = events
        assert stop["type"] == "message_stop"
        answer = Answer(ending=last["delta"]["stop_reason"])
        answer.n_tokens = last["usage"]["output_tokens"]
        for part in parts:
            block, delta = part.get("content_block", {}), part.get("delta", {})
            answer.reasoning += delta.get("thinking", "")
            answer.text += delta.get("text", "")
            if block.get("type") == "tool_use":
                answer.calls.append(Call(block["id"], block["name"]))
            if "partial_json" in delta:
                answer.calls[-1].arguments += delta["partial_json"]
        return answer


class Responses:
    path, limit = "/v1/responses", "max_output_tokens"
    tools = [{"type": "function", "name": name, "parameters": s} for name, s in SCHEMAS.items()]
    required, none = "required", "none"
    called, cut, full = "completed", "incomplete", "incomplete"

    def conversation(self, messages):
        return {"input": messages}

    def exchange(self, id, name, **arguments):
        function = {"name": name, "arguments": json.dumps(arguments)}
        return [
            {"type": "function_call", "call_id": id, **function},
            {"type": "function_call_output", "call_id": id, "output": "2"},
        ]

    def named(self, name):
        return {"type": "function", "name": name}

    def answer_in(self, schema):
        return {"text": {"format": {"type": "json_schema", "name": "answer", "schema": schema}}}

    def read(self, reply):
        answer = Answer(ending=reply["status"], n_tokens=reply["usage"]["output_tokens"])
        for item in reply["output"]:
            if item["type"] == "function_call":
                answer.calls.append(Call(item["call_id"], item["name"], item["arguments"]))
            elif item["type"] == "reasoning":
                answer.reasoning += "".join(part["text"] for part in item["content"])
            else:
                answer.text += "".join(part["text"] for part in item["content"])
        return answer

    def read_stream(self, events):
        def joined(kind):
            return "".join(e["delta"] for e in events if e["type"] == f"response.{kind}.delta")

        answer = self.read(events[-1]["response"])
        assert (joined("reasoning_text"), joined("output_text")) == (answer.reasoning, answer.text)
        assert joined("function_call_arguments") == "".join(c.arguments for c in answer.calls)
        return answer


@pytest.fixture(params=[Chat, Messages, Responses])
def protocol(request):
    return request.param()


@pytest.fixture(params=["whole", "streamed"])
def ask(request, protocol):
    """Fails on a reply or an event that isn't valid UTF-8 and JSON."""

    def ask(server, messages=HELLO, **fields):
        body = protocol.conversation(messages) | fields
        if request.param == "streamed":
            return protocol.read_stream([e.data for e in server.events(protocol.path, body)])
        reply = server.post(protocol.path, body)
        assert reply.status == 200, reply.text
        return protocol.read(reply.json)

    return ask


# ---- Characters and limits ----


def test_an_emoji_in_two_tokens_whole_or_cut_by_the_limit(scripted, protocol, ask):
    scripted.script("a😀b")
    assert ask(scripted).text == "a😀b"
    assert ask(scripted, **{protocol.limit: 2}) == Answer("", "a\ufffd", [], protocol.cut, 2)
    scripted.script("<think>a😀b")
    assert ask(scripted, **{protocol.limit: 3}) == Answer("a\ufffd", "", [], protocol.cut, 3)


@pytest.fixture(scope="module")
def small(tiny_model):
    with Server(tiny_model, "--ctx-size", 512, scripted=True) as server:
        yield server


def question_of(server, n_tokens):
    """Messages whose whole prompt has that many tokens."""
    frame = "<|im_start|>user\n<|im_end|>\n<|im_start|>assistant\n"
    return [{"role": "user", "content": "x" * (n_tokens - len(server.encode(frame)))}]


def test_a_prompt_past_the_context_is_refused_and_a_shorter_one_fills_it(small, protocol, ask):
    small.script("la ", repeats=True)
    refusal = small.post(protocol.path, protocol.conversation(question_of(small, 600)))
    message = refusal.json["error"]["message"]
    assert refusal.status == 400 and "600" in message and "512" in message
    assert ask(small, question_of(small, 500)) == Answer("", "la " * 4, [], protocol.full, 12)


def test_the_command_refuses_a_long_prompt_in_the_servers_words(small):
    messages = question_of(small, 600)
    words = small.post(Chat.path, {"messages": messages}).json["error"]["message"]
    result = penstock("generate", "-m", small.model, "-c", 512, "-p", messages[0]["content"])
    assert_refused(result, words, "600", "512")


# ---- Tools ----


def test_each_call_of_one_tool_has_its_own_id(scripted, protocol, ask):
    scripted.script(call("count", n=1) + "\n" + call("count", n=1))
    first = ask(scripted, tools=protocol.tools, seed=1)
    history = [m for each in first.calls for m in protocol.exchange(each.id, "count", n=1)]
    scripted.script(call("count", n=1))
    second = ask(scripted, HELLO + history, tools=protocol.tools, seed=1)
    calls = first.calls + second.calls
    assert [(each.name, json.loads(each.arguments)) for each in calls] == [("count", {"n": 1})] * 3
    assert len({each.id for each in calls if each.id}) == 3
    assert first.ending == second.ending == protocol.called


@pytest.mark.parametrize("name", [None, *SCHEMAS])
def test_a_model_that_would_greet_makes_the_call_it_must(scripted, protocol, ask, name):
    choice = protocol.named(name) if name else protocol.required
    answer = ask(scripted, tools=protocol.tools, tool_choice=choice, seed=1)
    [made] = answer.calls
    assert (made.name, answer.ending) == (name or made.name, protocol.called)
    jsonschema.validate(json.loads(made.arguments), SCHEMAS[made.name])


def test_a_model_that_would_call_makes_no_call_if_it_may_not(scripted, protocol, ask):
    scripted.script("So." + call("count", n=1))
    assert ask(scripted, tools=protocol.tools).calls
    answer = ask(scripted, tools=protocol.tools, tool_choice=protocol.none)
    assert (answer.text, answer.calls) == ("So.", [])


# ---- A template that opens the reasoning, and takes arguments only as a mapping ----


@pytest.fixture(scope="module", params=[True, False], ids=["special", "plain"])
def thinker(request, tmp_path_factory):
    model = write_tiny_model(tmp_path_factory.mktemp("thinker"), "xml_calls", special=request.param)
    with Server(model, scripted=True) as server:
        yield server


def test_past_arguments_reach_the_template_as_a_mapping(thinker):
    messages = HELLO + Chat().exchange("a", "count", n=1, unit='"m"')
    prompt = thinker.post("/apply-template", {"messages": messages}).json["prompt"]
    assert '<parameter=n>\n1\n</parameter>\n<parameter=unit>\n"m"\n</parameter>' in prompt
    assert prompt.endswith("<think>\n")


def test_reasoning_that_the_prompt_opens(thinker, protocol, ask):
    thinker.script("abc</think>4")
    after_result = HELLO + protocol.exchange("a", "count", n=1)
    for answer in [ask(thinker), ask(thinker, after_result, tools=protocol.tools)]:
        assert (answer.reasoning, answer.text, answer.calls) == ("abc", "4", [])


def test_a_schema_binds_the_answer_but_not_the_reasoning(thinker, scripted, protocol, ask):
    schema = COUNT | {"additionalProperties": False}
    for server, opening in [(thinker, ""), (scripted, "<think>")]:
        server.script(opening + 'not {json</think>{"n": 7, "more": true}')
        answer = ask(server, **protocol.answer_in(schema))
        assert (answer.reasoning, json.loads(answer.text)) == ("not {json", {"n": 7})
