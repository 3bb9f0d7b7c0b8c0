"""Goes past the limits on files that docs/limits.md lists."""

import json
import os
import resource
import struct
import subprocess

import gguf_files
import numpy as np
import pytest
from checkpoints import assert_refused, run_plan, write_model
from paths import DRIVERS
from safetensors.numpy import save_file


@pytest.fixture
def folder(tmp_path):
    return write_model(tmp_path / "model")


def test_a_text_file(folder):
    os.truncate(folder / "config.json", (256 << 20) + 1)
    assert_refused(run_plan(folder), "config.json", "limit of 256 MiB")


def test_nesting(folder):
    (folder / "config.json").write_text('{"a": ' + "[" * 128 + "]" * 128 + "}")
    assert_refused(run_plan(folder), "config.json", "too deep")


def test_a_path(folder):
    result = subprocess.run(
        [DRIVERS / "hub_resolve", f"{folder}{'/.' * 2048}"], capture_output=True, text=True
    )
    assert_refused(result, "too long")


def test_a_safetensors_header(folder):
    (folder / "model.safetensors").write_bytes(struct.pack("<Q", 100_000_001))
    assert_refused(run_plan(folder), "not a safetensors file")
    os.truncate(folder / "model.safetensors", 200_000_000)
    assert_refused(run_plan(folder), "limit of 100 MB")


def test_the_number_of_shards(folder):
    if 0 <= resource.getrlimit(resource.RLIMIT_NOFILE)[1] < 4200:
        pytest.skip("a process here can't open so many files")
    (folder / "model.safetensors").unlink()
    save_file({"a": np.zeros(1, np.float32)}, folder / "shard")
    homes = {f"tensor{i}": f"shard{i}" for i in range(4097)}
    for name in homes.values():
        (folder / name).symlink_to("shard")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))
    command = ["prlimit", "--nofile=4200", DRIVERS / "plan", folder]
    assert_refused(subprocess.run(command, capture_output=True, text=True), "more than 4096 shards")


def test_names_in_a_gguf_file(folder, tmp_path):
    model, path = gguf_files.llama(folder), tmp_path / "a.gguf"
    assert run_plan(model.changed({"k" * 1023: 1}).write(path)).returncode == 0
    assert_refused(run_plan(model.changed({"k" * 1024: 1}).write(path)), "not 1 to 1023")
    for size, cause in [(127, "has no place"), (128, "not 1 to 127")]:
        extra = {"t" * size: gguf_files.Tensor(np.zeros(8, np.float32))}
        assert_refused(run_plan(model.changed(tensors=extra).write(path)), cause)


def test_a_gguf_files_alignment_and_header(folder, tmp_path):
    path = gguf_files.llama(folder).changed({"general.alignment": 64}).write(tmp_path / "a.gguf")
    content = path.read_bytes()
    for key, value, cause in [
        (b"general.alignment", struct.pack("<I", 1 << 25), "from 1 to 16777216"),
        (b"general.architecture", struct.pack("<Q", 64 << 20), "limit of 64 MiB"),
    ]:
        at = content.index(key) + len(key) + 4  # past the value's type
        path.write_bytes(content[:at] + value + content[at + len(value) :])
        os.truncate(path, 128 << 20)
        assert_refused(run_plan(path), cause)
