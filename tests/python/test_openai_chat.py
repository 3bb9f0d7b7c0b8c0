"""/v1/chat/completions and /v1/models, through OpenAI's SDK."""

import json

import openai
import pydantic
import pytest
from agent_requests import call
from commands import CHAT_MODEL, reference_choices, trained
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from serving import END, HELLO, Server

CHAT = "/v1/chat/completions"
HELLO_PROMPT = "<|im_start|>user\nHello<|im_end|>\n<|im_start|>assistant\n"


class Weather(pydantic.BaseModel):
    city: str


class Time(pydantic.BaseModel):
    hour: int


TOOLS = [openai.pydantic_function_tool(Weather), openai.pydantic_function_tool(Time)]


@pytest.fixture(scope="module")
def client(scripted_session):
    with scripted_session.openai() as client:
        yield client


@pytest.fixture(params=["whole", "streamed"])
def ask(request, client):
    """The reply, either at once or as the SDK puts it together from a stream."""

    def ask(messages=HELLO, **fields):
        if request.param == "whole":
            reply = client.chat.completions.create(model="any", messages=messages, **fields)
            return ChatCompletion.model_validate(reply.to_dict())
        fields |= {"stream_options": {"include_usage": True}}
        with client.chat.completions.stream(model="any", messages=messages, **fields) as stream:
            for event in stream:
                if event.type == "chunk":
                    ChatCompletionChunk.model_validate(event.chunk.to_dict())
            return stream.current_completion_snapshot

    return ask


def test_a_reply_has_its_text_and_counts(scripted, ask):
    text = 'Hi 😀 "you" \\ \t\x01'
    scripted.script(text)
    reply = ask(extra_body={"unknown": {"field": 1}, "stop": None, "cache_prompt": False})
    [choice] = reply.choices
    assert (choice.message.role, choice.message.content) == ("assistant", text)
    assert (choice.finish_reason, choice.message.tool_calls, reply.model) == ("stop", None, "tiny")
    n_prompt, n_reply = len(scripted.encode(HELLO_PROMPT)), len(scripted.encode(text + END))
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (n_prompt, n_reply)
    assert reply.usage.total_tokens == n_prompt + n_reply


def test_max_completion_tokens_wins(scripted, ask):
    scripted.script("la ", repeats=True)
    reply = ask(max_completion_tokens=5, max_tokens=9)
    assert (reply.choices[0].message.content, reply.choices[0].finish_reason) == ("la la", "length")
    assert reply.usage.completion_tokens == 5


@pytest.mark.parametrize(
    "stop, kept",
    [
        ("two", "one "),
        (["three", " tw"], "one"),
        (["twelve", ""], "one two 😀"),
        ("😀", "one two "),
    ],
)
def test_a_stop_string_is_left_out(scripted, ask, stop, kept):
    scripted.script("one two 😀")
    [choice] = ask(stop=stop).choices
    assert (choice.message.content, choice.finish_reason) == (kept, "stop")


def test_several_choices_with_log_probabilities(scripted, ask):
    texts = ["a😀", "bc", "d"]
    scripted.script(*texts)
    reply = ask(n=3, logprobs=True, top_logprobs=2)
    assert [choice.message.content for choice in reply.choices] == texts
    assert reply.usage.prompt_tokens == len(scripted.encode(HELLO_PROMPT))
    for choice, text in zip(reply.choices, texts, strict=True):
        tokens = choice.logprobs.content
        assert b"".join(bytes(token.bytes) for token in tokens) == (text + END).encode()
        assert all(len(token.top_logprobs) == 2 for token in tokens)
        assert all(token.top_logprobs[0].logprob == token.logprob for token in tokens)


def test_the_frames_are_what_load_generators_expect(scripted):
    scripted.script("abc")
    options = {"include_usage": True, "continuous_usage_stats": True}
    events = scripted.events(CHAT, {"messages": HELLO, "stream_options": options})
    assert {event.name for event in events} == {None} and events[-1].data == "[DONE]"
    *chunks, last = [event.data for event in events[:-1]]
    deltas = [chunk["choices"][0]["delta"] for chunk in chunks]
    assert deltas == [{"role": "assistant", "content": "a"}, {"content": "b"}, {"content": "c"}, {}]
    assert [chunk["choices"][0]["finish_reason"] for chunk in chunks] == [None] * 3 + ["stop"]
    assert [chunk["usage"]["completion_tokens"] for chunk in chunks] == [1, 2, 3, 4]
    assert last["choices"] == [] and last["usage"] == chunks[-1]["usage"]
    assert last["timings"]["predicted_n"] == 4
    assert {chunk["id"] for chunk in chunks} == {last["id"]}


