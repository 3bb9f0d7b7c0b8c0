"""Prompts and replies in each model's dialect. A template under transformers is the oracle: the way
in which it writes a past turn is the way in which its model writes a new one."""

import json
import random
import re
import subprocess

import jsonschema
import pytest
from paths import DRIVERS, SHARED
from serving import TEMPLATES, write_tiny_model
from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast

DSML = "｜DSML｜"
MARKERS = [
    *"</s> <think> </think> <tool_call> </tool_call> [TOOL_CALLS] [ARGS] [CALL_ID] [THINK]".split(),
    *"[/THINK] <|channel|> <|message|> <|end|> <|start|> <|constrain|> <|tool_call|>".split(),
    *'<|tool_call> <tool_call|> <|"|> <|channel> <channel|> <|python_tag|> <|unused|>'.split(),
    *(f"<｜tool▁{word}｜>" for word in "calls▁begin calls▁end call▁begin call▁end sep".split()),
    *(f"</{DSML}parameter>", "</parameter>", "</arg_value>", DSML),
]
SCHEMA = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "description": "Where"},
        "code": {"type": "string", "description": "Postal"},
        "country": {"type": "string", "description": "Its code", "maxLength": 2},
        "days": {"type": "integer", "description": "How many", "minimum": 1, "maximum": 9},
        "hours": {"type": "array", "description": "When", "items": {"type": "number"}},
        "wind": {"type": "boolean", "description": "Also the wind"},
    },
    "required": ["city", "days"],
    "additionalProperties": False,
}
NOTHING = {"type": "object", "properties": {}}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "A tool", "parameters": schema}}
    for name, schema in [("forecast", SCHEMA), ("now", NOTHING)]
]
FIRST = {"city": ' Zü"rich\\ 🙂\n<b>', "code": "8001", "days": 2, "hours": [1, 2.5], "wind": True}
SECOND = {"city": "true", "days": 1}
USER = {"role": "user", "content": "Rain?"}

# A template, the name of its form, and the text just before and after the calls of a past turn.
CHATML = ("<|im_start|>assistant\n", "<|im_end|>")
MISTRAL = ("[/INST]", "</s>")
LLAMA = ("assistant<|end_header_id|>\n\n", "<|eo")
DEEPSEEK = ("</think>", "<｜end▁of▁sentence｜>")
GLM = ("</think>", "<|observation|>")
FAMILIES = {
    "chatml": ("Hermes", *CHATML),
    "xml_calls": ("Qwen XML", *CHATML),
    "channels": ("gpt-oss", "<|start|>assistant", "<|call|>"),
    "GLM-4.6": ("GLM 4.6", *GLM),
    "GLM-4.7-Flash": ("GLM 4.7", *GLM),
    "Mistral-Small-3.2-24B-Instruct-2506": ("Mistral Small", *MISTRAL),
    "NVIDIA-Nemotron-3-Nano-30B-A3B-BF16": ("Qwen XML", "</think>", "<|im_end|>"),
    "NousResearch-Hermes-3-Llama-3.1-8B-tool_use": ("Hermes", *CHATML),
    "Qwen-Qwen2.5-7B-Instruct": ("Hermes", *CHATML),
    "Qwen-Qwen3-0.6B": ("Hermes", *CHATML),
    "Qwen3-Coder": ("Qwen XML", *CHATML),
    "Qwen3.5-4B": ("Qwen XML", "</think>", "<|im_end|>"),
    "deepseek-ai-DeepSeek-V3.1": ("DeepSeek V3.1", *DEEPSEEK),
    "deepseek-ai-DeepSeek-V3.2": ("DeepSeek V3.2", *DEEPSEEK),
    "google-gemma-4-31B-it": ("Gemma 4", "<|turn>model\n", "<|tool_response>"),
    "ibm-granite-granite-4.0": ("Hermes", "assistant<|end_of_role|>", "<|end_of_text|>"),
    "meta-llama-Llama-3.1-8B-Instruct": ("Llama 3", *LLAMA),
    "meta-llama-Llama-3.2-3B-Instruct": ("Llama 3", *LLAMA),
    "mistralai-Ministral-3-14B-Reasoning-2512": ("Ministral", *MISTRAL),
    "mistralai-Mistral-Nemo-Instruct-2407": ("Mistral Nemo", *MISTRAL),
    "openai-gpt-oss-120b": ("gpt-oss", "<|start|>assistant", "<|call|>"),
}
WITHOUT_PAST_CALLS = [
    "turns",  # like Mixtral's, it refuses other roles and turns that don't alternate
    "HuggingFaceTB-SmolLM3-3B",
    "google-gemma-2-2b-it",
    "ibm-granite-granite-3.3-2B-Instruct",
    "microsoft-Phi-3.5-mini-instruct",
]
ALL = [*FAMILIES, *WITHOUT_PAST_CALLS]


