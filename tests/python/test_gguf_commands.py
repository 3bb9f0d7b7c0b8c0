"""Each command takes a GGUF file, and gives what it gives for the same checkpoint."""

import json
import shutil

import gguf_files
import pytest
from commands import assert_refused, penstock, penstock_json
from gguf import GGMLQuantizationType as Type
from gguf import TokenType
from serving import HELLO, Server
from test_offload import emulated, output
from tokenizers import Tokenizer

GREEDY = ["--temp", 0, "-n", 12]
PROMPT = ["-p", "the quick brown fox"]
CHAT = {"messages": HELLO, "temperature": 0, "max_tokens": 12}


@pytest.fixture(scope="module")
def model(tiny_model):
    tokenizer = Tokenizer.from_file(str(tiny_model / "tokenizer.json"))
    ids, added = range(tokenizer.get_vocab_size()), tokenizer.get_added_tokens_decoder()
    kinds = {
        i: TokenType.CONTROL if t.special else TokenType.USER_DEFINED for i, t in added.items()
    }
    merges = json.loads(tokenizer.to_str())["model"]["merges"]
    keys = {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "gpt-2",
        "tokenizer.ggml.tokens": [tokenizer.id_to_token(i) for i in ids],
        "tokenizer.ggml.token_type": [int(kinds.get(i, TokenType.NORMAL)) for i in ids],
        "tokenizer.ggml.merges": [" ".join(pair) for pair in merges] or None,
        "tokenizer.ggml.eos_token_id": min(added),
        "tokenizer.chat_template": (tiny_model / "chat_template.jinja").read_text(),
    }
    return gguf_files.llama(tiny_model).changed(keys)


@pytest.fixture(scope="module")
def file(model, tmp_path_factory):
    return model.write(tmp_path_factory.mktemp("gguf") / "Tiny-F32.gguf")


@pytest.fixture(scope="module")
def quantised(model, tmp_path_factory):
    mixed = gguf_files.retyped(model, lambda name: [Type.Q8_0 if "attn_v" in name else Type.Q4_0])
    return mixed.write(tmp_path_factory.mktemp("gguf") / "Tiny-Q4_0.gguf")


def generated(path, *flags):
    return penstock_json("generate", "-m", path, *PROMPT, *GREEDY, *flags)["ids"]


@pytest.fixture(scope="module")
def expected(tiny_model):
    return generated(tiny_model)


def test_generate_takes_a_file_any_part_or_their_folder(model, file, expected, tmp_path):
    assert generated(file) == expected
    model.write(tmp_path / "tiny.gguf", split_max_tensors=8)
    assert generated(tmp_path / "tiny-00002-of-00003.gguf") == expected
    assert generated(tmp_path) == expected


def test_a_folders_other_files_are_passed_over(model, file, expected, tiny_model, tmp_path):
    shutil.copy(file, tmp_path / "tiny-imatrix-F32.GGUF")
    shutil.copy(tiny_model / "config.json", tmp_path)
    for kind in ("mmproj", "imatrix", "adapter"):
        model.changed({"general.type": kind}).write(tmp_path / f"{kind[0]}.gguf")
    for name in ("._tiny.gguf", "mtp-tiny.gguf"):
        (tmp_path / name).touch()
    assert generated(tmp_path) == expected


def test_safetensors_come_before_a_file_beside_them(quantised, expected, tiny_model, tmp_path):
    shutil.copytree(tiny_model, tmp_path, dirs_exist_ok=True)
    shutil.copy(quantised, tmp_path)
    assert generated(tmp_path) == expected != generated(quantised)


def test_a_folder_of_several_models_or_without_the_first_part(model, file, quantised, tmp_path):
    model.write(tmp_path / "tiny.gguf", split_max_tensors=8).unlink()
    assert_refused(penstock("generate", "-m", tmp_path, *PROMPT), "00001-of-00003", "No such file")
    shutil.copy(file, tmp_path)
    shutil.copy(quantised, tmp_path)
    assert_refused(penstock("generate", "-m", tmp_path, *PROMPT), file.name, quantised.name)


def test_run(file, tiny_model):
    replies = [penstock("run", path, *GREEDY, stdin=b"Hello\n") for path in (file, tiny_model)]
    assert replies[0].returncode == 0, replies[0].stderr
    assert replies[0].stdout == replies[1].stdout != b""


def test_serve(file, tiny):
    with Server(file, "--ctx-size", 256) as server:
        assert "Tiny-F32" in server.get("/v1/models").json["data"][0]["id"]
        reply = server.post("/v1/chat/completions", CHAT).json
    assert reply["choices"] == tiny.post("/v1/chat/completions", CHAT).json["choices"]


def test_a_draft_model_of_either_format(file, tiny_model):
    for target, draft in [(file, tiny_model), (tiny_model, file)]:
        with Server(target, "--draft-model", draft, "--draft-min", 3, "--ctx-size", 256) as server:
            timings = server.post("/v1/chat/completions", CHAT).json["timings"]
        assert timings["draft_n_accepted"] >= 6


@pytest.mark.usefixtures("small_device")
def test_inspect_bench_and_profile(quantised, tmp_path):
    matrices = [t.data for t in gguf_files.read(quantised).tensors.values() if t.data.ndim == 2]
    size = pytest.approx(sum(matrix.nbytes for matrix in matrices), rel=0.1)
    assert penstock_json("inspect", "-m", quantised)["weights_bytes"] == size
    (result,) = penstock_json("bench", "-m", quantised, "-p", 8, "-n", 0, "--repeats", 1)
    assert result["weights_bytes"] == size and result["tokens_per_second"] > 0
    assert "mlp_down" in str(penstock_json("profile", "-m", quantised, "-n", 2, "-o", tmp_path))


def test_layers_on_two_devices(quantised):
    flags = ["generate", "-m", quantised, *PROMPT, *GREEDY, "-c", 64, "--step-tokens", 32]
    result = emulated(*flags, "--gpu-layers", 1)
    assert "1 layer on cpu" in result.stderr
    assert output(result)["ids"] == generated(quantised)


def test_quantize_refuses(file, tmp_path):
    result = penstock("quantize", "-m", file.parent, "-o", tmp_path / "out")
    assert_refused(result, file.name, "safetensors")
    assert not (tmp_path / "out").exists()