def test_usage_and_timings_come_when_asked_for(scripted):
    plain = [event.data for event in scripted.events("/chat/completions", {"messages": HELLO})]
    assert all(chunk["choices"] and "usage" not in chunk for chunk in plain[:-1])
    assert ["timings" in chunk for chunk in plain[:-1]] == [False] * 5 + [True]
    timed = scripted.events(CHAT, {"messages": HELLO, "timings_per_token": True})[:-1]
    assert [event.data["timings"]["predicted_n"] for event in timed] == [1, 2, 3, 4, 5, 6]


def test_token_ids(scripted):
    body = {"messages": HELLO, "return_token_ids": True}
    reply = scripted.post(CHAT, body).json
    chunks = [event.data for event in scripted.events(CHAT, body)[:-1]]
    streamed = [id for chunk in chunks for id in chunk["choices"][0]["token_ids"]]
    assert reply["choices"][0]["token_ids"] == streamed == scripted.encode("Hello" + END)
    prompt = scripted.encode(HELLO_PROMPT)
    assert reply["prompt_token_ids"] == chunks[0]["prompt_token_ids"] == prompt


@pytest.mark.parametrize("private", [{"cache_salt": "mine"}, {"cache_prompt": False}])
def test_a_private_request_stays_out_of_the_cache(scripted, private):
    def cached(fields):
        messages = [{"role": "user", "content": str(private) * 8}]
        reply = scripted.post(CHAT, {"messages": messages} | fields).json
        count = reply["usage"]["prompt_tokens_details"]["cached_tokens"]
        assert reply["timings"]["cache_n"] == count
        assert reply["timings"]["prompt_n"] == reply["usage"]["prompt_tokens"] - count
        return count

    assert [cached(fields) > 0 for fields in [private, {}, {}, private]] == [0, 0, 1, 0]


# ---- Tools ----


def calls_of(choice):
    calls = choice.message.tool_calls or []
    return [(call.function.name, json.loads(call.function.arguments)) for call in calls]


def test_calls_have_ids_of_their_own(scripted, ask):
    scripted.script(call("Weather", city="Oslo") + "\n" + call("Weather", city='"Zürich"'))
    [first] = ask(tools=TOOLS, seed=1).choices
    assert calls_of(first) == [("Weather", {"city": "Oslo"}), ("Weather", {"city": '"Zürich"'})]
    assert (first.finish_reason, first.message.content) == ("tool_calls", None)

    ids = [call.id for call in first.message.tool_calls]
    results = [{"role": "tool", "tool_call_id": id, "content": "Rain"} for id in ids]
    scripted.script("And: " + call("Weather", city="Rome"))
    [second] = ask([*HELLO, first.message.to_dict(), *results], tools=TOOLS, seed=1).choices
    assert calls_of(second) == [("Weather", {"city": "Rome"})]
    assert second.message.content.strip() == "And:"
    assert all(ids) and len({*ids, second.message.tool_calls[0].id}) == 3


def test_only_a_calls_first_piece_names_it(scripted):
    scripted.script(call("Weather", city="Oslo") + call("Time", hour=3))
    events = scripted.events(CHAT, {"messages": HELLO, "tools": TOOLS})[:-1]
    pieces = [p for e in events for p in e.data["choices"][0]["delta"].get("tool_calls", [])]
    assert {piece["index"] for piece in pieces} == {0, 1}
    for index, name in enumerate(["Weather", "Time"]):
        first, *rest = [piece for piece in pieces if piece["index"] == index]
        assert first["id"] and (first["type"], first["function"]["name"]) == ("function", name)
        assert rest and all(
            [*p, *p["function"]] == ["index", "function", "arguments"] for p in rest
        )


def test_tool_choice(scripted, ask):
    scripted.script("Hello" + call("Time", hour=3))
    [forbidden] = ask(tools=TOOLS, tool_choice="none").choices
    assert (calls_of(forbidden), forbidden.finish_reason) == ([], "stop")
    assert forbidden.message.content == "Hello"

    for choice in ["required", {"type": "function", "function": {"name": "Weather"}}]:
        scripted.script("Hello")
        [forced] = ask(tools=TOOLS[::-1], tool_choice=choice, max_tokens=200).choices
        [(name, arguments)] = calls_of(forced)
        assert forced.finish_reason == "tool_calls"
        {"Weather": Weather, "Time": Time}[name].model_validate(arguments)
    assert name == "Weather"


def test_parallel_calls_can_be_forbidden(scripted, ask):
    scripted.script(call("Time", hour=3) + "\n" + call("Time", hour=4))
    [choice] = ask(tools=TOOLS, parallel_tool_calls=False).choices
    assert calls_of(choice) == [("Time", {"hour": 3})]


# ---- Reasoning and constraints ----


def test_reasoning_has_both_names(scripted, ask):
    scripted.script("<think>abc</think>4")
    reply = ask()
    message = reply.choices[0].message
    assert (message.reasoning_content, message.reasoning, message.content) == ("abc", "abc", "4")
    assert reply.usage.completion_tokens_details.reasoning_tokens >= 3

    hidden = ask(extra_body={"include_reasoning": False}).choices[0].message
    assert hidden.content == "4" and "abc" not in hidden.to_json()
    inline = ask(extra_body={"reasoning_format": "none"}).choices[0].message
    assert inline.content == "<think>abc</think>4"


