"""penstock generate, on trained models against transformers, and on a tiny random one."""

import os

import pytest
from claims import case
from commands import (
    BASE_MODEL,
    CHAT_MODEL,
    assert_refused,
    penstock,
    penstock_json,
    reference_choices,
    trained,
    variant,
    write_babbler,
)
from safetensors.numpy import load_file, save_file
from tokenizers import Tokenizer

QUESTION = "What is the capital of France?"
STORY = "Once upon a time, in a café by the sea,"


def generate(model, *flags, stdin=b""):
    return penstock_json("generate", "-m", model, *flags, stdin=stdin)


def tell(model, *flags):
    return generate(model, "--raw", "-p", STORY, "-n", 8, *flags)


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return write_babbler(tmp_path_factory.mktemp("babbler"))


@pytest.fixture(scope="module")
def greedy(base):
    return tell(base, "--temperature", 0)


def check_against_transformers(name, result, tolerance):
    ids, logprobs = reference_choices(name, result["prompt_ids"], result["ids"])
    assert result["ids"] == ids
    assert result["logprobs"] == pytest.approx(logprobs, abs=tolerance)


def test_chat_matches_transformers():
    from transformers import AutoTokenizer

    folder = trained(CHAT_MODEL)
    result = generate(CHAT_MODEL, "-p", QUESTION, "--system", "Be brief.", "--temperature", 0)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": QUESTION}]
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert result["prompt_ids"] == prompt
    assert result["finish_reason"] == "stop" and result["ids"][-1] == tokenizer.eos_token_id
    assert result["text"] == tokenizer.decode(result["ids"][:-1]) and "Paris" in result["text"]
    check_against_transformers(CHAT_MODEL, result, 0.05)


def test_raw_text_matches_transformers():
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(trained(BASE_MODEL))
    result = tell(BASE_MODEL, "--temperature", 0)
    assert result["prompt_ids"] == tokenizer.encode(STORY)
    assert result["text"] == tokenizer.decode(result["ids"])
    assert (len(result["ids"]), result["finish_reason"]) == (8, "length")
    check_against_transformers(BASE_MODEL, result, 0.05)


@pytest.mark.shows_effect("model", "raw", "system", "max-tokens", "json")
def test_raw_skips_the_template_and_its_system_message(tiny_model):
    tokenizer = Tokenizer.from_file(str(tiny_model / "tokenizer.json"))

    def prompt(*flags):
        result = generate(tiny_model, "-p", "Hi", "-n", 3, "--ignore-eos", *flags)
        assert len(result["ids"]) == 3
        return tokenizer.decode(result["prompt_ids"], skip_special_tokens=False)

    assert prompt("--raw") == "Hi" and prompt().startswith("<|im_start|>user\nHi")
    assert prompt("--system", "Be brief") == "<|im_start|>system\nBe brief<|im_end|>\n" + prompt()


def test_text_is_valid_wherever_the_bytes_stop(base):
    tokenizer = Tokenizer.from_file(str(base / "tokenizer.json"))
    for seed in range(12):
        result = tell(base, "--temperature", 100, "--seed", seed, "-n", 1 + 5 * seed)
        assert result["text"] == tokenizer.decode(result["ids"])


def test_timings_have_llama_servers_fields(greedy):
    timings = greedy["timings"]
    phases = ["prompt", "predicted"]
    fields = [f"{p}_{f}" for p in phases for f in ["n", "ms", "per_token_ms", "per_second"]]
    assert set(timings) == {"cache_n", "draft_n", "draft_n_accepted", *fields}
    assert (timings["prompt_n"], timings["predicted_n"]) == (len(greedy["prompt_ids"]), 8)
    assert timings["predicted_per_second"] == pytest.approx(7e3 / timings["predicted_ms"])


def test_without_a_template_it_streams_raw_text_with_a_notice(base, greedy):
    result = penstock("generate", "-m", base, "-p", STORY, "-n", 8, "--temperature", 0)
    assert result.stdout.decode() == greedy["text"] + "\n"
    assert b"device: cpu" in result.stderr and b"no chat template" in result.stderr


@pytest.mark.shows_effect("seed")
def test_a_reported_seed_repeats_the_reply(base):
    first, other = (tell(base, "--temperature", 9, "--top-k", 0, "--min-p", 0) for _ in range(2))
    again = tell(base, "--temperature", 9, "--top-k", 10**6, "--min-p", 0, "--seed", first["seed"])
    assert first["ids"] != other["ids"]
    assert (again["ids"], again["logprobs"]) == (first["ids"], first["logprobs"])


def test_sampling_defaults_come_from_flags_then_the_model_then_llama_cpp(base, greedy, tmp_path):
    def with_config(name, **keys):
        return variant(base, tmp_path / name, {"generation_config.json": keys})

    cold = with_config("cold", do_sample=False, temperature=3)
    hot = with_config("hot", do_sample=True, temperature=3)
    stated = ["--temperature", 3, "--top-k", 40, "--top-p", 0.95, "--min-p", 0.05]
    expected = tell(base, "--seed", 1, *stated)["ids"]
    assert tell(cold, "--seed", 1)["ids"] == greedy["ids"] != expected
    assert tell(hot, "--seed", 1)["ids"] == expected
    assert tell(cold, "--seed", 1, "--temperature", 3)["ids"] == expected


