"""/v1/embeddings and /v1/rerank, with their other paths and their clients."""

import base64
import json
import random

import numpy as np
import penstock
import pytest
from embedders import (
    LIMIT,
    POSITIONS,
    QUERY,
    TEXTS,
    TOKENS,
    WIDTH,
    embed,
    rerank,
    scores_of,
    unit,
    vectors_of,
)
from serving import HELLO, Server, write_tiny_model
from tokenizers import Tokenizer

SHORT = [text for text in TEXTS if len(text) < LIMIT]
LONG = max(TEXTS, key=len)
EMBED, RERANK = "/v1/embeddings", "/v1/rerank"


@pytest.fixture(scope="module")
def embedder(tiny_embedder):
    with Server(tiny_embedder, "--alias", "tiny", "--embeddings") as server:
        yield server


@pytest.fixture(scope="module")
def reranker(tiny_reranker):
    with Server(tiny_reranker, "--reranking") as server:
        yield server


def vectors(server, input, **fields):
    reply = server.post(EMBED, {"input": input, **fields})
    assert reply.status == 200, reply.text
    return vectors_of(reply.json)


def assert_error(reply, *words, status=400):
    assert reply.status == status, reply.text
    assert all(word in reply.json["error"]["message"] for word in words), reply.text


def test_the_sdk_gets_the_commands_vectors_in_every_form(embedder):
    expected = embed(embedder.model, SHORT)
    tokenizer = Tokenizer.from_file(str(embedder.model / "tokenizer.json"))
    ids = [tokenizer.encode(text).ids for text in SHORT]
    with embedder.openai() as client:
        for form in [{}, {"encoding_format": "float"}]:  # its default is base64
            for input, rows in [(SHORT, ...), (ids, ...), (SHORT[1], [1]), (ids[2], [2])]:
                reply = client.embeddings.create(model="any", input=input, **form)
                assert np.array_equal(vectors_of(reply.model_dump()), expected[rows])
        reply = client.embeddings.create(model="any", input=SHORT, dimensions=7)
    assert np.allclose(vectors_of(reply.model_dump()), unit(expected[:, :7]), atol=1e-6)
    assert (reply.object, reply.model, reply.data[0].object) == ("list", "tiny", "embedding")
    assert reply.usage.prompt_tokens == reply.usage.total_tokens == sum(map(len, ids))


def test_llama_servers_shape_and_the_further_fields(embedder):
    raw = embed(embedder.model, SHORT, "--no-normalize")
    assert np.array_equal(vectors(embedder, SHORT, normalize=False), raw)
    for path in ["/embedding", "/embeddings"]:
        reply = embedder.post(path, {"content": SHORT, "embd_normalize": -1}).json
        assert np.array_equal(vectors_of({"data": reply}), raw[:, None])
    asked = vectors(embedder, "cats", prompt_name="query")
    assert np.array_equal(asked, vectors(embedder, "Find: cats"))
    assert embedder.get("/v1/models").json["models"][0]["capabilities"] == ["embedding"]


@pytest.mark.shows_effect("truncate")
def test_a_long_text_is_refused_unless_it_may_be_cut(embedder, reranker):
    reply = embedder.post(EMBED, {"input": ["x", "y" * 60]})
    assert_error(reply, "input[1]", "62 tokens", '"truncate": true')
    expected = {"code": "context_length_exceeded", "n_prompt_tokens": 62, "n_ctx": LIMIT}
    assert expected.items() <= reply.json["error"].items()
    cut = embed(embedder.model, [LONG])
    assert np.array_equal(vectors(embedder, LONG, truncate=True), cut)
    assert np.array_equal(vectors(embedder, LONG, truncate_prompt_tokens=-1), cut)
    assert np.array_equal(
        vectors(embedder, LONG, truncate_prompt_tokens=6), vectors(embedder, "Dogs")
    )
    assert np.array_equal(
        vectors(embedder, [9] * 99, truncate=True), vectors(embedder, [9] * LIMIT)
    )
    with Server(embedder.model, "--truncate", "on") as cutting:
        assert np.array_equal(vectors(cutting, LONG), cut)
    whole = {"query": QUERY, "documents": [LONG], "truncate": False}
    assert_error(reranker.post(RERANK, whole), "documents[0]", "with the query")