def source_of(name):
    path = TEMPLATES / f"{name}.jinja"
    path = path if path.exists() else SHARED / "templates" / path.name
    if not path.exists():
        pytest.skip(f"the published template {name} is not at hand")
    return path.read_text()


@pytest.fixture(scope="module")
def ask(tmp_path_factory):
    """One request to the driver. The model's token 0 ends a reply."""
    folder = write_tiny_model(tmp_path_factory.mktemp("dialect"), None, MARKERS)
    (folder / "tokenizer_config.json").write_text('{"bos_token": "<s>", "eos_token": "</s>"}')
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([DRIVERS / "dialect"], text=True, **pipes) as driver:

        def ask(name, messages=(USER,), **fields):
            request = {"folder": str(folder), "source": source_of(name), "messages": messages}
            print(json.dumps(request | fields), file=driver.stdin, flush=True)
            return json.loads(driver.stdout.readline())

        yield ask
    assert driver.returncode == 0


def oracle(name, messages, **keywords):
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer(models.BPE()), bos_token="<s>", eos_token="</s>"
    )
    return tokenizer.apply_chat_template(
        messages, chat_template=source_of(name), tokenize=False, **keywords
    )


def say(role, content, **fields):
    return {"role": role, "content": content, **fields}


def calling(*arguments, prefix="call0000", content=""):
    functions = [{"name": "forecast", "arguments": each} for each in arguments]
    calls = [
        {"id": f"{prefix}{i}", "type": "function", "function": function}
        for i, function in enumerate(functions)
    ]
    return say("assistant", content, tool_calls=calls)


def result(number, text="21 °C", prefix="call0000"):
    return say("tool", text, tool_call_id=f"{prefix}{number}", name="forecast")


def cuts(text, n_random=6):
    """The text whole, by characters, and at random with its markers as special tokens."""
    rng = random.Random(0)
    atoms = re.findall("|".join(map(re.escape, MARKERS)) + "|.", text, re.DOTALL)
    ways = [[text], list(text)]
    for _ in range(n_random):
        chunks = [""]
        for atom in atoms:
            if atom in MARKERS:
                chunks += [[atom], ""]
            else:
                chunks[-1] += atom
                chunks += [""] * (rng.random() < 0.3)
        ways.append(chunks)
    return ways


def joined(pieces):
    """Reasoning, text and calls."""
    prose, calls = {"reasoning": "", "text": ""}, []
    for kind, text, _ in pieces:
        assert text
        if kind == "call":
            calls.append([text, ""])
        elif kind == "arguments":
            calls[-1][1] += text
        else:
            prose[kind] += text
    return prose["reasoning"], prose["text"], [(name, json.loads(text)) for name, text in calls]


def parsed(ask, name, text, **fields):
    """What a reply means, however it is cut."""
    replies = ask(name, **{"tools": TOOLS} | fields, replies=cuts(text))["replies"]
    meanings = [joined(pieces) for pieces in replies]
    assert meanings == meanings[:1] * len(meanings)
    return meanings[0]


