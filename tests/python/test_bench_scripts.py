"""What the scripts in bench/ share: how they read a config, and how they find the program."""

import json
import subprocess
import sys

import pytest
from paths import ROOT

# Gives one row for an indexer, whose "tokens" are the layers of the config that it got.
PROGRAM = f"""#!{sys.executable} -S
import json, sys
config = json.load(open(sys.argv[sys.argv.index("--config") + 1]))
row = dict(test="indexer", device="none", tokens=config["num_hidden_layers"])
print(json.dumps([row | dict(step_ms=1, gb_per_second=1, bandwidth_gb_per_second=2)]))
"""


def run_in(folder, script, *arguments):
    command = [sys.executable, "-S", ROOT / "bench" / script, *arguments]
    return subprocess.run(command, capture_output=True, text=True, cwd=folder)


def test_a_program_in_this_folder_gets_a_config_that_was_saved_as_utf_16(tmp_path):
    (tmp_path / "stand-in").write_text(PROGRAM)
    (tmp_path / "stand-in").chmod(0o755)
    (tmp_path / "shape.json").write_text(json.dumps({"first_k_dense_replace": 4}), "utf-16")
    flags = ["--penstock", "./stand-in", "--config", "shape.json"]
    result = run_in(tmp_path, "sparse.py", "indexer", *flags)
    assert "| 4 | 250 | 50% | 1.00 | 250 | 1.00 |" in result.stdout, result.stderr


@pytest.mark.parametrize(
    "command, text, words",
    [
        ("compare_ranks.py", "{}", "has no 'vocab_size'"),
        ("sparse.py indexer --config", "{}", "has no 'first_k_dense_replace'"),
        ("serve.py", "{", "shape.json is not JSON"),
        ("project_parallel.py project", "[]", "shape.json is not a JSON object"),
    ],
)
def test_a_bad_file_gets_one_line(tmp_path, command, text, words):
    (tmp_path / "shape.json").write_text(text)
    result = run_in(tmp_path, *command.split(), "shape.json")
    (line,) = result.stderr.splitlines()
    assert result.returncode == 1 and line.startswith(command.split()[0]) and words in line
