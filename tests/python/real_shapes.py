"""Holds a back end to transformers on random models with experts, windows or recurrent layers.

As a program it takes a few layers of published models at their real sizes, in BF16 and at 4 bits.
Both steps make the same weights from seeds, so only 25 MB of results travel, and the second needs
nothing but NumPy, safetensors and the logits driver:

    python tests/python/real_shapes.py record DIR [NAME ...]          # with transformers
    python tests/python/real_shapes.py check DIR DEVICE [NAME ...]

A router's near-tie may go either way under rounding, and the two results are then far apart. So
these models have none. Each expert has a column of the residual that only the embedding writes and
that its router reads above all else, and a token's embedding is positive there only for its picks.
"""

import json
import os
import struct
import sys
import tempfile
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import accuracy
import numpy as np
from checkpoints import logits
from decoders import (
    GEMMA3,
    GPT_OSS,
    PHI4_MINI,
    QWEN3_5_MOE,
    is_stored_less_one,
    random_tensor,
    tensor_shapes,
)
from hybrids import GRANITE, NEMOTRON, generator

LIMIT = 2e-3  # of the mean KL divergence
N_PROMPT, N_DECODED = 600, 64
GROUP_SIZE = 64

# transformers' scan needs gigabytes with the published chunks, whose size changes only rounding.
SMALL = {"vocab_size": 2048, "max_position_embeddings": 4096, "num_experts_per_tok": 6}
GRANITE_TINY = GRANITE | SMALL
GRANITE_TINY |= {
    "hidden_size": 1536,
    "num_attention_heads": 12,
    "num_key_value_heads": 4,
    "rms_norm_eps": 1e-5,
    "embedding_multiplier": 12,
    "attention_multiplier": 1 / 128,
    "residual_multiplier": 0.22,
    "logits_scaling": 6,
    "num_local_experts": 64,
    "intermediate_size": 512,
    "shared_intermediate_size": 1024,
    "mamba_n_heads": 48,
    "mamba_d_head": 64,
    "mamba_d_state": 128,
}
NEMOTRON_NANO = NEMOTRON | SMALL
NEMOTRON_NANO |= {
    "hybrid_override_pattern": "MEM*",
    "hidden_size": 2688,
    "num_attention_heads": 32,
    "num_key_value_heads": 2,
    "head_dim": 128,
    "layer_norm_epsilon": 1e-5,
    "n_routed_experts": 128,
    "routed_scaling_factor": 2.5,
    "moe_intermediate_size": 1856,
    "moe_shared_expert_intermediate_size": 3712,
    "mamba_num_heads": 64,
    "mamba_head_dim": 64,
    "n_groups": 8,
    "ssm_state_size": 128,
}
GEMMA3_1B = GEMMA3 | SMALL | {"hidden_size": 1152, "intermediate_size": 6912, "head_dim": 256}
GEMMA3_1B |= {"num_key_value_heads": 1, "query_pre_attn_scalar": 256, "sliding_window": 512}
PHI4_MINI_4B = PHI4_MINI | SMALL | {"hidden_size": 3072, "intermediate_size": 8192}
PHI4_MINI_4B |= {"num_attention_heads": 24, "num_key_value_heads": 8}
PHI4_MINI_4B |= {
    "original_max_position_embeddings": 1024,
    "rope_scaling": {"type": "longrope", "short_factor": [1.5] * 48, "long_factor": [4.0] * 48},
}
GPT_OSS_20B = GPT_OSS | SMALL | {"hidden_size": 2880, "intermediate_size": 2880, "head_dim": 64}
GPT_OSS_20B |= {"num_attention_heads": 64, "num_key_value_heads": 8, "sliding_window": 128}
GPT_OSS_20B |= {"num_local_experts": 8, "num_experts_per_tok": 4}  # a quarter of its experts
QWEN3_5_35B = QWEN3_5_MOE | SMALL
QWEN3_5_35B |= {
    "num_hidden_layers": 2,
    "hidden_size": 2048,
    "num_attention_heads": 16,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "num_experts": 64,  # a quarter
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
}
MODELS = {
    "granite-bf16": (GRANITE_TINY, 16),
    "granite-4bit": (GRANITE_TINY, 4),
    "nemotron-bf16": (NEMOTRON_NANO, 16),
    "nemotron-4bit": (NEMOTRON_NANO, 4),
    "gemma3-4bit": (GEMMA3_1B, 4),
    "phi4-mini-4bit": (PHI4_MINI_4B, 4),
    "gpt-oss-4bit": (GPT_OSS_20B, 4),
    "qwen3.5-4bit": (QWEN3_5_35B, 4),
}

# ---- Values ----

ROUTERS = (".gate.weight", ".router.layer.weight", ".router.weight")
RESIDUAL_WRITERS = ("o_proj", "out_proj", "down_proj", "w2", "output_linear")
# Of logits and of attention scores. Flatter distributions would hide errors.
DEVIATION = 2


