"""What the tests of generate, run and bench share: the program, and small trained models."""

import functools
import json
import os
import subprocess
from pathlib import Path

import pytest
from paths import PENSTOCK

CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BASE_MODEL = "distilbert/distilgpt2"

ENVIRONMENT = {k: v for k, v in os.environ.items() if not k.startswith("PENSTOCK_")}
ENVIRONMENT |= {"PENSTOCK_DEVICE": "cpu", "PENSTOCK_THREADS": "1"}


def penstock(*arguments, stdin=b"", stdout=subprocess.PIPE):
    command = [PENSTOCK, *map(str, arguments)]
    return subprocess.run(
        command, input=stdin, stdout=stdout, stderr=subprocess.PIPE, env=ENVIRONMENT, timeout=300
    )


def penstock_json(*arguments, stdin=b""):
    result = penstock(*arguments, "--json", stdin=stdin)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def assert_refused(result, *words):
    """One line that has the words, beside the line that names the device, and no output."""
    lines = [line for line in result.stderr.decode().splitlines() if not line.startswith("device:")]
    assert result.returncode in (1, 2) and len(lines) == 1 and not result.stdout, result
    assert all(word in lines[0] for word in words), lines[0]


@functools.cache
def download(name):
    from huggingface_hub import snapshot_download

    result = penstock("download", name)
    try:
        return Path(snapshot_download(name, local_files_only=True, allow_patterns="config.json"))
    except OSError:
        return result.stderr.decode().strip()


def trained(name):
    """The model's folder. Skips the test where it can't be downloaded."""
    folder = download(name)
    if isinstance(folder, str):
        pytest.skip(f"{name} is not available: {folder}")
    return folder


def variant(original, folder, changes):
    """A copy of a model by links, with keys of its JSON files changed. None removes a key."""
    folder.mkdir()
    for file in original.iterdir():
        if file.name not in changes:
            (folder / file.name).symlink_to(file)
    for name, keys in changes.items():
        content = json.loads((original / name).read_text()) if (original / name).exists() else {}
        content = {key: value for key, value in (content | keys).items() if value is not None}
        (folder / name).write_text(json.dumps(content))
    return folder
