"""Whole chat templates, and how they are loaded, against transformers' apply_chat_template."""

import json
import re

import pytest
from paths import ROOT, SHARED
from rendering import ARGUMENT, FILE, FORMAT, agrees, outcome, render_all
from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast

OWN_TEMPLATES = sorted((ROOT / "tests/templates").glob("*.jinja"))
PUBLISHED_TEMPLATES = sorted((SHARED / "templates").glob("*.jinja"))
TOKENS = {"bos_token": "<s>", "eos_token": "</s>"}

FORECAST = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "description": 'Such as "Zürich" or <東京>.\nNo codes.'},
        "unit": {"type": "string", "enum": ["°C", "°F"], "default": "°C", "description": "Unit"},
        "days": {"type": "integer", "minimum": 1, "default": 3, "description": "How many"},
        "hours": {"type": "array", "items": {"type": "number"}, "description": "When"},
        "place": {
            "type": "object",
            "description": "Where",
            "properties": {"height": {"type": "number", "default": 1e-05, "nullable": True}},
            "required": ["height"],
        },
    },
    "required": ["city"],
}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": text, "parameters": schema}}
    for name, text, schema in [
        ("forecast", "It's the weather & more", FORECAST),
        ("now", "The time", {"type": "object", "properties": {}}),
    ]
]
ARGUMENTS = {"city": 'Zü"rich\n', "days": 2, "hours": [1.0, 2.5], "place": {"a": None, "b": True}}


def say(role, content, **fields):
    return {"role": role, "content": content, **fields}


def calls(*arguments, content="", **fields):
    entries = [
        {"id": f"call0000{i}", "type": "function", "function": {"name": "forecast", "arguments": a}}
        for i, a in enumerate(arguments)
    ]
    return say("assistant", content, tool_calls=entries, **fields)


def result(number):
    return say("tool", '{"t": "21 °C"}', tool_call_id=f"call0000{number}", name="forecast")


SYSTEM, USER = say("system", " Be brief.\n"), say("user", "  Héllo <b> 🙂 {{ x }}\r\n")
ANSWER = say("assistant", "Hi.\n")
THOUGHTS = {"reasoning_content": "\nHmm.\n", "reasoning": "Hmm.", "thinking": "Hmm."}
PARTS = [{"type": "text", "text": "One"}, {"type": "text", "text": "Two"}]
CONVERSATIONS = [
    [USER],
    [SYSTEM, USER],
    [SYSTEM, USER, ANSWER, USER],
    [USER, say("assistant", "<think>\nWell.\n</think>\n\nYes."), USER, {**ANSWER, **THOUGHTS}],
    [SYSTEM, USER, calls(ARGUMENTS), result(0)],
    [USER, calls(ARGUMENTS, {}, **THOUGHTS), result(0), result(1), ANSWER, USER],
    [USER, calls(ARGUMENTS, content=None), result(0), ANSWER],
    [USER, calls(json.dumps(ARGUMENTS), content="Looking."), result(0)],
    [say("system", PARTS), say("user", PARTS), say("assistant", PARTS), say("user", "")],
    [USER, USER, SYSTEM, say("developer", "Hi"), say("narrator", "Later")],
    [ANSWER, result(0)],
    [],
]
SWITCHES = [
    {},
    {"add_generation_prompt": True},
    {"add_generation_prompt": True, "enable_thinking": False, "thinking": False},
    {"tools": TOOLS},
    {"tools": TOOLS, "add_generation_prompt": True, "enable_thinking": True, "thinking": True},
    {"tools": [], "documents": [{"title": "A", "text": "É"}], "reasoning_effort": "high"},
]
REQUESTS = [{"messages": messages, **extra} for messages in CONVERSATIONS for extra in SWITCHES]


def make_model(folder, files):
    """Writes bytes and text as they are, and anything else as JSON."""
    folder.mkdir(exist_ok=True)
    Tokenizer(models.WordLevel({"a": 0}, "a")).save(str(folder / "tokenizer.json"))
    for name, content in files.items():
        content = content if isinstance(content, str | bytes) else json.dumps(content)
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder


def render(folder, requests):
    return render_all([{"folder": str(folder), "variables": request} for request in requests])


def check(folder, requests):
    """Compares with transformers, and returns the number of requests that rendered."""
    tokenizer = PreTrainedTokenizerFast.from_pretrained(folder)

    def expect(messages, **switches):
        return outcome(tokenizer.apply_chat_template, messages, tokenize=False, **switches)

    replies = render(folder, requests)
    for request, reply in zip(requests, replies, strict=True):
        if not agrees(reply, expect(**request)):
            (reply,) = render(folder, [request])  # the date may just have changed
            assert agrees(reply, expect(**request)), (request, reply, expect(**request))
    return sum("text" in reply for reply in replies)


def template_model(folder, source):
    return make_model(folder, {"chat_template.jinja": source, "tokenizer_config.json": TOKENS})


@pytest.mark.parametrize("path", OWN_TEMPLATES, ids=lambda path: path.stem)
def test_own_template(path, tmp_path):
    assert check(template_model(tmp_path, path.read_bytes()), REQUESTS) > len(REQUESTS) / 4