@pytest.mark.parametrize(
    "file, naming",
    [
        case("ignore-eos", "config.json", lambda id, token: {"eos_token_id": id}),
        ("generation_config.json", lambda id, token: {"eos_token_id": [1000, id]}),
        ("tokenizer_config.json", lambda id, token: {"eos_token": token}),
        ("special_tokens_map.json", lambda id, token: {"eos_token": {"content": token}}),
    ],
)
def test_every_file_can_name_a_stop_token(base, greedy, tmp_path, file, naming):
    tokenizer = Tokenizer.from_file(str(base / "tokenizer.json"))
    stop = greedy["ids"][3]
    model = variant(base, tmp_path / "m", {file: naming(stop, tokenizer.id_to_token(stop))})
    result = tell(model, "--temperature", 0)
    assert result["ids"] == greedy["ids"][: greedy["ids"].index(stop) + 1]
    assert result["text"] == tokenizer.decode(result["ids"][:-1])
    assert result["finish_reason"] == "stop"
    if file == "config.json":
        assert tell(model, "--temperature", 0, "--ignore-eos")["ids"] == greedy["ids"]


@pytest.mark.shows_effect("ctx-size")
def test_a_full_context_ends_the_reply(base, greedy):
    result = tell(base, "--temperature", 0, "-n", -1, "-c", len(greedy["prompt_ids"]) + 3)
    assert (result["ids"], result["finish_reason"]) == (greedy["ids"][:3], "length")


@pytest.mark.shows_effect("prompt", "prompt-file")
def test_a_prompt_is_the_same_from_a_flag_a_file_or_a_pipe(base, tmp_path):
    text = "Première ligne\n\nsecond line\n"
    saved_on_windows = b"\xef\xbb\xbf" + text.replace("\n", "\r\n").encode()
    file = tmp_path / "my prompt.txt"
    file.write_bytes(saved_on_windows)
    typed = generate(base, "-n", 0, "-p", text)
    assert (typed["text"], typed["ids"], typed["finish_reason"]) == ("", [], "length")
    assert generate(base, "-n", 0, "-f", file)["prompt_ids"] == typed["prompt_ids"]
    assert generate(base, "-n", 0, stdin=saved_on_windows)["prompt_ids"] == typed["prompt_ids"]


@pytest.mark.parametrize(
    "flags, stdin, words",
    [
        (["-c", 512], b"a" * 600, ["600", "512"]),
        ([], b"caf\xe9", ["UTF-8 at byte 3"]),
        ([], b"", ["empty"]),
        (["-c", 100001], b"a", ["100001", "100000"]),
        (["-f", "no-such-prompt.txt"], b"", ["no-such-prompt.txt"]),
        (["-p", "a", "-f", "b"], b"", ["-p", "-f"]),
        (["--system", "a"], b"a", ["--system", "--raw"]),
    ],
    ids=["long", "latin-1", "empty", "context", "no file", "two prompts", "system"],
)
def test_bad_input_gets_one_line(base, flags, stdin, words):
    assert_refused(penstock("generate", "-m", base, "--raw", *flags, stdin=stdin), *words)


@pytest.mark.parametrize("key, value", [("eos_token_id", "end"), ("top_p", 7), ("top_k", [])])
def test_a_bad_generation_config_is_refused_by_name(base, tmp_path, key, value):
    model = variant(base, tmp_path / "m", {"generation_config.json": {key: value}})
    assert_refused(penstock("generate", "-m", model, "-p", "a"), "generation_config.json", key)


def test_a_broken_template_stops_only_chat(base, greedy, tmp_path):
    model = variant(base, tmp_path / "m", {"tokenizer_config.json": {"chat_template": "{% if %}"}})
    assert_refused(penstock("generate", "-m", model, "-p", "a"), "template")
    assert tell(model, "--temperature", 0)["ids"] == greedy["ids"]


def test_logits_that_are_not_finite_are_an_error(base, tmp_path):
    model = variant(base, tmp_path / "m", {})
    tensors = load_file(base / "model.safetensors")
    tensors["model.norm.weight"][0] = float("nan")
    (model / "model.safetensors").unlink()
    save_file(tensors, model / "model.safetensors")
    assert_refused(penstock("generate", "-m", model, "--raw", "-p", "a", "--json"), "finite")


def test_a_closed_pipe_ends_the_reply(base):
    reader, writer = os.pipe()
    os.close(reader)
    result = penstock("generate", "-m", base, "--raw", "-p", "a", "--ignore-eos", stdout=writer)
    os.close(writer)
    assert_refused(result, "standard output")
