"""gpt-oss's channels through each protocol's SDK, and in the terminal. test_dialect.py has the
format's odd corners."""

import json
import re

import anthropic
import numpy as np
import pytest
from agent_requests import CITY, chat_tool
from checkpoints import llama_tensors, read_config, write_model
from commands import penstock, penstock_json
from paths import SHARED
from serving import HELLO, TEMPLATES, Server, write_tiny_model
from tokenizers import Tokenizer

MARKERS = "<|return|> <|call|> <|start|> <|end|> <|channel|> <|message|> <|constrain|>".split()
THOUGHT = "<|channel|>analysis<|message|>Hm, é.<|end|><|start|>assistant"
FINAL = "<|channel|>final<|message|>"
HEADER = "<|channel|>commentary to=functions.weather <|constrain|>json<|message|>"
BERN = '{"city": "Bern"}'
CALL = HEADER + BERN + "<|call|>never"
TOOLS = [chat_tool("weather", parameters=CITY)]


@pytest.fixture(scope="module", params=["own", "published"])
def server(request, tmp_path_factory):
    template = TEMPLATES / "channels.jinja"
    if request.param == "published":
        template = SHARED / "templates/openai-gpt-oss-120b.jinja"
        if not template.exists():
            pytest.skip("the published template is not at hand")
    folder = write_tiny_model(tmp_path_factory.mktemp("channels"), template, MARKERS)
    with Server(folder, scripted=True) as server:
        yield server


def chat(server, messages=HELLO, streams=False, **fields):
    completions = server.openai().chat.completions
    fields |= {"model": "x", "messages": messages, "max_tokens": 300}
    if not streams:
        return completions.create(**fields).choices[0]
    with completions.stream(**fields) as stream:
        return stream.get_final_completion().choices[0]


def meaning(choice):
    calls = [(c.function.name, c.function.arguments) for c in choice.message.tool_calls or []]
    return choice.message.reasoning_content, choice.message.content or "", calls


def prompt_of(server, messages, **fields):
    return server.post("/apply-template", {"messages": messages, **fields}).json["prompt"]


@pytest.mark.parametrize("streams", [False, True])
def test_chat_completions(server, streams):
    server.script(THOUGHT + FINAL + "Sun<|return|>never")
    choice = chat(server, streams=streams)
    assert (meaning(choice), choice.finish_reason) == (("Hm, é.", "Sun", []), "stop")

    server.script(THOUGHT + CALL)
    tools = [chat_tool("weather", parameters=CITY, strict=True)]
    choice = chat(server, streams=streams, tools=tools)
    assert meaning(choice) == ("Hm, é.", "", [("weather", BERN)])
    assert choice.finish_reason == "tool_calls"


def assert_next_turn_keeps_the_reasoning(server, n_prompt):
    """`n_prompt` tokens came from a protocol's own form of this conversation."""
    function = {"name": "weather", "arguments": BERN}
    calls = [{"id": "1", "type": "function", "function": function}]
    messages = [*HELLO, {"role": "assistant", "reasoning_content": "Hm, é.", "tool_calls": calls}]
    messages += [{"role": "tool", "tool_call_id": "1", "content": "21"}]
    prompt = prompt_of(server, messages, tools=TOOLS)
    assert f"{THOUGHT} to=functions.weather<|channel|>commentary json<|message|>{BERN}" in prompt
    assert n_prompt == len(server.encode(prompt))


@pytest.mark.parametrize("streams", [False, True])
def test_anthropic_messages(server, streams):
    def create(messages):
        sdk = anthropic.Anthropic(base_url=server.url, api_key="none", max_retries=0).messages
        fields = {"model": "x", "max_tokens": 300, "messages": messages}
        fields |= {"tools": [{"name": "weather", "input_schema": CITY}]}
        if not streams:
            return sdk.create(**fields)
        with sdk.stream(**fields) as stream:
            return stream.get_final_message()

    server.script(THOUGHT + CALL)
    first = create(HELLO)
    thought, call = first.content
    assert (thought.thinking, call.name, call.input) == ("Hm, é.", "weather", json.loads(BERN))
    assert first.stop_reason == "tool_use"

    server.script(FINAL + "Sun")
    result = {"type": "tool_result", "tool_use_id": call.id, "content": "21"}
    said = {"role": "assistant", "content": first.content}
    second = create([*HELLO, said, {"role": "user", "content": [result]}])
    assert ([block.text for block in second.content], second.stop_reason) == (["Sun"], "end_turn")
    usage = second.usage
    assert_next_turn_keeps_the_reasoning(server, usage.input_tokens + usage.cache_read_input_tokens)


