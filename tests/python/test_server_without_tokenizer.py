"""A model of random weights with no tokenizer beside its config takes and gives only ids."""

import json

import pytest
from checkpoints import LLAMA
from serving import HELLO, Server

IDS = {"prompt": [1, 2], "max_tokens": 2, "ignore_eos": True}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    config = tmp_path_factory.mktemp("wordless") / "config.json"
    config.write_text(json.dumps(LLAMA))
    with Server(None, "--config", config) as server:
        yield server


def test_text_is_refused(server):
    for path, body, words in [
        ("/v1/completions", {"prompt": "x"}, "prompt can't be text, since the model has no token"),
        ("/v1/completions", IDS | {"logit_bias": {"x": 1}}, "logit_bias can't be text"),
        ("/v1/completions", IDS | {"grammar": 'root ::= "x"'}, "no tokenizer"),
        ("/completion", {"prompt": [1, "x"]}, "prompt[1] can't be text"),
        ("/tokenize", {"content": [1], "parse_special": False}, "no tokenizer"),
        ("/detokenize", {"tokens": [1]}, "no tokenizer"),
        ("/v1/chat/completions", {"messages": HELLO}, "no chat template"),
        ("/v1/messages/count_tokens", {"messages": HELLO}, "no chat template"),
        ("/v1/responses", {"input": "x"}, "no chat template"),
    ]:
        reply = server.post(path, body)
        assert reply.status == 400 and words in reply.json["error"]["message"], (path, reply.text)


def test_ids_are_continued_and_scored(server):
    scored = IDS | {"echo": True, "logprobs": 1, "return_token_ids": True}
    (choice,) = server.post("/v1/completions", scored).json["choices"]
    assert (choice["text"], len(choice["token_ids"])) == ("", 2)
    assert choice["logprobs"]["tokens"] == [""] * 4
    assert all(logprob < 0 for logprob in choice["logprobs"]["token_logprobs"][1:])
    reply = server.post("/completion", IDS | {"n_probs": 1}).json
    assert (reply["content"], reply["prompt"]) == ("", "")
    assert [token["bytes"] for token in reply["completion_probabilities"]] == [[], []]
    assert server.get("/props").status == server.get("/v1/models").status == 200
