"""The command line as a whole: flags, help, the settings page, and output that can't be written."""

import os
import random
import re
import subprocess

import pytest
from paths import DRIVERS, PENSTOCK, ROOT


@pytest.fixture
def penstock(tmp_path):
    def run(*arguments, stdout=subprocess.PIPE, **variables):
        return subprocess.run(
            [PENSTOCK, *arguments],
            env={"HOME": str(tmp_path), "HF_HUB_OFFLINE": "1", **variables},
            cwd=tmp_path,
            stdin=subprocess.DEVNULL,
            stdout=stdout,
            stderr=subprocess.PIPE,
            text=True,
            timeout=60,
        )

    return run


def test_the_settings_page_matches_the_code():
    tables = subprocess.check_output([DRIVERS / "settings_doc"], text=True)
    page = (ROOT / "docs/settings.md").read_text()
    assert page.split("-->\n")[1] == tables, "run `make docs`"


def test_help_lists_the_flags_that_the_page_gives_each_command(penstock):
    page = (ROOT / "docs/settings.md").read_text().split("## llama-server's flags")[0]
    documented = {}
    for flag, commands in re.findall(r"^\| (?:`-\w`, )?`(--[\w-]+)[^|]*\| ([^|]*) \|", page, re.M):
        for command in commands.split(", "):
            documented.setdefault(command, {"--help"}).add(flag)
    assert set(re.findall(r"^  (\w+(?: \w+)?)  ", penstock("--help").stdout, re.M)) == set(
        documented
    )
    for command, flags in documented.items():
        result = penstock(*command.split(), "--help")
        assert (result.returncode, result.stderr) == (0, "")
        assert set(re.findall(r"^  (?:-\w,|   ) (--[\w-]+)", result.stdout, re.M)) == flags


def test_other_engines_flags_get_the_advice_of_the_guide_to_moving(penstock):
    guide = (ROOT / "docs/migrating.md").read_text()
    rows = re.findall(r"^\| (`--.*?) \| (.*) \|$", guide, re.M)
    assert len(rows) > 20
    for theirs, ours in rows:
        for flag in re.findall(r"`(--[\w-]+)", theirs):
            if ours == "The same" or " with a " in theirs:  # Penstock has one of that name
                assert "unknown flag" not in penstock("serve", flag).stderr
                continue
            advice = penstock("serve", flag).stderr.partition(f"unknown flag {flag}; ")[2]
            if ours.startswith("Leave out"):
                assert advice.startswith("leave it out"), flag
            elif ours == "Missing":
                assert "supported" in advice, flag
            else:
                words = re.findall(r"`(--[\w-]+|OWNER\S*(?=`))", ours)
                assert words and all(word in advice for word in words), flag