@pytest.mark.parametrize(
    "body, words",
    [
        ({}, ["input is required"]),
        ({"input": ""}, ["input", "empty"]),
        ({"input": []}, ["input", "no tokens"]),
        ({"input": ["x", ""]}, ["input[1]", "empty"]),
        ({"input": ["x", None]}, ["input[1] is required"]),
        ({"input": [[1], []]}, ["input[1]", "no tokens"]),
        ({"input": 5}, ["input must be a string or a list"]),
        ({"input": [{"text": "x"}]}, ["input[0] must be"]),
        ({"input": [1, len(TOKENS)]}, ["input[1]", f"0 to {len(TOKENS) - 1}"]),
        ({"input": [1] * (LIMIT + 1)}, [f"{LIMIT + 1} tokens"]),
        ({"input": ["x"] * 2049}, ["2049", "2048"]),
        ({"input": "x", "dimensions": WIDTH + 1}, ["dimensions", f"1 to {WIDTH}"]),
        ({"input": "x", "encoding_format": "int8"}, ["encoding_format", "float, base64"]),
        ({"input": "x", "embd_normalize": 1}, ["embd_normalize"]),
        ({"input": "x", "prompt_name": "none"}, ["prompt_name", "query"]),
        ({"input": "x", "truncate_prompt_tokens": 0}, ["truncate_prompt_tokens"]),
        ({"input": "x", "truncate_prompt_tokens": 1}, ["2 special tokens"]),
        ({"input": "x", "stream": True}, ["stream is not supported"]),
    ],
)
def test_bad_embedding_requests_name_the_field(embedder, body, words):
    assert_error(embedder.post(EMBED, body), *words)


def test_rerank_gives_the_commands_ranking_at_every_path(reranker):
    expected = rerank(reranker.model, QUERY, TEXTS)
    body = {"model": "any", "query": QUERY, "documents": [*TEXTS[:-1], {"text": TEXTS[-1]}]}
    for path in [RERANK, "/v2/rerank", "/rerank", "/v1/reranking", "/reranking"]:
        assert expected.items() <= reranker.post(path, body).json.items()
    best = reranker.post(RERANK, body | {"top_n": 2, "return_documents": False}).json["results"]
    assert best == [{key: result[key] for key in best[0]} for result in expected["results"][:2]]
    assert best[0].keys() == {"index", "relevance_score"}
    assert len(reranker.post(RERANK, body | {"top_n": 99}).json["results"]) == len(TEXTS)
    blank = scores_of(reranker.post(RERANK, {"query": QUERY, "documents": ["", " "]}).json)
    assert blank[0] == blank[1]


@pytest.mark.parametrize(
    "changes, words",
    [
        ({"query": None}, ["query is required"]),
        ({"query": ""}, ["query is empty"]),
        ({"query": ["x"]}, ["query must be a string"]),
        ({"documents": None}, ["documents is required"]),
        ({"documents": []}, ["documents is empty"]),
        ({"documents": "x"}, ["documents must be a list"]),
        ({"documents": ["x", 3]}, ["documents[1] must be a string"]),
        ({"documents": [{"image": "x"}]}, ["documents[0].text is required"]),
        ({"top_n": -1}, ["top_n"]),
        ({"query": "x" * 20000, "documents": ["y"] * 2000}, ["query", "32 MiB"]),
    ],
)
def test_bad_rerank_requests_name_the_field(reranker, changes, words):
    assert_error(reranker.post(RERANK, {"query": "x", "documents": ["y"]} | changes), *words)


def test_any_values_get_a_result_or_a_400(embedder, reranker):
    values = [None, True, -1, 0, 3, 2.5, 1e30, "", "x", "\0", "query", LONG, [], {}, [[]], [None]]
    values += [[1, "x"], ["x", [1]], [{"text": "x"}], [{"text": None}], SHORT]
    keys = "input content query documents top_n dimensions truncate truncate_prompt_tokens".split()
    keys += "prompt_name normalize embd_normalize encoding_format return_documents".split()
    draw = random.Random(0)
    statuses = set()
    for server, path in [(embedder, EMBED), (reranker, RERANK)] * 150:
        body = {"input": SHORT, "query": "x", "documents": SHORT}
        body |= {key: draw.choice(values) for key in draw.sample(keys, 2)}
        reply = server.post(path, body)
        statuses.add((reply.status, "error" in reply.json))
    assert statuses == {(200, False), (400, True)}


def test_a_route_of_another_use_says_what_the_model_does(embedder, reranker, tiny):
    body = {"messages": HELLO, "prompt": "x", "input": "x", "max_tokens": 1, "model": "any"}
    generating = ["/v1/chat/completions", "/v1/completions", "/completion", "/v1/responses"]
    for path in [*generating, "/v1/messages", "/v1/messages/count_tokens", "/apply-template"]:
        assert_error(embedder.post(path, body), "doesn't generate", EMBED)
    assert_error(embedder.post(RERANK, body), "doesn't rerank", EMBED)
    assert_error(reranker.post(EMBED, body), "doesn't embed", RERANK)
    assert_error(tiny.post(EMBED, body), "doesn't embed", "--pooling")
    assert embedder.get("/props").status == embedder.get("/slots").status == 200
    assert embedder.post("/tokenize", {"content": "ab"}).json["tokens"] == [5, TOKENS.index("##b")]