def written_calls(name, *arguments):
    _, before, after = FAMILIES[name]
    text = oracle(name, [USER, calling(*arguments), result(0)], tools=TOOLS)
    return text[: text.index(after, text.rindex("8001"))].rpartition(before)[2]


# ---- Replies ----


@pytest.mark.parametrize("name", FAMILIES)
def test_calls_as_the_template_writes_them(ask, name):
    form = FAMILIES[name][0]
    assert ask(name)["traits"]["name"] == form
    arguments = [FIRST] if form in ("Llama 3", "gpt-oss") else [SECOND, FIRST]
    text = written_calls(name, *arguments)
    expected = [("forecast", each) for each in arguments]
    assert parsed(ask, name, text, thinking=False) == ("", "", expected)

    pieces = ask(name, tools=TOOLS, thinking=False, replies=[list(text)])["replies"][0]
    assert sum(kind == "arguments" for kind, _, _ in pieces) > 15  # they stream
    unread = ask(name, tools=TOOLS, thinking=False, tool_choice="none", replies=cuts(text))
    assert not any(joined(pieces)[2] for pieces in unread["replies"])
    assert parsed(ask, name, text, thinking=False, one_call_at_most=True)[2] == expected[:1]


@pytest.mark.parametrize("name", FAMILIES)
def test_a_cut_or_garbled_call_still_gives_json(ask, name):
    text, rng = written_calls(name, FIRST), random.Random(0)
    texts = [text[:end] for end in range(len(text))]
    for _ in range(100):
        start, end = sorted(rng.sample(range(len(text)), 2))
        texts.append(text[:start] + rng.choice(["", '"', "\\", "}", *MARKERS]) + text[end:])
    ways = [chunks for each in texts for chunks in ([each], list(each))]
    replies = ask(name, tools=TOOLS, thinking=False, replies=ways)["replies"]
    meanings = [joined(pieces) for pieces in replies]
    assert meanings[::2] == meanings[1::2]
    assert all(isinstance(value, dict) for *_, calls in meanings for _, value in calls)


NOW = [("now", {})]
HARMONY_THOUGHT = "<|channel|>analysis<|message|>abc<|end|><|start|>assistant<|channel|>"


@pytest.mark.parametrize(
    ("name", "text", "meaning"),
    [
        ("chatml", "<think>\nabc\n</think>\n\n4", ("abc", "4", [])),
        ("chatml", "<think>ab<", ("ab<", "", [])),
        ("chatml", "1 <think> 2 <tool", ("", "1 <think> 2 <tool", [])),
        ("chatml", "<tool_call>\nno\n</tool_call>", ("", "<tool_call>\nno\n</tool_call>", [])),
        ("chatml", 'So.\n<tool_call>{"arguments":{},"name":"now"}</tool_call>', ("", "So.", NOW)),
        ("chatml", '<tool_call>{"name": "now"}</tool_call>', ("", "", NOW)),
        (
            "chatml",
            """<tool_call>{"name": "f", "arguments": {'a': True, b: "</tool_call>",}}""",
            ("", "", [("f", {"a": True, "b": "</tool_call>"})]),
        ),
        ("Qwen3.5-4B", "abc</think>4", ("abc", "4", [])),
        ("GLM-4.7-Flash", "abc</think><tool_call>now</tool_call>", ("abc", "", NOW)),
        ("deepseek-ai-DeepSeek-V3.1", "abc</think>4", ("abc", "4", [])),
        ("mistralai-Ministral-3-14B-Reasoning-2512", "[THINK]abc[/THINK]4", ("abc", "4", [])),
        ("google-gemma-4-31B-it", "<|channel>thought\nabc\n<channel|>4", ("abc", "4", [])),
        ("openai-gpt-oss-120b", HARMONY_THOUGHT + "final<|message|>4", ("abc", "4", [])),
        (
            "openai-gpt-oss-120b",
            HARMONY_THOUGHT + "commentary to=functions.now <|constrain|>json<|message|>{}",
            ("abc", "", NOW),
        ),
        (
            "ibm-granite-granite-3.3-2B-Instruct",
            "<think>abc</think><response>4</response>",
            ("abc", "4", []),
        ),
        (
            "ibm-granite-granite-3.3-2B-Instruct",
            '<|tool_call|>[{"name": "now", "arguments": {}}, {"name": "now", "arguments": {}}]',
            ("", "", NOW * 2),
        ),
        ("meta-llama-Llama-3.1-8B-Instruct", '{"name": "Ada"}', ("", '{"name": "Ada"}', [])),
        (
            "meta-llama-Llama-3.1-8B-Instruct",
            '<|python_tag|>forecast.call(city="Bern", code="3")',
            ("", "", [("forecast", {"city": "Bern", "code": "3"})]),
        ),
    ],
)
def test_replies(ask, name, text, meaning):
    assert parsed(ask, name, text, thinking=True) == meaning


