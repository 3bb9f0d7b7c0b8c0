"""Block-FP8 checkpoints, with torch's float8 types as the oracle for their values."""

import subprocess

import numpy as np
import oracle
import pytest
import torch
from checkpoints import (
    IDS,
    LLAMA,
    assert_refused,
    edit_config,
    llama_tensors,
    log_softmax,
    logits,
    plan,
    run_logits,
    run_plan,
    write_model,
)
from decoders import QWEN3_NEXT, random_tensors
from hybrids import NEMOTRON, QWEN3_MOE
from paths import PENSTOCK
from safetensors.torch import load_file, save_file

WIDE = LLAMA | {"hidden_size": 256, "intermediate_size": 320}
DOWN = "model.layers.1.mlp.down_proj.weight"
SCALES = f"{DOWN}_scale_inv"


def quantize(matrix, block, scale_type, rounds_scales):
    """Codes, scales, and the floats that they stand for."""
    padding = [0, -matrix.shape[1] % block[1], 0, -matrix.shape[0] % block[0]]
    padded = torch.nn.functional.pad(matrix.abs(), padding)
    scales = torch.nn.functional.max_pool2d(padded[None], block)[0] / 448
    # Random blocks all have about the same largest value, which would hide a wrong scale.
    scales *= 1.01 + torch.arange(scales.numel()).reshape(scales.shape) * 3 % 7
    scales = (scales.log2().ceil().exp2() if rounds_scales else scales).to(scale_type)
    spread = torch.kron(scales.float(), torch.ones(block))[: len(matrix), : matrix.shape[1]]
    codes = (matrix / spread).to(torch.float8_e4m3fn)
    return codes, scales, codes.float() * spread


def write_pair(
    root, config=WIDE, block=(128, 128), scale_type=torch.float32, rounds_scales=False, keep=()
):
    """A folder whose projections are FP8 but for those in `keep`, and its twin in float32."""
    is_llama = config["model_type"] == "llama"
    tensors = llama_tensors(config) if is_llama else random_tensors(config)
    stored, floats = {}, {}
    for name, values in tensors.items():
        stored[name] = floats[name] = torch.from_numpy(values)
        if is_llama and values.ndim == 2:
            stored[name] *= 8 / values.shape[1] ** 0.5
        if name.endswith(("_proj.weight", "_qkvz.weight", "_ba.weight")) and not name.endswith(
            keep
        ):
            stored[name], stored[f"{name}_scale_inv"], floats[name] = quantize(
                stored[name], block, scale_type, rounds_scales
            )
    settings = {
        "quant_method": "fp8",
        "fmt": "e4m3",
        "activation_scheme": "dynamic",
        "weight_block_size": block,
    } | ({"scale_fmt": "ue8m0"} if rounds_scales else {})
    folder = write_model(root / "fp8", config | {"quantization_config": settings})
    twin = write_model(root / "floats", config)
    save_file(stored, folder / "model.safetensors")
    save_file(floats, twin / "model.safetensors")
    return folder, twin


def edit_tensor(folder, name, change):
    tensors = load_file(folder / "model.safetensors")
    tensors[name] = change(tensors[name])
    kept = {key: tensor for key, tensor in tensors.items() if tensor is not None}
    save_file(kept, folder / "model.safetensors")


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"rounds_scales": True},
        {"rounds_scales": True, "scale_type": torch.float8_e8m0fnu},
        {"block": (32, 64), "scale_type": torch.bfloat16},
        {"block": (7, 50)},
        {"config": LLAMA | {"hidden_size": 72, "intermediate_size": 160}},
        {"keep": ("k_proj.weight", "0.mlp.up_proj.weight")},
    ],
    ids=["plain", "ue8m0", "e8m0-bytes", "small-blocks", "odd-blocks", "odd-width", "mixed"],
)
def test_a_dense_model_matches_transformers(options, tmp_path):
    folder, twin = write_pair(tmp_path, **options)
    expected = oracle.logprobs(oracle.load(twin), IDS)
    assert np.array_equal(logits(folder), logits(twin))
    assert np.abs(log_softmax(logits(folder)) - expected).max() < 1e-4
    assert np.abs(log_softmax(logits(folder, device="cpu")) - expected).max() < 1e-2


