"""The man page as groff shows it, and the completions in their shells."""

import os
import pty
import re
import subprocess

import pytest
from paths import BUILD, ROOT

MANUAL = BUILD / "manual"
# What is typed before a tab, and the word that it becomes.
TYPED = {
    "gene": "generate",
    "--vers": "--version",
    "generate --max-t": "--max-tokens",
    "serve a/b --por": "--port",
    "generate --device cp": "cpu",
    "generate --device=cp": "--device=cpu",
    "bench --group-size 12": "128",
    "generate --raw --see": "--seed",
    "generate -m only": "only.gguf",
    "run only": "only.gguf",
    "tune sam": "sampler",
    "profile rep": "report",
    "profile import --out": "--output",
    "profile --dep": "--depth",
    "profile report --dep": "--dep",  # only its parent has --depth
    "generate --por": "--por",
}


@pytest.fixture
def options(tmp_path):
    (tmp_path / "only.gguf").touch()
    variables = {"PATH": os.environ["PATH"], "HOME": tmp_path, "MANUAL": MANUAL, "TERM": "vt100"}
    return {"cwd": tmp_path, "env": variables, "timeout": 60}


@pytest.mark.parametrize(
    ("shell", "setup"),
    [
        ("bash --norc", 'source "$MANUAL/penstock"'),
        ("zsh -f", 'fpath+=("$MANUAL"); autoload compinit; compinit -uD'),
    ],
)
def test_a_tab_completes(shell, setup, options, tmp_path):
    lines = [setup, 'penstock() { echo "${@: -1}" >> completed; }']
    lines += [f"penstock {typed}\t" for typed in TYPED] + ["exit 0\n"]
    keyboard, terminal = pty.openpty()
    with open(keyboard, "wb", buffering=0) as keys, open(terminal, "rb") as stdin:
        keys.write("\n".join(lines).encode())
        command = [*shell.split(), "-i", "+m"]
        subprocess.run(command, stdin=stdin, start_new_session=True, check=True, **options)
    completed = (tmp_path / "completed").read_text().split()
    # zsh offers a flag together with its "=".
    assert [word.removesuffix("=") for word in completed] == list(TYPED.values())


def test_fish_completes(options):
    script = 'source $MANUAL/penstock.fish; for line in $argv; echo (complete -C "$line"); end'
    command = ["fish", "--no-config", "-c", script, *(f"penstock {typed}" for typed in TYPED)]
    result = subprocess.run(command, capture_output=True, text=True, **options)
    assert result.stderr == ""
    best = [line.split("\t")[0] for line in result.stdout.splitlines()]
    assert best == ["" if typed.endswith(word) else word for typed, word in TYPED.items()]


def test_the_man_page_has_each_flag_and_variable_of_the_settings_page():
    command = ["groff", "-man", "-ww", "-Tascii", "-P-cbou", "-rLL=1000n", MANUAL / "penstock.1"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert result.stderr == ""
    tables = (ROOT / "docs/settings.md").read_text().split("-->")[1].split("## llama-server's")[0]
    names = set(re.findall(r"`(--[\w-]+|PENSTOCK_\w+|HF_\w+)", tables))
    assert len(names) > 100 and names - set(re.findall(r"[\w-]+", result.stdout)) == set()
    assert "--ab 'A' 'B'" in result.stdout and "penstock profile report DIR..." in result.stdout