@pytest.mark.skipif(not PUBLISHED_TEMPLATES, reason="../shared/templates is absent")
@pytest.mark.parametrize("path", PUBLISHED_TEMPLATES or [ROOT], ids=lambda path: path.stem)
def test_published_template(path, tmp_path):
    assert check(template_model(tmp_path, path.read_bytes()), REQUESTS) > len(REQUESTS) / 10


@pytest.mark.parametrize("path", OWN_TEMPLATES, ids=lambda path: path.stem)
def test_template_saved_on_windows(path, tmp_path):
    source = path.read_bytes()
    clean = template_model(tmp_path / "clean", source)
    saved = template_model(tmp_path / "my model", b"\xef\xbb\xbf" + source.replace(b"\n", b"\r\n"))
    replies = render(clean, REQUESTS[::5])
    assert any("text" in reply for reply in replies)
    assert render(f"{saved}/", REQUESTS[::5]) == replies


@pytest.mark.parametrize("path", OWN_TEMPLATES, ids=lambda path: path.stem)
def test_long_conversation(path, tmp_path):
    messages = [say(("user", "assistant")[i % 2], f"{i} wörds " * 8) for i in range(2001)]
    assert check(template_model(tmp_path, path.read_bytes()), [{"messages": messages}]) == 1


CONFIG, MAP, MAIN = "tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja"
SHOW = (
    "{{ [bos_token, eos_token, pad_token, unk_token, image_token, boi, add_bos_token, padding_side,"
    " tools, documents, add_generation_prompt] }}"
)
ADDED = {"__type": "AddedToken", "content": "<added>", "lstrip": False}
OLD_MAP = {"bos_token": {"content": "<map>"}, "pad_token": "<pad>", "eos_token": None}


def named(*names):
    return {"chat_template": [{"name": name, "template": f"the {name}"} for name in names]}


LAYOUTS = {
    "config": {CONFIG: {"chat_template": "a\r\n{{ bos_token }}\r\n", **TOKENS}},
    "file alone": {MAIN: SHOW},
    "empty file": {MAIN: ""},
    "file over config": {MAIN: "file", CONFIG: named("default", "tool_use")},
    "named": {CONFIG: named("rag", "tool_use", "default")},
    "named without tool_use": {CONFIG: named("default", "rag")},
    "named without default": {CONFIG: named("tool_use", "rag")},
    "named in an object": {CONFIG: {"chat_template": {"default": "a", "tool_use": "b"}}},
    "named files": {MAIN: "file", "additional_chat_templates/tool_use.jinja": "tools"},
    "broken tool_use": {MAIN: "file", "additional_chat_templates/tool_use.jinja": "{% if %}"},
    "token kinds": {
        MAIN: SHOW,
        CONFIG: {
            "bos_token": ADDED,
            "eos_token": "</s>",
            "unk_token": None,
            "image_token": "<image>",
            "extra_special_tokens": {"boi": "<boi>"},
            "add_bos_token": True,
            "padding_side": "left",
        },
    },
    "map over config": {MAIN: SHOW, CONFIG: TOKENS, MAP: OLD_MAP},
    "map superseded": {MAIN: SHOW, CONFIG: {**TOKENS, "added_tokens_decoder": {}}, MAP: OLD_MAP},
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_loading(layout, tmp_path):
    extras = [{}, {"tools": None}, {"tools": []}, {"tools": TOOLS}, {"bos_token": "mine"}]
    requests = [{"messages": [USER], **extra} for extra in extras]
    assert check(make_model(tmp_path, LAYOUTS[layout]), requests) >= 2


@pytest.mark.parametrize("files", [{}, {CONFIG: TOKENS}, {CONFIG: {"chat_template": None}}])
def test_no_template(files, tmp_path):
    assert render(make_model(tmp_path, files), [{"messages": [USER]}]) == [{}]


@pytest.mark.parametrize(
    ("files", "code", "message"),
    [
        ({MAIN: "\n{% if %}"}, FORMAT, r"chat_template\.jinja: line 2: expected an expression"),
        ({MAIN: b"\n\xff"}, FORMAT, r"chat_template\.jinja: line 2: .* not valid UTF-8"),
        ({MAIN + "/inside": ""}, FILE, r"chat_template\.jinja: Is a directory"),
        ({CONFIG: {"chat_template": "{{"}}, FORMAT, r"tokenizer_config\.json: line 1: "),
        ({CONFIG: {"chat_template": 5}}, FORMAT, r"config\.json: chat_template must be a string"),
        ({CONFIG: {"chat_template": [{}]}}, FORMAT, "chat_template must be a string"),
        ({CONFIG: named("rag")}, FORMAT, "named 'default'"),
        ({CONFIG: "{"}, FORMAT, r"tokenizer_config\.json: invalid JSON"),
        ({MAIN: "a", MAP: "["}, FORMAT, r"special_tokens_map\.json: invalid JSON"),
        ({MAIN: "a{{ raise_exception('No.') }}"}, ARGUMENT, r"^chat template: No\.$"),
    ],
)
def test_bad_files(files, code, message, tmp_path):
    (reply,) = render(make_model(tmp_path, files), [{"messages": [USER]}])
    assert reply["code"] == code and re.search(message, reply["error"]) and "text" not in reply
