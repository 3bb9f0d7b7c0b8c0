"""llama-server's own routes."""

import json

import pytest
from serving import END, HELLO, Server
from tokenizers import Tokenizer, processors

TEXTS = ["", "Hello, world!", " two  spaces\r\n", "naïve 😀 日本語\0", "<|im_start|>user"]


@pytest.mark.parametrize(
    "fields, content, stop_type, word",
    [
        ({}, "Hello", "eos", ""),
        ({"n_predict": 2}, "He", "limit", ""),
        ({"n_predict": 0}, "", "limit", ""),
        ({"n_predict": -1, "stop": ["lo"]}, "Hel", "word", "lo"),
    ],
    ids=str,
)
def test_completion(scripted, fields, content, stop_type, word):
    body = {"prompt": "abc", "return_tokens": True, "temperature": 0.5} | fields
    reply = scripted.post("/completion", body).json
    *chunks, last = [event.data for event in scripted.events("/completions", body)]
    assert reply["content"] == "".join(chunk["content"] for chunk in [*chunks, last]) == content
    ids = scripted.encode(content + word + END * (stop_type == "eos"))
    assert reply["tokens"] == [id for chunk in [*chunks, last] for id in chunk["tokens"]] == ids
    assert not any(chunk["stop"] for chunk in chunks)
    expected = {"stop": True, "stop_type": stop_type, "stopping_word": word, "truncated": False}
    expected |= {"tokens_evaluated": 3, "tokens_predicted": len(ids), "prompt": "abc"}
    for summary in [reply, last]:
        assert {key: summary[key] for key in expected} == expected
        assert summary["generation_settings"]["temperature"] == 0.5
        assert (summary["timings"]["prompt_n"], summary["timings"]["predicted_n"]) == (3, len(ids))


def test_several_prompts_give_a_list(scripted):
    replies = scripted.post("/completion", {"prompt": ["a", [98, "c"]], "n_probs": 3}).json
    assert [(r["index"], r["prompt"], r["tokens"]) for r in replies] == [
        (0, "a", []),
        (1, "bc", []),
    ]
    scores = replies[1]["completion_probabilities"]
    assert [score["id"] for score in scores] == scripted.encode("Hello" + END)
    assert all(len(score["top_logprobs"]) == 3 for score in scores)


@pytest.mark.parametrize("text", TEXTS)
def test_tokens_are_those_of_the_tokenizers_library(smollm, text):
    ids = Tokenizer.from_file(str(smollm.model / "tokenizer.json")).encode(text).ids
    assert smollm.post("/tokenize", {"content": text}).json == {"tokens": ids}
    assert smollm.post("/tokenize", {"prompt": text}).json["count"] == len(ids)
    assert smollm.post("/detokenize", {"tokens": ids}).json["content"] == text

    tokens = smollm.post("/tokenize", {"content": text, "with_pieces": True}).json["tokens"]
    assert [token["id"] for token in tokens] == ids
    pieces = [token["piece"] for token in tokens]
    assert b"".join(p.encode() if isinstance(p, str) else bytes(p) for p in pieces) == text.encode()


def test_only_text_gets_a_bos(tiny_model, tmp_path):
    for file in tiny_model.iterdir():
        (tmp_path / file.name).write_bytes(file.read_bytes())
    tokenizer = Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    bos = tokenizer.token_to_id("<|im_start|>")
    tokenizer.post_processor = processors.TemplateProcessing("B $A", special_tokens=[("B", bos)])
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    assert tokenizer.encode("a").ids == [bos, 97]

    with Server(tmp_path, scripted=True) as server:
        assert server.post("/tokenize", {"content": "a"}).json["tokens"] == [97]
        body = {"content": "a", "add_special": True, "parse_special": False}
        assert server.post("/tokenize", body).json["tokens"] == [bos, 97]
        assert server.post("/tokenize", {"prompt": "a"}).json["tokens"] == [bos, 97]

        body = {"prompt": ["ab", [97], ["a", 98, "c"]], "return_token_ids": True, "echo": True}
        choices = server.post("/v1/completions", body | {"logprobs": 0}).json["choices"]
        assert [c["prompt_token_ids"] for c in choices] == [[bos, 97, 98], [97], [bos, 97, 98, 99]]
        assert choices[0]["text"] == "abHello"
        assert choices[0]["logprobs"]["text_offset"][:5] == [0, 0, 1, 2, 3]
        choices = server.post("/v1/completions", body | {"add_special_tokens": False}).json[
            "choices"
        ]
        assert choices[0]["prompt_token_ids"] == [97, 98]


def test_apply_template(scripted):
    def prompt(messages=HELLO, **fields):
        return scripted.post("/apply-template", {"messages": messages} | fields).json["prompt"]

    question, opening = "<|im_start|>user\nHello<|im_end|>\n", "<|im_start|>assistant\n"
    assert prompt() == question + opening
    assert prompt(add_generation_prompt=False) == question
    assert prompt([*HELLO, {"role": "assistant", "content": "Hi"}]) == question + opening + "Hi"
    for fields in [
        {"reasoning_effort": "none"},
        {"chat_template_kwargs": {"enable_thinking": False}},
    ]:
        assert prompt(**fields) == question + opening + "<think>\n\n</think>\n\n"

    tool = {"type": "function", "function": {"name": "f", "description": "x < y & 'é' a/b"}}
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": '{"z":1,"a":2}'}}
    turns = [{"role": "assistant", "tool_calls": [call]}]
    turns += [{"role": "tool", "tool_call_id": "1", "content": "3"}]
    rendered = prompt(HELLO + turns, tools=[tool])
    assert json.dumps(tool["function"], ensure_ascii=False)[:-1] in rendered
    assert '{"name": "f", "arguments": {"z": 1, "a": 2}}' in rendered


def test_props_and_health(tiny):
    props = tiny.get("/props").json
    assert props["chat_template"] == (tiny.model / "chat_template.jinja").read_text()
    assert (props["total_slots"], props["eos_token"]) == (32, END)
    assert props["model_path"] == str(tiny.model) and props["chat_template_caps"]["supports_tools"]
    defaults = props["default_generation_settings"]
    assert (defaults["n_ctx"], defaults["params"]["top_k"]) == (4096, 40)
    assert tiny.get("/health").json == tiny.get("/v1/health").json == {"status": "ok"}


@pytest.mark.shows_effect("no-slots")
def test_slots_and_metrics(tiny_model):
    with Server(tiny_model, "--parallel", 1, "--ctx-size", 8192, scripted=True) as server:
        idle = [{"id": 0, "n_ctx": 8192, "speculative": False, "is_processing": False}]
        assert server.get("/slots?fail_on_no_slot=1").json == idle
        server.script("la ", repeats=True, step_ms=20)
        with server.stream("/completion", {"prompt": "secret", "top_k": 7}) as stream:
            next(stream)
            server.wait_for(lambda: server.get("/slots").json[0]["is_processing"])
            busy = server.get("/slots?fail_on_no_slot=0")
            assert busy.json[0]["params"]["top_k"] == 7 and "secret" not in busy.text
            assert server.get("/slots?fail_on_no_slot=1").status == 503
            assert server.metric("vllm:num_requests_running") == 1
        server.wait_for(lambda: server.get("/slots").json == idle)
        assert server.get("/metrics").headers["Content-Type"].startswith("text/plain")

    with Server(tiny_model, "--no-slots") as server:
        reply = server.get("/slots")
        assert (reply.status, reply.json["error"]["type"]) == (501, "not_supported_error")
