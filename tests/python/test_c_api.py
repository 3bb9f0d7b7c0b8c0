"""libpenstock as other programs use it: older and newer headers, several models, the examples."""

import re
import subprocess
import sys

import pytest
from commands import CHAT_MODEL, ENVIRONMENT, penstock_json, trained, write_babbler
from paths import BUILD, PENSTOCK, ROOT

HEADER = (ROOT / "include/penstock.h").read_text()
# Without ps_sampling_neutral, which lists every field.
EDITABLE_HEADER = re.sub(r"static inline ps_sampling .*?\n}", "", HEADER, flags=re.S)
USER = ROOT / "tests/api/user.c"
TEXTS = ["One", "Two, two", "Three, three, three"]  # as in USER
STRICT = ["-Wall", "-Wextra", "-Wpedantic", "-Werror"]
# Each struct that grows, and the declaration from which the made-up older header lacks its fields.
# That header has no seed, so its program gets the engine's.
FIRST_MISSING = {
    "ps_sampling": "bool temperature_first;",
    "ps_request": "const ps_logit_bias *biases;",
    "ps_event": "const char *error;",
    "ps_input_options": "bool truncate;",
    "ps_input": "size_t second_segment;",
}


def run(*command, **variables):
    environment = ENVIRONMENT | variables
    return subprocess.run(command, capture_output=True, text=True, env=environment, timeout=120)


def output_of(*command, **variables):
    result = run(*command, **variables)
    assert result.returncode == 0, result.stderr
    return result.stdout


def build(source, folder, header=HEADER):
    """With AddressSanitizer, which also sees the library copy past the end of a struct."""
    (folder / "penstock.h").write_text(header)
    library = [f"-L{BUILD}", "-lpenstock", f"-Wl,-rpath,{BUILD}", "-pthread"]
    program = folder / "program"
    output_of("cc", *STRICT, "-fsanitize=address", f"-I{folder}", source, *library, "-o", program)
    return program


def numbers(*command):
    return [[*map(float, line.split())] for line in output_of(*command).splitlines()]


@pytest.fixture(scope="module")
def user(tmp_path_factory):
    return build(USER, tmp_path_factory.mktemp("current"))


@pytest.fixture(scope="module")
def older_user(tmp_path_factory):
    header = EDITABLE_HEADER
    for name, field in FIRST_MISSING.items():
        header, count = re.subn(rf"{re.escape(field)}[^{{}}]*(?=}} {name};)", "", header)
        assert count == 1, name
    return build(USER, tmp_path_factory.mktemp("older"), header)


@pytest.fixture(scope="module")
def replies(tiny_model, tmp_path_factory):
    """For two models of different shapes and tokenizers, the ids that each text gets alone."""
    flags = ["--raw", "-n", 24, "--ignore-eos", "--seed", 7, "--temperature", 1.5]
    return {
        model: [penstock_json("generate", "-m", model, "-p", text, *flags)["ids"] for text in TEXTS]
        for model in [tiny_model, write_babbler(tmp_path_factory.mktemp("babbler"))]
    }


@pytest.mark.parametrize("mode", ["turns", "threads"])
def test_models_in_one_process_reply_as_they_do_alone(user, replies, mode):
    first, second = replies
    assert replies[first] != replies[second]
    expected = replies[first] + replies[second] + replies[first]
    assert numbers(user, mode, first, second, first) == expected


def test_a_program_with_older_structs_generates(older_user, replies, tiny_model):
    assert numbers(older_user, "turns", tiny_model) == replies[tiny_model]


def test_a_program_with_older_structs_embeds(older_user, user, tiny_model):
    vectors = numbers(older_user, "embed", tiny_model)
    assert vectors == numbers(user, "embed", tiny_model)
    assert len({*map(tuple, vectors)}) == len(TEXTS)


@pytest.mark.parametrize("name", FIRST_MISSING)
def test_a_program_with_a_newer_struct_is_refused(name, tiny_model, tmp_path):
    header = EDITABLE_HEADER.replace(f"}} {name};", f"int64_t added[2]; }} {name};")
    mode = "embed" if "input" in name else "turns"
    result = run(build(USER, tmp_path, header), mode, tiny_model)
    assert result.returncode == 1
    assert result.stderr == (
        f"the program's {name} is 16 bytes larger than the library's: it was built with a newer "
        "penstock.h, and needs a newer libpenstock\n"
    )


def declarations(header):
    """The header's types and exported functions, each on one line."""
    code = re.sub(r"/\*.*?\*/", "", header, flags=re.S)
    found = re.findall(r"^(?:typedef|enum|PS_API)\b(?:[^;{]|\{[^}]*\})*;", code, flags=re.M)
    return [" ".join(declaration.split()).replace(", }", " }") for declaration in found]


def test_the_header_only_adds_to_what_is_frozen():
    now = declarations(HEADER)
    for frozen in (ROOT / "tests/api/frozen.txt").read_text().splitlines():
        start, _, end = frozen.rpartition(" }")
        if frozen.startswith("typedef enum") or end.strip(" ;") in FIRST_MISSING:
            assert any(line.startswith(start) and line.endswith(end) for line in now), frozen
        else:
            assert frozen in now


def test_no_struct_ends_in_padding():
    """A field added there would leave the size as it was, and be read from older programs."""
    result = run("cc", "-Wpadded", "-fsyntax-only", "-xc", ROOT / "include/penstock.h", LC_ALL="C")
    assert "padding struct" in result.stderr  # between fields, where it does no harm
    assert "alignment boundary" not in result.stderr


def test_the_header_is_also_cpp():
    output_of("c++", "-std=c++11", *STRICT, "-fsyntax-only", "-xc++", ROOT / "include/penstock.h")


def test_the_examples_continue_a_text(tmp_path):
    model, prompt = trained(CHAT_MODEL), "The capital of France is"
    flags = ["--raw", "-p", prompt, "-n", 32, "--temperature", 0]
    expected = penstock_json("generate", "-m", model, *flags)["text"] + "\n"
    assert "Paris" in expected
    variables = {"PYTHONPATH": str(ROOT / "python"), "PENSTOCK_BINARY": str(PENSTOCK)}
    variables |= {"PENSTOCK_CTX_SIZE": "256"}
    in_c = [build(ROOT / "examples/generate.c", tmp_path)]
    for example in [in_c, [sys.executable, ROOT / "examples/generate.py"]]:
        assert output_of(*example, model, prompt, **variables) == expected
    refusal = run(*in_c, tmp_path / "absent", prompt)
    assert refusal.returncode == 1 and "absent" in refusal.stderr