def expert_columns(config):
    keys = ("n_routed_experts", "num_local_experts", "num_experts")
    count = next((config[key] for key in keys if key in config), 0)
    return np.arange(count) * (config["hidden_size"] // max(count, 1))


def by_group(config, columns):
    return np.array(np.split(columns, config.get("n_group", 1)))


def embedding_deviation(config):
    """Makes the embedding count as much as one block's result."""
    own = config["hidden_size"] ** 0.5 if config["model_type"] == "gemma3_text" else 1
    return config.get("residual_multiplier", 1) / config.get("embedding_multiplier", own)


def embedding(config, name, shape):
    random, columns = generator(name), expert_columns(config)
    table = random.standard_normal(shape, np.float32)
    table[:, columns] = -1
    for row in table:
        kept_groups = random.permutation(by_group(config, columns))[: config.get("topk_group", 1)]
        picks = random.permutation(kept_groups.ravel())[: config.get("num_experts_per_tok")]
        row[picks] = 1 + 2 * random.random(len(picks))
    return table * np.float32(embedding_deviation(config))


def final_norm(config, name, width):
    """Its signs are random, or else a tied head would always repeat the token."""
    head = embedding_deviation(config) * width**0.5 if config["tie_word_embeddings"] else 1
    gain = DEVIATION * config.get("logits_scaling", 1) / head
    return generator(name).standard_normal(width, np.float32) * np.float32(gain)


def tensor_values(config, name, shape):
    module, kind = name.split(".")[-2:]
    if module in ("embed_tokens", "embeddings"):
        return embedding(config, name, shape)
    if name in ("model.norm.weight", "backbone.norm_f.weight"):
        return final_norm(config, name, shape[0]) - is_stored_less_one(config, name)
    values, columns = random_tensor(config, name, shape), expert_columns(config)
    if name.endswith(ROUTERS):
        values /= 20
        # Each layer gives the columns to other experts, of the same groups.
        own = generator(name).permutation(by_group(config, columns), axis=1).ravel()
        values[np.arange(len(own)), own] = 2
    elif kind == "e_score_correction_bias" or (module, kind) == ("router", "bias"):
        values /= 10
    elif kind.startswith("down_proj"):  # gpt-oss's, which ends with its outputs
        values[..., columns] = 0
    elif module in RESIDUAL_WRITERS:
        values.swapaxes(0, max(values.ndim - 2, 0))[columns] = 0
    elif module.endswith("norm") and shape == (config["hidden_size"],):
        values[columns] = 1 - is_stored_less_one(config, name)
    elif module == "q_proj" and "attention_multiplier" in config:
        head_size = config["hidden_size"] // config["num_attention_heads"]
        values *= np.float32(DEVIATION / (1.2**2 * head_size**0.5 * config["attention_multiplier"]))
    return values


# ---- Files ----


def to_bf16(values):
    return ((values.view(np.uint32) + 0x8000) >> 16).astype(np.uint16)


def from_bf16(bits):
    return (bits.astype(np.uint32) << 16).view(np.float32)


def quantize(values, bits):
    """MLX's words, scales and biases at 4 or 8 bits, and the values that they stand for."""
    groups = values.reshape(*values.shape[:-1], -1, GROUP_SIZE)
    biases = to_bf16(groups.min(axis=-1))
    scales = to_bf16((groups.max(axis=-1) - from_bf16(biases)) / (2**bits - 1))
    step, start = from_bf16(scales)[..., None], from_bf16(biases)[..., None]
    codes = ((groups - start) / np.where(step, step, 1)).round().clip(0, 2**bits - 1)
    stream = codes.astype(np.uint8).reshape(values.shape)
    if bits == 4:
        stream = stream[..., ::2] | stream[..., 1::2] << 4
    return stream.view(np.uint32), scales, biases, (codes * step + start).reshape(values.shape)


def stored_bits(config, name, shape, bits):
    """As `penstock quantize` chooses them, but gpt-oss's experts have no such published form."""
    if bits == 16 or len(shape) == 1 or shape[-1] % GROUP_SIZE or not name.endswith(".weight"):
        return 16
    router_bits = {"nemotron_h": 16, "mixtral": bits}.get(config["model_type"], 8)
    return router_bits if name.endswith(ROUTERS) else bits


def write_shard(path, tensors):
    """NumPy has neither FP8 nor BF16, so integers stand for them."""
    dtypes = {"uint8": "F8_E4M3", "uint16": "BF16", "uint32": "U32", "float32": "F32"}
    header, end = {}, 0
    for name, tensor in tensors.items():
        span = [end, end := end + tensor.nbytes]
        header[name] = {"dtype": dtypes[tensor.dtype.name], "shape": tensor.shape}
        header[name]["data_offsets"] = span
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.writelines([struct.pack("<Q", len(text)), text, *tensors.values()])


def write_model(folder, config, bits, as_floats=False):
    """Writes a shard for each module and returns a checksum. `as_floats` dequantises them."""
    shapes, homes = tensor_shapes(config), {}
    quantization = {"bits": bits, "group_size": GROUP_SIZE}

    def write(name):
        values, module = tensor_values(config, name, shapes[name]), name.removesuffix(".weight")
        own_bits = stored_bits(config, name, shapes[name], bits)
        if own_bits == 16:
            tensors = {name: to_bf16(values)}
        else:
            *parts, values = quantize(values, own_bits)
            tensors = dict(zip([name, f"{module}.scales", f"{module}.biases"], parts, strict=True))
        if own_bits not in (16, bits):
            quantization[module] = {"bits": own_bits, "group_size": GROUP_SIZE}
        checksum = sum(map(zlib.crc32, tensors.values()))
        if as_floats and own_bits != 16:
            tensors = {name: values}
        write_shard(folder / f"{name}.safetensors", tensors)
        homes.update(dict.fromkeys(tensors, f"{name}.safetensors"))
        return checksum

    folder.mkdir(exist_ok=True)
    with ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), 8)) as pool:
        checksum = sum(pool.map(write, shapes))
    index = {"metadata": {}, "weight_map": homes}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    announced = {} if as_floats or bits == 16 else {"quantization": quantization}
    (folder / "config.json").write_text(json.dumps(config | announced))
    return checksum