@pytest.mark.parametrize("streams", [False, True])
def test_responses(server, streams):
    def create(items):
        tools = [{"type": "function", "name": "weather", "parameters": CITY}]
        fields = {"model": "x", "input": items, "tools": tools}
        if not streams:
            return server.openai().responses.create(**fields)
        *_, last = server.openai().responses.create(**fields, stream=True)
        return last.response

    server.script(THOUGHT + CALL)
    thought, call = create(HELLO).output
    assert (thought.content[0].text, call.name, call.arguments) == ("Hm, é.", "weather", BERN)

    server.script(FINAL + "Sun")
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "21"}
    second = create([*HELLO, thought, call, result])
    assert second.output_text == "Sun"
    assert_next_turn_keeps_the_reasoning(server, second.usage.input_tokens)


@pytest.mark.parametrize(("given", "shown"), [(None, "medium"), ("high", "high"), ("none", "low")])
def test_effort(server, given, shown):
    prompt = prompt_of(server, HELLO, reasoning_effort=given)
    assert re.search(r"(?:Reasoning|Effort): (\w+)", prompt)[1] == shown


def test_constraints_leave_the_reasoning_free(server):
    # Where a grammar forbids the script, the model takes it up again after the next marker.
    server.script(THOUGHT + FINAL + BERN + " and so on")
    schema = {"type": "json_schema", "json_schema": {"name": "place", "schema": CITY}}
    thought, text, _ = meaning(chat(server, response_format=schema))
    assert (thought, json.loads(text)) == ("Hm, é.", json.loads(BERN))

    server.script(THOUGHT + FINAL + "Sun")
    thought, text, [(name, arguments)] = meaning(chat(server, tools=TOOLS, tool_choice="required"))
    assert (thought, text, name, list(json.loads(arguments))) == ("Hm, é.", "", "weather", ["city"])

    server.script(THOUGHT + "<|channel|>commentary to=functions.weather<|message|>Sun")
    assert meaning(chat(server, tools=TOOLS, tool_choice="none")) == ("Hm, é.", "Sun", [])

    server.script(THOUGHT + FINAL + "Sun, é. Rain")
    assert meaning(chat(server, stop=["é"])) == ("Hm, é.", "Sun, ", [])


def test_a_spent_budget_opens_the_answer(server):
    server.script(THOUGHT + FINAL + "Sun")
    choice = chat(server, extra_body={"thinking_budget_tokens": 2})
    assert meaning(choice) == ("Hm", "Sun", [])


def test_a_reply_that_kept_its_headers_can_be_sent_back(server):
    def after(text):
        return prompt_of(server, [*HELLO, {"role": "assistant", "content": text}, *HELLO])

    assert after(THOUGHT + FINAL + "Sun") == after("Sun")


# ---- The terminal ----


@pytest.fixture(scope="module")
def parrot(tmp_path_factory):
    """A model in which each token of one reply leads to the next, so that none may come twice."""
    reply = ["<|channel|>", "analysis", "<|message|>", "?", "<|end|>", "<|start|>"]
    reply += ["assistant" + FINAL, "!", "<|return|>"]
    folder = tmp_path_factory.mktemp("parrot")
    markers = [*MARKERS, reply[1], reply[6]]
    write_tiny_model(folder, "channels", markers)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    file = json.loads(tokenizer.to_str())
    for token in file["added_tokens"]:
        token["special"] = token["content"] in MARKERS
    (folder / "tokenizer.json").write_text(json.dumps(file))

    config = read_config(folder)
    tensors = llama_tensors(config)
    for name, tensor in tensors.items():
        tensor[:] = "norm" in name
    ids = [tokenizer.token_to_id(token) for token in ["t", *reply]]  # a prompt ends in "assistant"
    tensors["model.embed_tokens.weight"][ids[:-1]] = np.eye(len(reply), config["hidden_size"])
    tensors["lm_head.weight"][ids[1:]] = np.eye(len(reply), config["hidden_size"]) * 8
    return write_model(folder, config, tensors)


def test_generate(parrot):
    reply = penstock_json("generate", "-m", parrot, "-p", "Hi")
    assert (reply["reasoning"], reply["text"], reply["finish_reason"]) == ("?", "!", "stop")
    assert penstock_json("generate", "-m", parrot, "-p", "Hi", "-n", 2)["text"] == ""


def test_run(parrot):
    result = penstock("run", "-m", parrot, stdin=b"Hi\nHo\n")
    assert (result.stdout, result.stderr.count(b"?\n\n")) == (b"!\n!\n", 2)
    second = "<|start|>system<|message|>Effort: medium<|end|><|start|>user<|message|>Hi<|end|>"
    second += (
        f"<|start|>assistant{FINAL}!<|end|><|start|>user<|message|>Ho<|end|><|start|>assistant"
    )
    n_prompt = len(Tokenizer.from_file(str(parrot / "tokenizer.json")).encode(second).ids)
    assert f"[prompt: {n_prompt} tokens".encode() in result.stderr
