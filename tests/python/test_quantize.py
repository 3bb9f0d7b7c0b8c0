"""`penstock quantize` as a command: its files, its refusals and its interruptions."""

import math
import os
import resource
import signal
import subprocess

import decoders
import numpy as np
import pytest
from checkpoints import (
    LLAMA,
    assert_refused,
    llama_tensors,
    logits,
    plan,
    read_config,
    run_plan,
    write_model,
)
from hybrids import NEMOTRON, QWEN3_MOE, random_tensors, write_random
from paths import PENSTOCK
from safetensors import safe_open
from safetensors.numpy import load_file
from test_kills import PRELOAD, pauses


@pytest.fixture
def source(tmp_path):
    return write_model(tmp_path / "the original")


@pytest.fixture
def target(tmp_path):
    return tmp_path / "the copy"


def command(source, target, *flags):
    return [PENSTOCK, "quantize", "-m", source, "-o", target, *flags]


def quantize(source, target, *flags, **options):
    return subprocess.run(
        command(source, target, *flags), capture_output=True, text=True, **options
    )


def start_and_pause(source, target):
    """A process that is stopped at its first write to the weights."""
    process = subprocess.Popen(
        command(source, target),
        stderr=subprocess.PIPE,
        text=True,
        env=os.environ | PRELOAD,
        # A background job's children inherit SIGINT as ignored.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    assert any(list(target.glob(".*/model.safetensors")) for _ in pauses(process))
    return process


def test_the_folder_is_complete(source, target):
    companions = {
        name: f"\ufeff{name}\r\n".encode() * 2000
        for name in ("tokenizer.json", "chat_template.jinja", "generation_config.json")
    }
    for name, content in companions.items():
        (source / name).write_bytes(content)
    result = quantize(source, f"{target}/", "--bits", "8")
    assert result.returncode == 0
    assert "2 of 16 matrices stay in floats" in result.stderr
    assert {p.name for p in target.iterdir()} == {"config.json", "model.safetensors", *companions}
    assert all((target / name).read_bytes() == content for name, content in companions.items())
    assert read_config(target)["quantization"] == {"bits": 8, "group_size": 64, "mode": "affine"}
    with safe_open(target / "model.safetensors", "numpy") as weights:
        assert weights.metadata() == {"format": "mlx", "penstock_format_version": "1"}


def test_the_named_chat_templates_are_copied(source, target):
    templates = source / "additional_chat_templates"
    (templates / ".ipynb_checkpoints").mkdir(parents=True)
    (templates / "rag.jinja").write_text("rag")
    (source / "blob").write_text("tools")
    (templates / "tool_use.jinja").symlink_to("../blob")  # as in the hub's cache
    assert quantize(source, target).returncode == 0
    copies = {file.name: file.read_text() for file in (target / templates.name).iterdir()}
    assert copies == {"rag.jinja": "rag", "tool_use.jinja": "tools"}


def test_every_chunk_of_a_large_tensor_is_written(tmp_path, target):
    config = LLAMA | {"vocab_size": 100_003}
    source = write_model(tmp_path / "large", config, llama_tensors(config))
    assert quantize(source, target, "--bits", "8").returncode == 0
    ids = [0, 16383, 16384, 50_000, 100_002]
    assert 0 < np.abs(logits(target, ids) - logits(source, ids)).max() < 0.15


def test_every_chunk_of_every_expert_is_written(tmp_path, target):
    config = QWEN3_MOE | {"num_hidden_layers": 1, "num_experts": 3, "moe_intermediate_size": 16448}
    source = write_random(tmp_path / "source", config)
    assert quantize(source, target, "--bits", "8").returncode == 0
    originals = random_tensors(config)
    stored = load_file(target / "model.safetensors")
    for name in ("gate_proj", "up_proj", "down_proj"):
        module = f"model.layers.0.mlp.switch_mlp.{name}"
        scales, biases = (stored[f"{module}.{kind}"][..., None] for kind in ("scales", "biases"))
        found = stored[f"{module}.weight"].view(np.uint8).reshape(*scales.shape[:3], 64)
        expected = [originals[f"model.layers.0.mlp.experts.{i}.{name}.weight"] for i in range(3)]
        errors = found * scales + biases - np.reshape(expected, found.shape)
        assert np.all(np.abs(errors) <= 1.01 * np.abs(scales))


def test_infinity_is_written_back_and_routers_in_floats_need_no_notice(tmp_path, target):
    config = NEMOTRON | {"time_step_limit": [0.0, math.inf]}
    result = quantize(write_random(tmp_path / "source", config), target, "--group-size", "32")
    assert result.returncode == 0 and "stay in floats" not in result.stderr
    assert read_config(target)["time_step_limit"] == [0, math.inf]
    assert np.isfinite(logits(target)).all()


def without_root(tensors):
    mtp = {"mtp.norm.weight": np.ones(64, np.float32), "mtp.empty": np.ones(0, np.float32)}
    return {name.removeprefix("model."): value for name, value in tensors.items()} | mtp


def with_flat_taps(tensors):
    return {name: value[:, 0] if "conv1d" in name else value for name, value in tensors.items()}


@pytest.mark.parametrize("respell", [without_root, with_flat_taps])
def test_any_spelling_that_loads_gives_the_same_copy(tmp_path, respell):
    tensors = decoders.random_tensors(decoders.QWEN3_5)
    copies = []
    for name, stored in {"usual": tensors, "other": respell(tensors)}.items():
        source = write_model(tmp_path / name, decoders.QWEN3_5, stored)
        assert quantize(source, source / "copy").returncode == 0
        copies.append(load_file(source / "copy/model.safetensors"))
    np.testing.assert_equal(copies[1], copies[0])


def test_an_expert_that_is_not_finite_is_named(tmp_path, target):
    tensors, name = random_tensors(QWEN3_MOE), "model.layers.1.mlp.experts.7.up_proj.weight"
    tensors[name][3, 3] = np.inf
    assert_refused(quantize(write_model(tmp_path / "source", QWEN3_MOE, tensors), target), name)


def test_an_empty_folder_is_used_even_as_the_current_one(source, target):
    target.mkdir()
    assert quantize(source, ".", cwd=target).returncode == 0
    assert plan(target)["weight_bytes"] < plan(source)["weight_bytes"]


def test_nothing_is_overwritten(source, target):
    before = {path: path.read_bytes() for path in source.iterdir()}
    assert_refused(quantize(source, source), str(source), "not empty")
    assert_refused(quantize(source, source / "config.json"), "Not a directory")
    assert {path: path.read_bytes() for path in source.iterdir()} == before


def test_bad_requests_write_nothing(source, target, tmp_path):
    assert_refused(quantize(source, target, "--bits", "16"), "bits", "16")
    assert_refused(quantize(source, target, "--group-size", "128"), "groups of 128")
    assert_refused(quantize(source, target / "below"), "doesn't exist")
    no_output = subprocess.run(command(source, target)[:4], capture_output=True, text=True)
    assert_refused(no_output, "-o DIR")
    assert quantize(source, tmp_path / "once").returncode == 0
    assert_refused(quantize(tmp_path / "once", target), "quantised already")
    tensors = llama_tensors()
    tensors["lm_head.weight"][60, 5] = np.nan
    assert_refused(quantize(write_model(source, tensors=tensors), target), "lm_head", "finite")
    assert not target.exists()


@pytest.mark.parametrize(
    ("limit", "name"),
    [(100, "model.safetensors"), (50_000, "model.safetensors"), (10**6, "LICENSE")],
)
def test_a_write_that_fails_leaves_nothing(source, target, limit, name):
    """A limit on the size of files stands in for a full disk."""
    (source / "LICENSE").write_bytes(bytes(2 * 10**6))
    result = quantize(
        source, target, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit))
    )
    assert_refused(result, name, "File too large")
    assert not target.exists()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM], ids=lambda number: number.name)
def test_an_interruption_leaves_nothing(source, target, number):
    with start_and_pause(source, target) as process:
        process.send_signal(number)
        list(pauses(process))
        assert "interrupted" in process.communicate()[1]
    assert process.returncode == 1
    assert not target.exists()


def test_a_killed_run_leaves_nothing_that_loads_and_is_cleared_by_the_next(source, target):
    with start_and_pause(source, target) as process:
        second = quantize(source, target)
        process.kill()
    assert_refused(second, "another process")
    for folder in (target, *target.iterdir()):
        assert_refused(run_plan(folder), "config.json")
    assert quantize(source, target).returncode == 0
    assert {path.name for path in target.iterdir()} == {"config.json", "model.safetensors"}