def test_version(penstock):
    version = re.search(r"penstock VERSION (\S+)", (ROOT / "CMakeLists.txt").read_text())[1]
    assert penstock("--version").stdout == f"penstock {version}\n"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("Generate", "unknown command Generate; did you mean generate?"),
        ("genrate", "unknown command genrate; did you mean generate?"),
        ("generate --temprature 0", "unknown flag --temprature; did you mean --temperature?"),
        ("generate -temp 0", "unknown flag -temp; did you mean --temperature?"),
        ("generate --ctx=5", "unknown flag --ctx; did you mean --ctx-size?"),
        ("generate --mlock", "unknown flag --mlock; see"),
        ("generate --n-gpu-layer 9", "unknown flag --n-gpu-layer; did you mean --n-gpu-layers?"),
        ("generate --ngl 9", "unknown flag --ngl; did you mean -ngl?"),
        ("generate --context-size 9", "did you mean --ctx-size?"),
        ("serve --max-model-size 9", "unknown flag --max-model-size; see"),
        ("serve --max_model_len=9", "unknown flag --max_model_len; use --ctx-size"),
        ("pull a/b", "unknown command pull; did you mean download?"),
        ("version", "unknown command version; did you mean --version?"),
        ("model.gguf", "a command must come before model.gguf"),
        ("generate --n-predict 9", "unknown flag --n-predict; did you mean --max-tokens?"),
        ("run -hf a/b", "unknown flag -hf; did you mean --model?"),
        ("run --offline", "did you mean the variable HF_HUB_OFFLINE?"),
        ("run -np 4", "run doesn't take -np, which is for: serve,"),
        ("run -p hello", "run doesn't take -p (--prompt), which is for: generate"),
        ("serve --num-threads 1", "did you mean --threads?"),
        ("serve --flash-atn", "unknown flag --flash-atn; did you mean --flash-attn?"),
        ("generate --headroom-factor 2", "did you mean the variable PENSTOCK_HEADROOM_FACTOR?"),
        ("bench --ab thraeds=1 threads=2", "unknown setting thraeds; did you mean threads?"),
        ("quantize -ngl 9", "quantize doesn't take -ngl, which is for: run,"),
        ("generate -ngl", "-ngl needs a value (N)"),
        ("generate -ngl some", 'invalid -ngl="some"'),
        ("bench -ctk q4_0", "-ctk=q4_0 is not supported: the KV cache's type is one of f16, q8_0"),
        ("run --rope-freq-scale 2", 'invalid --rope-freq-scale="2" (expected 1 over a number'),
        ("inspect --device-memory 12gigs", 'invalid --device-memory="12gigs" (expected a size'),
        ("generate --bits 4", "generate doesn't take --bits, which is for: serve, bench,"),
        ("generate -n", "-n needs a value"),
        ("generate -m --json", "-m needs a value"),
        ("generate -n -2", 'invalid -n="-2"'),
        ("generate -n-2", 'invalid -n="-2"'),
        ("generate -t=two", 'invalid -t="two"'),
        ("generate --top-p=", 'invalid --top-p=""'),
        ("generate --device gpu", "expected one of auto, cpu, cuda, hip, ref"),
        ("generate -m a -p two words", 'unexpected argument "words"'),
        ("generate -p --help", "no model given"),
        ("bench -p hello", 'invalid -p="hello"'),
        ("download a/b -m c/d", "two models given"),
        ("download a/b c/d", 'unexpected argument "c/d"'),
        ("rm", "no model given"),
        ("list --json=maybe", "expected on or off"),
    ],
)
def test_a_bad_command_line_gets_one_line(penstock, line, message):
    result = penstock(*line.split())
    assert (result.returncode, result.stdout) == (2, "")
    assert re.fullmatch(f"penstock: .*{re.escape(message)}.*\n", result.stderr)


@pytest.mark.parametrize("line", ["a/b", "-m a/b", "--model a/b", "--model=a/b", "-- a/b"])
def test_ways_to_name_the_model(penstock, line):
    assert penstock("rm", *line.split()).stderr.startswith("penstock: a/b: not in the cache")


def test_negative_numbers_are_values(penstock):
    result = penstock("generate", "-n", "-1", "--top-k", "-5", "--seed", "-1", "-m", "./absent")
    assert result.returncode == 1
    assert "./absent: no such folder" in result.stderr


def test_random_command_lines_end_in_one_line(penstock):
    generator = random.Random(1)
    pieces = ["-", "--", "=", ",", "n", "p", "batch", "seed", "1", "-1", "é", "\n", "x" * 300, ""]
    for _ in range(40):
        words = ["".join(generator.choices(pieces, k=3)) for _ in range(generator.randint(1, 3))]
        result = penstock(generator.choice(["generate", "bench"]), "--json", *words)
        assert result.returncode == 2, words
        assert re.fullmatch("penstock: .*\n", result.stderr), words


def test_a_full_disk_on_standard_output_is_a_failure(penstock):
    with open("/dev/full", "w") as full:
        result = penstock("list", "--json", stdout=full)
    assert result.returncode == 1
    assert result.stderr == "penstock: standard output: No space left on device\n"


def test_a_closed_pipe_is_a_failure_and_no_crash(penstock):
    reader, writer = os.pipe()
    os.close(reader)
    result = penstock("--help", stdout=writer)
    os.close(writer)
    assert (result.returncode, result.stderr) == (1, "penstock: standard output: Broken pipe\n")