def message(header, text, end="<|end|><|start|>assistant"):
    return f"{header}<|message|>{text}{end}"


ANALYSIS, COMMENTARY, FINAL = (f"<|channel|>{name}" for name in ("analysis", "commentary", "final"))


@pytest.mark.parametrize(
    ("messages", "meaning"),
    [
        (
            [(ANALYSIS, "a"), (ANALYSIS, "b"), (COMMENTARY, "c"), (FINAL, ""), (FINAL, "\nd", "")],
            ("a\n\nb", "c\n\n\nd", []),
        ),
        ([(FINAL + " <|constrain|>JSON", "{}", "")], ("", "{}", [])),
        ([(FINAL, "to=b <|start|>", "")], ("", "to=b <|start|>", [])),
        ([(COMMENTARY + " to=assistant", "a", "")], ("", "a", [])),
        ([(COMMENTARY, "So."), (" to=functions.now" + COMMENTARY, "{}", "")], ("", "So.", NOW)),
        ([(ANALYSIS + " to=now code", "{}", "")], ("", "", NOW)),
        ([(COMMENTARY + " to=functions.now<|channel|>commentary", "", "")], ("", "", NOW)),
        (
            [(ANALYSIS + " to=browser.open", '{"id": 1}', "")],
            ("", "", [("browser.open", {"id": 1})]),
        ),
        ([(ANALYSIS, "a", "<|end|><|start|>assistant<|channel|>fin")], ("a", "", [])),
    ],
)
def test_channels(ask, messages, meaning):
    assert parsed(ask, "channels", "".join(message(*each) for each in messages)) == meaning


def test_channels_without_tools_or_headers(ask):
    call = message(COMMENTARY + " to=functions.now", "{}", "")
    assert parsed(ask, "channels", call, tools=[]) == ("{}", "", [])
    for text in ("today", "<|channel|>" + "é" * 500):
        assert parsed(ask, "channels", text) == ("", text, [])
    whole = message(ANALYSIS, "a") + message(FINAL, "b", "")
    assert parsed(ask, "channels", whole, reasoning_stays_in_text=True) == ("", whole, [])


@pytest.mark.parametrize("name", ["xml_calls", "Qwen3.5-4B"])
def test_reasoning_that_the_prompt_opens_after_a_result(ask, name):
    messages = [USER, calling("{}"), result(0)]
    assert parsed(ask, name, "abc</think>4", messages=messages) == ("abc", "4", [])


def test_a_special_token_that_marks_nothing_is_dropped(ask):
    [pieces] = ask("chatml", replies=[["a", ["<|unused|>"], "b"]])["replies"]
    assert joined(pieces) == ("", "ab", [])


# ---- Grammars ----


@pytest.mark.parametrize("name", ALL)
def test_whatever_a_forced_call_becomes_is_valid(ask, name):
    walks = ask(name, tools=TOOLS, tool_choice="forecast", walks=24)["walks"]
    assert len(walks) >= 6
    for _, text, calls in map(joined, walks):
        assert calls and not text.strip()
        for function, arguments in calls:
            assert function == "forecast"
            jsonschema.validate(arguments, SCHEMA)