@pytest.mark.parametrize(
    "name", ["thinking_budget_tokens", "thinking_token_budget", "reasoning_budget"]
)
def test_a_thinking_budget_cuts_the_reasoning(scripted, name):
    scripted.script("<think>" + "x" * 200 + "</think>4")
    [choice] = scripted.post(CHAT, {"messages": HELLO, name: 10}).json["choices"]
    assert 8 <= choice["message"]["reasoning"].count("x") <= 10
    assert choice["message"]["content"] and choice["finish_reason"] == "stop"


def test_the_sdk_parses_an_answer_that_follows_free_reasoning(scripted, client):
    scripted.script('<think>not {json</think>{"hour": 7}')
    reply = client.chat.completions.parse(model="any", messages=HELLO, response_format=Time)
    message = reply.choices[0].message
    assert (message.reasoning, message.parsed) == ("not {json", Time(hour=7))


SCHEMA = {"enum": ["yes"]}
GRAMMAR = 'root ::= "\\"yes\\""'


@pytest.mark.parametrize(
    "fields",
    [
        {"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}},
        {"response_format": {"type": "json_object", "schema": SCHEMA}},
        {"json_schema": SCHEMA, "grammar": "", "response_format": {"type": "text"}},
        {"guided_json": json.dumps(SCHEMA)},
        {"structured_outputs": {"json": SCHEMA}},
        {"grammar": GRAMMAR},
        {"guided_grammar": GRAMMAR},
        {"structured_outputs": {"grammar": GRAMMAR}},
        {"guided_choice": ['"yes"']},
        {"structured_outputs": {"choice": ['"yes"']}},
    ],
    ids=str,
)
def test_each_peers_constraint_binds(scripted, fields):
    fields = fields | {"max_tokens": 50, "reasoning_effort": "none"}
    reply = scripted.post(CHAT, {"messages": HELLO} | fields).json
    assert json.loads(reply["choices"][0]["message"]["content"]) == "yes"
    reply = scripted.post("/v1/completions", {"prompt": "x"} | fields).json
    assert json.loads(reply["choices"][0]["text"]) == "yes"


@pytest.mark.parametrize(
    "fields",
    [{"response_format": {"type": "json_object"}}, {"structured_outputs": {"json_object": True}}],
)
def test_json_mode_gives_an_object(scripted, fields):
    reply = scripted.post("/v1/completions", {"prompt": "x", "max_tokens": 50} | fields).json
    assert isinstance(json.loads(reply["choices"][0]["text"]), dict)


def test_a_choice_is_literal(scripted):
    choices = ["no", 'a\\b" |\né😀']
    scripted.script(choices[1] + " and more")
    reply = scripted.post("/v1/completions", {"prompt": "x", "guided_choice": choices}).json
    assert reply["choices"][0]["text"] == choices[1]


# ---- Models, and a trained one ----


def test_models(scripted, client):
    [model] = client.models.list().data
    assert model.id == "tiny" and model == client.models.retrieve("tiny")
    assert scripted.get("/models").json["data"] == [scripted.get("/models/tiny").json]
    config = json.loads((scripted.model / "config.json").read_text())
    assert (model.meta["n_vocab"], model.meta["n_embd"], model.max_model_len) == tuple(
        config[key] for key in ["vocab_size", "hidden_size", "max_position_embeddings"]
    )
    with pytest.raises(openai.NotFoundError, match="other"):
        client.models.retrieve("other")


@pytest.mark.filterwarnings("ignore:deprecated")  # the SDK's word on completions
def test_a_trained_model_answers_as_in_transformers():
    """In float32 throughout, so that a log-probability from a wrong place would show."""
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(trained(CHAT_MODEL))
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    with (
        Server(trained(CHAT_MODEL), "--device", "ref", "-c", 512) as server,
        server.openai() as client,
    ):
        reply = client.chat.completions.create(
            model="smollm", messages=messages, temperature=0, max_tokens=12, logprobs=True
        )
        [choice] = reply.choices
        ids = [token.id for token in choice.logprobs.content]
        scored = client.completions.create(
            model="smollm", prompt=prompt + ids, max_tokens=0, echo=True, logprobs=0
        )
    expected_ids, expected_logprobs = reference_choices(CHAT_MODEL, prompt, ids)
    assert ids == expected_ids and reply.usage.prompt_tokens == len(prompt)
    assert choice.message.content == tokenizer.decode(ids, skip_special_tokens=True)
    assert "Paris" in choice.message.content
    expected = pytest.approx(expected_logprobs, abs=1e-3)
    assert [token.logprob for token in choice.logprobs.content] == expected
    assert scored.choices[0].logprobs.token_logprobs[len(prompt) :] == expected
