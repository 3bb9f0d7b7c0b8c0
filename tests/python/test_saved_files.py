"""Text files as editors and shells save them: the clean file's result, or the cause by name."""

import json
import random
import shutil
import subprocess

import pytest
import test_hub
from commands import assert_refused, penstock, penstock_json
from paths import PENSTOCK
from serving import HELLO, Server
from test_hub import NAME

hub, user = test_hub.hub, test_hub.user  # the fixtures

ENCODINGS = ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"]
PROMPT = "Première ligne 😀\n\n日本語\n"
CHAT = "/v1/chat/completions"


def on_windows(text, encoding="utf-16-le"):
    return ("\ufeff" + text.replace("\n", "\r\n")).encode(encoding)


def reordered(value):
    if isinstance(value, dict):
        return {key: reordered(value[key]) for key in reversed(value)}
    return [reordered(item) for item in value] if isinstance(value, list) else value


@pytest.fixture
def model(tiny_model, tmp_path):
    """A copy with every text file that a model which generates may have."""
    folder = shutil.copytree(tiny_model, tmp_path / "mon modèle (2)")
    header = (folder / "model.safetensors").rename(folder / "shard.safetensors").read_bytes()
    names = json.loads(header[8 : 8 + int.from_bytes(header[:8], "little")])
    for name, content in {
        "model.safetensors.index.json": {"weight_map": dict.fromkeys(names, "shard.safetensors")},
        "generation_config.json": {"do_sample": True, "top_k": 3, "temperature": 2.0},
        "special_tokens_map.json": {"eos_token": "<|im_end|>"},
    }.items():
        (folder / name).write_text(json.dumps(content))
    return folder


def reply(model, *flags):
    result = penstock_json("generate", "-m", model, "-n", 12, "--seed", 1, *flags)
    return result["prompt_ids"], result["ids"]


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_a_model_and_a_prompt_saved_on_windows(model, encoding):
    clean = reply(model, "-p", PROMPT)
    for file in [*model.glob("*.json"), *model.glob("*.jinja")]:
        text = file.read_text()
        if file.suffix == ".json":
            text = json.dumps(reordered(json.loads(text)), indent="\t", ensure_ascii=False) + "\n\n"
        file.write_bytes(on_windows(text, encoding))
    (model / "ma question é.txt").write_bytes(on_windows(PROMPT, encoding))
    assert reply(model, "-f", model / "ma question é.txt") == clean


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_any_text_is_decoded_as_python_encoded_it(tiny_model, encoding):
    """The tiny model's tokenizer tells all byte strings apart."""
    chance = random.Random(encoding)
    edges = [0x7F, 0x80, 0x7FF, 0x800, 0xD7FF, 0xE000, 0xFEFF, 0xFFFF, 0x10000, 0x10FFFF]
    codes = edges + [chance.randrange(32, 1 << chance.choice([7, 11, 16, 20])) for _ in range(200)]
    text = "".join(chr(code) for code in codes if not 0xD800 <= code < 0xE000)
    command = ["generate", "-m", tiny_model, "--raw", "-n", 0]
    piped = penstock_json(*command, stdin=on_windows(text, encoding))
    assert piped["prompt_ids"] == penstock_json(*command, "-p", text)["prompt_ids"]


LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:%s\nsize 9\n" % (b"1f" * 32)
DAMAGES = {
    "without a byte-order mark": lambda text: text.encode("utf-16-le"),
    "looks like UTF-16": lambda text: text.encode("utf-16-be"),
    "invalid UTF-16 at byte": lambda text: on_windows(text)[:-1],
    "invalid UTF-16 at byte 4": lambda text: b"\xff\xfea\0\x3d\xd8b\0",  # half of a pair
    "invalid UTF-16 at byte 2": lambda text: b"\xfe\xff\xde\x00",  # the other half
    "invalid UTF-32 at byte 4": lambda text: b"\xff\xfe\0\0\0\0\x11\0",
    "git lfs pull": lambda text: LFS_POINTER,
}


