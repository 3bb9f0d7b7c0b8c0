"""Random checkpoints of the families with latent attention, made with NumPy alone.

Configs and tensors are spelled as in the published models, and no two sizes are the same where
mixing them up could go unseen.
"""

import json
import os
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from checkpoints import run_logits, write_model
from hybrids import each_expert, generator, linear, mlp, random_tensor, under
from real_shapes import GROUP_SIZE, from_bf16, quantize, to_bf16, write_shard

COMMON = {
    "vocab_size": 67,
    "hidden_size": 192,
    "intermediate_size": 160,
    "num_hidden_layers": 3,
    "num_nextn_predict_layers": 1,
    "first_k_dense_replace": 1,
    "num_attention_heads": 3,
    "num_key_value_heads": 3,
    "q_lora_rank": 256,
    "kv_lora_rank": 128,
    "qk_nope_head_dim": 64,
    "qk_rope_head_dim": 16,
    "v_head_dim": 40,
    "max_position_embeddings": 512,
    "rms_norm_eps": 1e-2,
    "attention_bias": False,
    "tie_word_embeddings": False,
    "n_routed_experts": 8,
    "n_shared_experts": 1,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 64,
    "moe_layer_freq": 1,
    "norm_topk_prob": True,
    "routed_scaling_factor": 1.5,
    "scoring_func": "sigmoid",
    "topk_method": "noaux_tc",
}
YARN = {"type": "yarn", "factor": 8, "original_max_position_embeddings": 64}
YARN |= {"mscale": 1.0, "mscale_all_dim": 1.0}
# With fewer heads, scores of exactly 0 are common, and transformers has no rule for ties.
INDEXER = {"index_n_heads": 16, "index_head_dim": 32, "index_topk": 24}

V3 = COMMON | {"model_type": "deepseek_v3", "n_group": 4, "topk_group": 2}
V3 |= {"rope_theta": 500.0, "rope_scaling": YARN}
V32 = V3 | INDEXER | {"model_type": "deepseek_v32"}
GLM5 = COMMON | INDEXER | {"model_type": "glm_moe_dsa", "n_group": 1, "topk_group": 1}
GLM5 |= {"rope_parameters": {"rope_type": "default", "rope_theta": 500.0}}
GLM52 = GLM5 | {"indexer_types": ["full", "full", "shared"], "index_share_for_mtp_iteration": True}
CONFIGS = {config["model_type"]: config for config in (V3, V32, GLM52)}
NO_MTP = {"num_nextn_predict_layers": 0}

# ---- Names and shapes ----


def attention(config, has_indexer):
    width, n_heads = config["hidden_size"], config["num_attention_heads"]
    rank, latent, has_bias = config["q_lora_rank"], config["kv_lora_rank"], config["attention_bias"]
    key, rope, value = (config[f"{part}_head_dim"] for part in ("qk_nope", "qk_rope", "v"))
    shapes = linear("kv_a_proj_with_mqa", latent + rope, width, has_bias)
    shapes["kv_a_layernorm.weight"] = (latent,)
    shapes |= linear("kv_b_proj", n_heads * (key + value), latent)
    shapes |= linear("o_proj", width, n_heads * value, has_bias)
    if rank is None:
        return shapes | linear("q_proj", n_heads * (key + rope), width)
    shapes |= linear("q_a_proj", rank, width, has_bias) | {"q_a_layernorm.weight": (rank,)}
    shapes |= linear("q_b_proj", n_heads * (key + rope), rank)
    if has_indexer:
        count, size = config["index_n_heads"], config["index_head_dim"]
        indexer = linear("wq_b", count * size, rank) | linear("wk", size, width)
        indexer |= {"k_norm.weight": (size,), "k_norm.bias": (size,)}
        shapes |= under("indexer", indexer | linear("weights_proj", count, width))
    return shapes


def layer_shapes(config, layer):
    def gated(inner_width):
        return mlp(["gate_proj", "up_proj"], "down_proj", inner_width, width)

    width, count = config["hidden_size"], config["n_routed_experts"]
    block = gated(config["intermediate_size"])
    if layer >= min(config["first_k_dense_replace"], config["num_hidden_layers"]):
        inner = config["moe_intermediate_size"]
        block = linear("gate", count, width) | {"gate.e_score_correction_bias": (count,)}
        block |= each_expert(count, gated(inner))
        block |= under("shared_experts", gated(inner * config["n_shared_experts"]))
    is_shared = config.get("indexer_types", [])[layer : layer + 1] == ["shared"]
    return (
        {"input_layernorm.weight": (width,), "post_attention_layernorm.weight": (width,)}
        | under("self_attn", attention(config, "index_topk" in config and not is_shared))
        | under("mlp", block)
    )


def tensor_shapes(config):
    width, n_layers = config["hidden_size"], config["num_hidden_layers"]
    table = (config["vocab_size"], width)
    shapes = {"model.embed_tokens.weight": table, "model.norm.weight": (width,)}
    shapes |= {} if config["tie_word_embeddings"] else {"lm_head.weight": table}
    for i in range(n_layers):
        shapes |= under(f"model.layers.{i}", layer_shapes(config, i))
    if config["num_nextn_predict_layers"]:
        own = {f"{name}.weight": (width,) for name in ("enorm", "hnorm", "shared_head.norm")}
        own |= linear("eh_proj", width, 2 * width)
        shapes |= under(f"model.layers.{n_layers}", own | layer_shapes(config, n_layers))
    return shapes


