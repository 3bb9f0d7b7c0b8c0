"""penstock embed and penstock rerank: their input, their output and their messages."""

import numpy as np
import pytest
from commands import assert_refused, penstock, penstock_json
from embedders import LIMIT, QUERY, TEXTS, WIDTH, embed, repeated, rerank, unit, vectors_of


@pytest.mark.shows_effect("text")
def test_flags_a_windows_file_and_a_pipe_give_the_same_vectors(tiny_embedder, tmp_path):
    expected = vectors_of(penstock_json("embed", tiny_embedder, *repeated("-p", TEXTS)))
    file = tmp_path / "texts.txt"
    file.write_bytes("\r\n".join([*TEXTS, "", ""]).encode("utf-8-sig"))
    assert np.array_equal(embed(tiny_embedder, [], "-f", file), expected)

    piped = penstock("embed", "-m", tiny_embedder, stdin="\n\n".join(TEXTS).encode())
    assert np.array_equal(np.loadtxt(piped.stdout.splitlines(), np.float32), expected)
    assert b"empty lines are skipped, 4 in all" in piped.stderr
    assert f"cut 1 of 5 texts to the limit of {LIMIT} tokens".encode() in piped.stderr


def test_thousands_of_lines_keep_their_order(tiny_embedder):
    lines = [str(number % 7) for number in range(2500)]
    reply = penstock_json("embed", tiny_embedder, stdin="\n".join(lines).encode())
    assert np.array_equal(vectors_of(reply), embed(tiny_embedder, lines[:7])[np.arange(2500) % 7])
    assert reply["usage"] == {"prompt_tokens": 7500, "total_tokens": 7500}


@pytest.mark.shows_effect("dimensions", "no-normalize")
def test_vectors_are_cut_and_then_scaled(tiny_embedder):
    whole = embed(tiny_embedder, TEXTS, "--no-normalize")
    assert np.linalg.norm(whole, axis=1).min() > 2
    assert np.allclose(
        embed(tiny_embedder, TEXTS, "--dimensions", 5), unit(whole[:, :5]), atol=1e-6
    )
    too_many = penstock("embed", tiny_embedder, "-p", "x", "--dimensions", WIDTH + 1)
    assert_refused(too_many, f"{WIDTH + 1} dimensions", str(WIDTH))


@pytest.mark.shows_effect("query", "document", "top-n")
def test_rerank_lists_the_best_documents_first(tiny_reranker):
    documents = [*TEXTS, "--- like a flag", TEXTS[1]]
    results = rerank(tiny_reranker, QUERY, documents)["results"]
    keys = [(-result["relevance_score"], result["index"]) for result in results]
    assert keys == sorted(keys) and len({score for score, _ in keys}) == len(documents) - 1
    assert all(result["document"]["text"] == documents[result["index"]] for result in results)
    assert rerank(tiny_reranker, "Another?", documents)["results"] != results

    piped = "\r\n".join(documents).encode()
    printed = penstock("rerank", tiny_reranker, "-q", QUERY, "--top-n", 3, stdin=piped).stdout
    assert printed.decode().split("\n")[:-1] == [
        f"{result['relevance_score']:.6g}\t{result['index']}\t{result['document']['text']}"
        for result in results[:3]
    ]


@pytest.mark.parametrize(
    "flags, stdin, words",
    [
        ([], b"\n\r\n", ["standard input has no text"]),
        ([], b"fine\n\ncaf\xe9\n", ["line 3", "UTF-8 at byte 3"]),
        ([], "wide".encode("utf-16-le"), ["standard input", "UTF-16"]),
        (["-p", ""], b"", ["-p", "some text"]),
        (["-p", "x", "-f", "texts.txt"], b"", ["not both"]),
        (["-f", "/no/such.txt"], b"", ["/no/such.txt"]),
        (["-p", "x", "-p", "y" * 60, "--truncate", "off"], b"", ["text 2", "62 tokens", "48"]),
    ],
)
def test_bad_input_is_named(tiny_embedder, flags, stdin, words):
    assert_refused(penstock("embed", tiny_embedder, *flags, stdin=stdin), *words)


def test_a_model_of_another_use_says_what_it_does(tiny_embedder, tiny_reranker, tiny_model):
    assert_refused(penstock("embed", tiny_model, "-p", "x"), "doesn't embed", "--pooling")
    assert_refused(penstock("embed", tiny_reranker, "-p", "x"), "penstock rerank")
    assert_refused(penstock("rerank", tiny_embedder, "-q", "x", "-d", "y"), "penstock embed")
    assert_refused(penstock("rerank", tiny_reranker, "-d", "y"), "no query")
    assert_refused(penstock("generate", "-m", tiny_embedder, "-p", "x"), "penstock embed")
    assert_refused(penstock("run", tiny_reranker), "penstock rerank")
    drafting = penstock("generate", "-m", tiny_model, "-p", "x", "--draft-model", tiny_embedder)
    assert_refused(drafting, "can't be a draft")