@pytest.mark.parametrize("name", [name for name in FAMILIES if FAMILIES[name][0] != "gpt-oss"])
def test_a_forced_call_may_be_as_the_template_writes_it(ask, name):
    good, bad = (written_calls(name, FIRST | {"days": days}).strip() for days in (2, 10))
    fields = {"tools": TOOLS, "thinking": False, "accepts": [good, bad, "Hello"]}
    assert ask(name, tool_choice="required", **fields)["accepts"] == [True, False, False]
    assert ask(name, tool_choice="now", **fields)["accepts"] == [False] * 3


@pytest.mark.parametrize("name", ALL)
def test_a_constrained_answer_follows_free_reasoning(ask, name):
    reply = ask(
        name,
        tools=TOOLS,
        tool_choice="none",
        thinking=True,
        answer='root ::= "yes" | "no"',
        walks=12,
    )
    meanings = [joined(pieces) for pieces in reply["walks"]]
    assert {text for _, text, _ in meanings} == {"yes", "no"}
    assert any(thought for thought, *_ in meanings) == ("reasoning_end" in reply["traits"])


# ---- Limits ----


def tools_with(*schemas):
    functions = [{"name": f"f{i}", "parameters": schema} for i, schema in enumerate(schemas)]
    return [{"type": "function", "function": function} for function in functions]


def sharing(definition, n_properties):
    """Parameters that all refer to one definition."""
    properties = {f"p{i}": {"$ref": "#/$defs/d"} for i in range(n_properties)}
    return {"$defs": {"d": definition}, "properties": properties}


# Finding that no pair of these options fits takes most of one schema's steps.
NO_PAIR = {"allOf": [{"anyOf": [{"type": kind}] * 3500} for kind in ("null", "array")]}
SLOW_INTEGER = {"anyOf": [NO_PAIR, {"type": "integer"}]}
LONG_CONSTANT = {"const": ["a" * 500_000]}


@pytest.mark.parametrize(
    ("name", "tools", "words"),
    [
        ("chatml", tools_with(*[NOTHING] * 2049), "at most 2048 tools"),
        ("chatml", [{"function": {"name": "f" * 257}}], "at most 256 bytes"),
        ("xml_calls", tools_with(sharing({}, 1001)), "more than 1000 properties"),
        ("chatml", tools_with(*[sharing(SLOW_INTEGER, 1)] * 10), "100000000 steps for all"),
        ("xml_calls", tools_with(sharing(SLOW_INTEGER, 1000)), "100000000 steps for all"),
        ("xml_calls", tools_with(sharing(LONG_CONSTANT, 1000)), "4 MiB of grammar for all"),
    ],
    ids=["tools", "name", "pairs", "steps of tools", "steps of pairs", "size"],
)
def test_tools_past_a_limit_are_refused(ask, name, tools, words):
    assert words in ask(name, tools=tools, tool_choice="required", accepts=[])["error"]


@pytest.mark.parametrize("name", ["chatml", "xml_calls"])
def test_an_agents_many_tools_are_within_the_limits(ask, name):
    fields = {
        f"{key}{i}": field | {"description": "What it is for. " * 30}
        for i in range(4)
        for key, field in SCHEMA["properties"].items()
    }
    tools = tools_with(*[{"type": "object", "properties": fields}] * 256)
    assert "error" not in ask(name, tools=tools, tool_choice="required", accepts=[])


def xml_call(value):
    pair = f"<parameter=p0>\n{value}\n</parameter>\n"
    return f"<tool_call>\n<function=f0>\n{pair}</function>\n</tool_call>"


def test_past_the_limit_a_call_that_is_not_forced_takes_any_arguments(ask):
    fields = {"answer": 'root ::= "no"', "thinking": False, "accepts": [xml_call("x")]}
    for n_properties, is_accepted in [(1, False), (1000, True)]:
        tools = tools_with(sharing(LONG_CONSTANT, n_properties))
        assert ask("xml_calls", tools=tools, **fields)["accepts"] == [is_accepted]