def random_tensors(config):
    return {name: random_tensor(name, shape) for name, shape in tensor_shapes(config).items()}


def write_random(folder, config):
    return write_model(folder, config, random_tensors(config))


# ---- Formats: each gives a tensor's stored tensors, and the floats that they stand for ----

BLOCK = 128
FP8_KEPT = ("embed_tokens", "lm_head", "gate", "weights_proj", "eh_proj")  # as in the releases
E4M3 = np.float32(
    [(code & 7 | 8 * (code > 7)) * 2.0 ** (max(code >> 3, 1) - 10) for code in range(128)]
)


def as_bf16(_config, name, values):
    stored = to_bf16(values)
    return {name: stored}, from_bf16(stored)


def as_4_bits(config, name, values):
    if values.ndim == 1 or values.shape[-1] % GROUP_SIZE or name.endswith(".gate.weight"):
        return as_bf16(config, name, values)
    *parts, values = quantize(np.ascontiguousarray(values), 4)
    names = [name.removesuffix("weight") + end for end in ("weight", "scales", "biases")]
    return dict(zip(names, parts, strict=True)), values


def as_4_bits_by_head(config, name, values):
    """As recent MLX files have it: kv_b_proj is two stacks, and its keys are transposed."""
    if "kv_b_proj" not in name:
        return as_4_bits(config, name, values)
    heads = values.reshape(config["num_attention_heads"], -1, values.shape[-1])
    keys, rest = np.split(heads, [config["qk_nope_head_dim"]], axis=1)
    first, keys = as_4_bits(config, name.replace("kv_b_proj", "embed_q"), keys.swapaxes(1, 2))
    second, rest = as_4_bits(config, name.replace("kv_b_proj", "unembed_out"), rest)
    return first | second, np.concatenate([keys.swapaxes(1, 2), rest], 1).reshape(values.shape)


def as_fp8(config, name, values):
    if values.ndim == 1 or name.split(".")[-2] in FP8_KEPT:
        return as_bf16(config, name, values)
    (rows, columns), sizes = values.shape, np.abs(values)
    largest = np.maximum.reduceat(sizes, range(0, columns, BLOCK), axis=1)
    scales = np.maximum.reduceat(largest, range(0, rows, BLOCK)).clip(1e-4) / 448
    scales *= generator(name).uniform(1, 4, scales.shape)  # or a neighbour's would do as well
    spread = scales.repeat(BLOCK, 0)[:rows].repeat(BLOCK, 1)[:, :columns]
    # This puts the exponent of a float32 where an E4M3 code has it.
    codes = (((sizes / spread * np.float32(2**-120)).view(np.uint32) + 2**19) >> 20).astype(
        np.uint8
    )
    stored = {name: codes | np.signbit(values) * np.uint8(128), f"{name}_scale_inv": scales}
    return stored, np.copysign(E4M3[codes] * spread, values)


FP8 = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [BLOCK, BLOCK]}
MLX = {"quantization": {"bits": 4, "group_size": GROUP_SIZE}}
FORMATS = {
    "bf16": (as_bf16, {}),
    "4bit": (as_4_bits, MLX),
    "4bit-heads": (as_4_bits_by_head, MLX),
    "fp8": (as_fp8, {"quantization_config": FP8}),
}


class Checkpoint:
    """Makes each tensor from a seed when it is asked for, so that none has to be kept."""

    def __init__(self, config, form="bf16"):
        self.store, announced = FORMATS[form]
        self.config, self.shapes = announced | config, tensor_shapes(config)
        self.checksums = {}

    def values(self, name):
        return random_tensor(name, self.shapes[name])

    def make(self, name):
        stored, floats = self.store(self.config, name, self.values(name))
        stored = {key: np.ascontiguousarray(tensor) for key, tensor in stored.items()}
        self.checksums[name] = sum(map(zlib.crc32, stored.values()))
        return stored, floats

    def floats(self, name):
        return self.make(name)[1]

    def write(self, folder):
        """A shard for each module."""

        def write(name):
            stored = self.make(name)[0]
            write_shard(folder / f"{name}.safetensors", stored)
            homes.update(dict.fromkeys(stored, f"{name}.safetensors"))

        homes = {}
        folder.mkdir(exist_ok=True)
        with ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), 8)) as pool:
            list(pool.map(write, self.shapes))
        index = {"metadata": {}, "weight_map": homes}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index))
        (folder / "config.json").write_text(json.dumps(self.config))
        return folder


def round_ends(n_ids, prompt, span, drafts):
    """How many rows the target has run at each round of drafting."""
    return [*range(prompt, n_ids - drafts, span), n_ids - drafts]


def drafted_logits(folder, ids, prompt, span, drafts, **options):
    """The target's rows, and the MTP layer's as [rounds, drafts, vocabulary]."""
    result = run_logits(folder, ids, prompt=prompt, span=span, drafts=drafts, **options)
    assert result.returncode == 0, result.stderr.decode()
    ends = round_ends(len(ids), prompt, span, drafts)
    rows = np.frombuffer(result.stdout, np.float32).reshape(ends[-1] + len(ends) * drafts, -1)
    drafted = np.add.outer([end + i * drafts for i, end in enumerate(ends)], range(drafts))
    return np.delete(rows, drafted.ravel(), axis=0), rows[drafted]