# ---- The two sides ----


def record(folder, config, bits, n_tokens):
    """Tokens, transformers' log-probabilities in accuracy.STEP, and the weights' checksum."""
    import oracle

    checksum = write_model(folder, config, bits, as_floats=True)
    ids = np.random.default_rng(0).integers(config["vocab_size"], size=n_tokens)
    model = oracle.load(folder)
    oracle.refuse_near_ties(model)
    steps = (oracle.logprobs(model, ids.tolist()) / accuracy.STEP).round().clip(0, 65535)
    return {"ids": ids, "steps": steps.astype(np.uint16), "checksum": checksum}


def divergences(folder, recorded, device):
    """The divergences of the prompt's rows and of the decoded ones."""
    ids = recorded["ids"].tolist()
    n_prompt = len(ids) - N_DECODED
    rows = accuracy.divergences(recorded["steps"], logits(folder, ids, device, prompt=n_prompt))
    return {"prompt": rows[:n_prompt], "decoded": rows[n_prompt:]}


def assert_cpu_is_within_limits(root, config, n_tokens, record_property):
    """The limits are those of test_accuracy.py, in BF16 and at 4 bits."""
    recorded = {bits: record(root / f"floats-{bits}", config, bits, n_tokens) for bits in (16, 4)}
    caused = accuracy.divergences(recorded[16]["steps"], recorded[4]["steps"] * accuracy.STEP)
    for bits, limit in [(16, LIMIT), (4, caused.mean() / 10)]:
        folder = root / f"model-{bits}"
        write_model(folder, config, bits)
        for kind, rows in divergences(folder, recorded[bits], "cpu").items():
            record_property(f"{kind} rows at {bits} bits", f"{rows.mean():.1e} of {limit:.1e}")
            assert rows.mean() < limit, f"{kind} rows at {bits} bits: {rows.mean()} of {limit}"


def record_named(name):
    with tempfile.TemporaryDirectory() as folder:
        return record(Path(folder), *MODELS[name], N_PROMPT + N_DECODED)


def require_same_weights(name, recorded, checksum):
    if checksum != recorded["checksum"]:
        sys.exit(f"{name}: other weights were recorded; use the same code and NumPy for both")


def check(name, recorded, device):
    with tempfile.TemporaryDirectory() as folder:
        require_same_weights(name, recorded, write_model(Path(folder), *MODELS[name]))
        return divergences(Path(folder), recorded, device)


def report(name, device, results):
    for kind, rows in results.items():
        verdict = "ok" if rows.mean() < LIMIT else "FAILED"
        figures = f"mean KL {rows.mean():.2e}, worst row {rows.max():.2e}, limit {LIMIT:.0e}"
        print(f"{name} on {device}, {kind} rows: {figures}: {verdict}", flush=True)
    return all(rows.mean() < LIMIT for rows in results.values())


def main(arguments, usage, models, record_named, check):
    match arguments:
        case ["record", results, *names] if set(names) <= set(models):
            Path(results).mkdir(exist_ok=True)
            for name in names or models:
                np.savez_compressed(Path(results) / name, **record_named(name))
        case ["check", results, device, *names] if set(names) <= set(models):
            verdicts = [
                report(name, device, check(name, np.load(Path(results) / f"{name}.npz"), device))
                for name in names or models
            ]
            sys.exit(not all(verdicts))
        case _:
            sys.exit(f"{usage}\nThe names are {', '.join(models)}.")


if __name__ == "__main__":
    main(sys.argv[1:], __doc__, MODELS, record_named, check)