# Nemotron's shared MLP becomes experts, which take rows and columns from within its blocks.
# Qwen3-Next takes rows in another order than they are stored in.
@pytest.mark.parametrize(
    "config",
    [QWEN3_MOE, NEMOTRON | {"moe_shared_expert_intermediate_size": 192}, QWEN3_NEXT],
    ids=lambda config: config["model_type"],
)
def test_experts_and_mixers_match_transformers(config, tmp_path):
    folder, twin = write_pair(tmp_path, config, block=(48, 128))
    expected = oracle.logprobs(oracle.load(twin), IDS)
    assert plan(folder)["roles"] == plan(twin)["roles"]
    assert np.abs(log_softmax(logits(folder)) - expected).max() < 1e-4
    assert np.abs(log_softmax(logits(folder, device="cpu")) - expected).max() < 1e-2


def test_a_weight_takes_a_byte_and_its_share_of_a_scale(tmp_path):
    folder, twin = write_pair(tmp_path, WIDE | {"intermediate_size": 384})
    stored = load_file(folder / "model.safetensors").values()
    n_codes = sum(tensor.numel() for tensor in stored if tensor.element_size() == 1)
    saved = plan(twin)["weight_bytes"] - plan(folder)["weight_bytes"]
    assert saved == n_codes * (4 - 1 - 4 / 128)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"fmt": "e5m2"}, 'quantization_config.fmt is "e5m2"'),
        ({"activation_scheme": "static"}, 'activation_scheme is "static"'),
        ({"weight_block_size": None}, "a scale for each block"),
        ({"weight_block_size": [128]}, "must list 2 numbers"),
        ({"weight_block_size": [0, 128]}, "must list 2 numbers"),
        ({"weight_block_size": [127.5, 128]}, "must list integers"),
        ({"weight_block_size": [64, 128]}, "blocks of 64 by 128"),
    ],
)
def test_a_bad_config_is_refused(changes, cause, tmp_path):
    folder, _ = write_pair(tmp_path)
    settings = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    edit_config(folder, quantization_config=settings | changes)
    assert_refused(run_plan(folder), cause)


def test_fp8_tensors_need_the_config(tmp_path):
    folder, _ = write_pair(tmp_path)
    edit_config(folder, without=["quantization_config"])
    assert_refused(run_plan(folder), "quantization_config", "F8_E4M3")


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        (SCALES, lambda _: None, "is missing"),
        (SCALES, lambda scales: scales.T.contiguous(), "has shape [3, 2]"),
        (SCALES, lambda scales: scales.int(), "has type I32"),
        (DOWN, lambda codes: codes.view(torch.float8_e5m2), "has type F8_E5M2"),
    ],
    ids=["missing", "shape", "scale-type", "e5m2"],
)
def test_a_bad_tensor_is_refused(name, change, cause, tmp_path):
    folder, _ = write_pair(tmp_path)
    edit_tensor(folder, name, change)
    assert_refused(run_plan(folder), name, cause)


@pytest.mark.parametrize("device", ["ref", "cpu"])
@pytest.mark.parametrize(
    ("name", "scale_type", "last_bytes"),
    [
        (DOWN, torch.float32, [0x7F]),
        (DOWN, torch.float32, [0xFF]),
        (SCALES, torch.float32, [0, 0, 0x80, 0x7F]),
        (SCALES, torch.float8_e8m0fnu, [0xFF]),
    ],
    ids=["nan", "negative-nan", "infinite-scale", "nan-exponent"],
)
def test_values_that_are_not_finite_are_refused(name, scale_type, last_bytes, device, tmp_path):
    def spoil(tensor):
        tensor.view(torch.uint8)[-1, -len(last_bytes) :] = torch.tensor(last_bytes)
        return tensor

    folder, _ = write_pair(tmp_path, scale_type=scale_type, rounds_scales=True)
    edit_tensor(folder, name, spoil)
    result = run_logits(folder, IDS, device=device)
    assert result.returncode == 1
    assert f"{name} has values that aren't finite" in result.stderr.decode()


@pytest.mark.parametrize("block", [(128, 128), (7, 50)])
def test_quantize_refuses_fp8(block, tmp_path):
    folder, _ = write_pair(tmp_path, block=block)
    command = [PENSTOCK, "quantize", "-m", folder, "-o", tmp_path / "out"]
    assert_refused(subprocess.run(command, capture_output=True, text=True), "quantised already")