@pytest.mark.parametrize("cause", DAMAGES)
def test_a_file_that_cannot_be_read_is_named_with_the_cause(model, cause):
    (model / "prompt.txt").write_text(PROMPT)
    for file in sorted(set(model.iterdir()) - {model / "shard.safetensors"}):
        text = file.read_text()
        file.write_bytes(DAMAGES[cause](text))
        result = penstock("generate", "-m", model, "-n", 1, "-f", model / "prompt.txt")
        assert_refused(result, file.name, cause)
        file.write_text(text)


def test_the_servers_files_and_a_grammar_and_schema_saved_on_windows(tiny_model, tmp_path):
    keys, template = tmp_path / "mes clés", tmp_path / "modèle de chat.jinja"
    keys.write_bytes(on_windows("first\nsecond\n"))
    template.write_bytes(on_windows("é\n{{ messages[0].content }}\n"))
    with Server(tiny_model, "--api-key-file", keys, "--chat-template-file", template) as server:

        def post(body, path=CHAT, key="second"):
            return server.post(path, body, {"Authorization": f"Bearer {key}"})

        assert post({"messages": HELLO}, "/apply-template").json["prompt"] == "é\nHello"
        assert post({"messages": HELLO}, key="s").status == 401

        grammar = on_windows('# one word\nroot ::= word\nword ::= "été"\n', "utf-8").decode()
        schema = on_windows('{\n"enum": ["été"],\n"type": "string"\n}\n', "utf-8").decode()
        for field, expected in [({"grammar": grammar}, "été"), ({"json_schema": schema}, '"été"')]:
            body = json.dumps({"prompt": "a", "seed": 1} | field, indent=2)
            answer = post(on_windows(body, "utf-8"), "/completion")
            assert answer.status == 200, answer.text
            assert answer.json["content"].strip() == expected
        assert "not UTF-8" in post(on_windows(body), "/completion").text


@pytest.mark.parametrize("flag", ["--api-key-file", "--chat-template-file"])
def test_a_line_appended_in_utf16_is_not_cut_to_its_first_letter(tiny_model, tmp_path, flag):
    """PowerShell's >> appends so, and "s" would have become a key."""
    (tmp_path / "mixed").write_bytes(b"messages\n" + "secret\r\n".encode("utf-16-le"))
    result = penstock("serve", "-m", tiny_model, "--port", 0, flag, tmp_path / "mixed")
    assert result.returncode == 1 and b"mixed: byte 10 is zero" in result.stderr


def test_files_for_tls(tiny_model, tmp_path):
    files = key, certificate = tmp_path / "ma clé.pem", tmp_path / "certificat.pem"
    make = "openssl req -x509 -newkey ed25519 -nodes -subj /CN=test".split()
    subprocess.run([*make, "-keyout", key, "-out", certificate], check=True, capture_output=True)
    flags = ["--ssl-key-file", key, "--ssl-cert-file", certificate]
    for file in files:
        text = file.read_text()
        file.write_bytes(on_windows(text))
        result = penstock("serve", "-m", tiny_model, "--port", 0, *flags)
        assert_refused(result, file.name, "saved as UTF-8")
        file.write_bytes(on_windows(text, "utf-8"))
    with Server(tiny_model, *flags, wait=False) as server:
        server.wait_for(lambda: "serving" in server.log)


def test_the_hubs_token_and_config_saved_on_windows(hub, user, model):
    config = model / "config.json"
    clean = json.loads(user.succeeds(PENSTOCK, "inspect", "-m", model, "--json"))
    config.write_bytes(on_windows(config.read_text()))
    hub.publish(NAME, test_hub.contents(model))
    hub.required_token = "hf_example"
    user.variables["HF_TOKEN_PATH"] = str(user.home / "mon jeton é")
    (user.home / "mon jeton é").write_bytes(on_windows("hf_example\n"))
    remote = json.loads(user.succeeds(PENSTOCK, "inspect", "-m", NAME, "--json"))
    assert remote["weights_bytes"] == clean["weights_bytes"]