def test_arguments_are_read_to_64_levels(ask):
    call = '<tool_call>{"name": "now", "arguments": {"a": ' + "[" * 64 + "]" * 64 + "}}</tool_call>"
    _, text, calls = parsed(ask, "chatml", call)
    assert calls == [("now", {"a": json.loads("[" * 63 + "]" * 63)})] and text.startswith("[]")


@pytest.mark.parametrize("pointer", ["a%20b", "a~1~0b", "list/1"])
def test_a_value_has_the_type_that_its_reference_leads_to(ask, pointer):
    string = {"type": "string"}
    definitions = {"a b": string, "a/~b": string, "list": [{}, string]}
    tools = tools_with({"$defs": definitions, "properties": {"p0": {"$ref": f"#/$defs/{pointer}"}}})
    calls = parsed(ask, "xml_calls", xml_call(1), tools=tools, thinking=False)[2]
    assert calls == [("f0", {"p0": "1"})]


# ---- Prompts ----


def without_date(text):
    return re.sub(r"\d{4}-\d\d-\d\d|\d\d \w+ \d{4}|\w+ \d\d, \d{4}", "DATE", text)


@pytest.mark.parametrize("name", FAMILIES)
def test_a_clients_messages_render_as_clean_ones(ask, name):
    parts = [{"type": "text", "text": word} for word in ("Rain?", "Today.")]
    sent = [say("developer", "Be brief."), say("user", parts)]
    sent += [calling(json.dumps(FIRST), content=None), result(0), say("assistant", "Yes.")]
    sent[-1]["tool_calls"] = []
    clean = [say("system", "Be brief."), say("user", "Rain?\nToday.")]
    clean += [calling(FIRST), result(0), say("assistant", "Yes.")]
    if "Nemo-" in name:  # which would move the system message to the last turn
        sent, clean = sent[1:], clean[1:]
    prompt = ask(name, [*sent, USER], tools=TOOLS)["prompt"]
    expected = oracle(name, [*clean, USER], tools=TOOLS, add_generation_prompt=True)
    if "V3.1" in name:  # which lists no tools, so that they follow the system message
        prompt = re.sub("\n\nYou can call these.*just answer.", "", prompt, flags=re.DOTALL)
    assert without_date(prompt) == without_date(expected)


@pytest.mark.parametrize("name", ALL)
def test_no_template_loses_a_word_of_an_agents_history(ask, name):
    prefix = "call_with_a_long_id_"
    arguments = [json.dumps({"city": f"word{i}", "days": 1}) for i in (4, 5)]
    messages = [say("system", "word0"), say("developer", "word1"), say("user", "word2")]
    messages += [say("user", "word3"), calling(*arguments, prefix=prefix)]
    messages += [result(0, "word6", prefix), result(1, "word7", prefix), say("system", "word8")]
    messages += [say("assistant", "word9"), say("developer", "word10"), say("user", "word11")]
    prompt = ask(name, messages, tools=TOOLS)["prompt"]
    assert sorted(map(int, re.findall(r"word(\d+)", prompt))) == list(range(12))
    assert "Postal" in prompt and '\\"city' not in prompt


@pytest.mark.parametrize("name", ALL)
def test_a_last_message_of_the_assistants_is_continued(ask, name):
    messages = [USER, say("assistant", "It will")]
    needs = {"tools": TOOLS} if name.endswith("tool_use") else {}
    expected = oracle(name, messages, continue_final_message=True, **needs)
    assert without_date(ask(name, messages, **needs)["prompt"]) == without_date(expected)


@pytest.mark.parametrize("arguments", ["[1]", '{"a":', "nonsense"])
def test_bad_past_arguments_are_named(ask, arguments):
    error = ask("chatml", [USER, calling(arguments), result(0)])["error"]
    assert "messages[1].tool_calls[0].function.arguments" in error