@pytest.mark.shows_effect("embeddings")
def test_a_decoder_embeds_on_request_and_its_cache_changes_no_bit(tiny_model):
    texts = ["a shared instruction, " * 5 + end for end in ["one", "two"]]
    expected = embed(tiny_model, texts, "--pooling", "last")
    with Server(tiny_model, "--embeddings", "--ctx-size", 256, "--step-tokens", 40) as server:
        assert np.array_equal(vectors(server, texts, cache_prompt=False), expected)
        assert np.array_equal(vectors(server, texts[0]), expected[:1])
        assert server.metric("vllm:prefix_cache_hits_total") == 0
        assert np.array_equal(vectors(server, texts[1]), expected[1:])
        assert server.metric("vllm:prefix_cache_hits_total") == 96


def test_base64_holds_a_vector_of_several_pieces(tmp_path):
    with Server(write_tiny_model(tmp_path, hidden_size=448), "--embeddings", "-c", 64) as server:
        reply = server.post(EMBED, {"input": "x", "encoding_format": "base64"}).json
        decoded = base64.b64decode(reply["data"][0]["embedding"], validate=True)
        assert decoded == vectors(server, "x").astype("<f4").tobytes()


def busy_request(n_inputs):
    return {"input": [[9] * POSITIONS] * n_inputs}


def test_requests_share_steps_and_keep_their_bits(tiny_embedder):
    flags = ["--device", "ref", "-c", POSITIONS, "--step-tokens", 8 * POSITIONS]
    with Server(tiny_embedder, *flags) as server:
        texts = [f"text {number}" for number in range(12)]
        expected = vectors(server, texts)
        assert server.metric("llamacpp:n_decode_total") == 1
        with server.send("POST", EMBED, busy_request(8)) as busy:
            server.wait_for(lambda: server.metric("llamacpp:n_decode_total") > 1)
            sent = [server.send("POST", EMBED, {"input": text}) for text in texts]
            assert busy.response.status == 200
        for one, row in zip(sent, expected, strict=True):
            with one:
                assert np.array_equal(vectors_of(json.load(one.response))[0], row)
        assert server.metric("llamacpp:n_decode_total") < 2 + len(texts) / 2
        assert server.metric("vllm:request_success_total", finished_reason="stop") == 32
        assert server.metric("vllm:generation_tokens_total") == 0


def test_a_key_is_needed(tiny_embedder):
    with Server(tiny_embedder, "--api-key", "secret") as server:
        for path in [EMBED, "/embedding", RERANK]:
            assert_error(server.post(path, {"input": "x"}), "API key", status=401)
        assert server.post(EMBED, {"input": "x"}, {"Authorization": "Bearer secret"}).status == 200


def test_a_full_queue_gets_503_and_a_client_that_leaves_ends_its_work(tiny_embedder):
    flags = ["--device", "ref", "-c", POSITIONS, "--parallel", 1, "--max-queue", 1]
    busy = busy_request(300)
    with Server(tiny_embedder, *flags) as server:
        with server.send("POST", EMBED, busy), server.send("POST", EMBED, busy):
            server.wait_for(lambda: server.metric("vllm:num_requests_waiting") > 300)
            assert_error(server.post(EMBED, {"input": "x"}), "--max-queue", status=503)
        server.wait_for(lambda: server.log.count(f"POST {EMBED} 499") == 2)
        assert server.metric("vllm:request_success_total", finished_reason="abort") > 300
        assert server.metric("vllm:num_requests_waiting") == 0
        assert vectors(server, "x").shape == (1, WIDTH)


def test_the_python_client_takes_more_texts_than_one_request_may_have(embedder, reranker):
    many = [str(number % 5) for number in range(2050)] + ["the last"]
    with penstock.Client(embedder.url) as client:
        found = np.array(client.embed(many), np.float32)
        assert np.array_equal(found[-6:], vectors(embedder, many[-6:])) and len(found) == len(many)
        options = {"dimensions": 3, "normalize": False, "prompt_name": "query", "truncate": True}
        assert client.embed([LONG], **options) == vectors(embedder, LONG, **options).tolist()
        with pytest.raises(TypeError, match="list of texts"):
            client.embed("one")
    with penstock.Client(reranker.url) as client:
        ranking = client.rerank(QUERY, many)
        assert client.rerank(QUERY, many, top_n=3) == ranking[:3]
    keys = [(-ranked.score, ranked.index) for ranked in ranking]
    assert keys == sorted(keys) and len(keys) == len(many)
    (last,) = [ranked for ranked in ranking if ranked.text == "the last"]
    alone = scores_of(reranker.post(RERANK, {"query": QUERY, "documents": many[-1:]}).json)
    assert (last.index, np.float32(last.score)) == (2050, alone[0])
