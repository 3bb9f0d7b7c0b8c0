"""Random checkpoints of the families with experts or Mamba-2 layers, made with NumPy alone.

Configs and tensors are spelled as in the published models. No value is left at its initial one, so
a tensor that is ignored or misread changes the logits.
"""

import zlib

import numpy as np
from checkpoints import write_model

COMMON = {
    "vocab_size": 67,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_experts_per_tok": 3,
    "max_position_embeddings": 512,
    "attention_bias": False,
    "tie_word_embeddings": False,
}
GRANITE = COMMON | {
    "model_type": "granitemoehybrid",
    "num_hidden_layers": 3,
    "layer_types": ["mamba", "attention", "mamba"],
    "position_embedding_type": "nope",
    "rope_theta": 500.0,
    "rms_norm_eps": 1e-2,
    "tie_word_embeddings": True,
    "embedding_multiplier": 6.0,
    "attention_multiplier": 0.4,
    "residual_multiplier": 0.7,
    "logits_scaling": 1.5,
    "num_local_experts": 7,
    "intermediate_size": 64,
    "shared_intermediate_size": 128,
    "mamba_n_heads": 8,
    "mamba_d_head": 16,
    "mamba_expand": 2,
    "mamba_n_groups": 1,
    "mamba_d_state": 24,
    "mamba_d_conv": 4,
    "mamba_chunk_size": 32,
    "mamba_conv_bias": True,
    "mamba_proj_bias": False,
}
NEMOTRON = COMMON | {
    "model_type": "nemotron_h",
    "hybrid_override_pattern": "ME*EM-",
    "head_dim": 32,
    "layer_norm_epsilon": 1e-2,
    "mlp_bias": False,
    "n_routed_experts": 12,
    "n_shared_experts": 1,
    "n_group": 1,
    "topk_group": 1,
    "norm_topk_prob": True,
    "routed_scaling_factor": 1.5,
    "moe_intermediate_size": 64,
    "moe_shared_expert_intermediate_size": 128,
    "mamba_num_heads": 12,
    "mamba_head_dim": 16,
    "n_groups": 3,
    "ssm_state_size": 24,
    "conv_kernel": 4,
    "chunk_size": 32,
    "use_conv_bias": True,
    "use_bias": False,
    "mamba_proj_bias": False,
}
QWEN3_MOE = COMMON | {
    "model_type": "qwen3_moe",
    "num_hidden_layers": 2,
    "head_dim": 32,
    "rope_theta": 500.0,
    "rms_norm_eps": 1e-2,
    "num_experts": 10,
    "moe_intermediate_size": 64,
    "norm_topk_prob": True,
    "decoder_sparse_step": 1,
    "mlp_only_layers": [],
}
MIXTRAL = COMMON | {
    "model_type": "mixtral",
    "num_hidden_layers": 2,
    "rope_theta": 500.0,
    "rms_norm_eps": 1e-2,
    "num_local_experts": 5,
    "num_experts_per_tok": 2,
    "sliding_window": None,
}
CONFIGS = {config["model_type"]: config for config in (GRANITE, NEMOTRON, QWEN3_MOE, MIXTRAL)}

# ---- Names and shapes ----


def under(prefix, shapes):
    return {f"{prefix}.{name}": shape for name, shape in shapes.items()}


def linear(name, rows, columns, has_bias=False):
    return {f"{name}.weight": (rows, columns)} | ({f"{name}.bias": (rows,)} if has_bias else {})


def mlp(ups, down, inner_width, width, has_bias=False):
    shapes = linear(down, width, inner_width, has_bias)
    for name in ups:
        shapes |= linear(name, inner_width, width, has_bias)
    return shapes


def each_expert(count, shapes):
    return {f"experts.{i}.{name}": shape for i in range(count) for name, shape in shapes.items()}


def attention(config):
    width, n_heads = config["hidden_size"], config["num_attention_heads"]
    size, has_bias = config.get("head_dim", width // n_heads), config.get("attention_bias")
    shapes = linear("q_proj", n_heads * size, width, has_bias)
    for name in ("k_proj", "v_proj"):
        shapes |= linear(name, config["num_key_value_heads"] * size, width, has_bias)
    return shapes | linear("o_proj", width, n_heads * size, has_bias)


def mamba(config, *keys):
    n_heads, size, n_groups, state_size, n_taps, conv_bias, has_bias = (config[k] for k in keys)
    width, inner_width = config["hidden_size"], n_heads * size
    channels = inner_width + 2 * n_groups * state_size
    return (
        linear("in_proj", inner_width + channels + n_heads, width, has_bias)
        | linear("out_proj", width, inner_width, has_bias)
        | {"conv1d.weight": (channels, 1, n_taps), "norm.weight": (inner_width,)}
        | ({"conv1d.bias": (channels,)} if conv_bias else {})
        | dict.fromkeys(["dt_bias", "A_log", "D"], (n_heads,))
    )


def granite_layer(config, layer):
    width, inner = config["hidden_size"], config["intermediate_size"]
    count, shared = config["num_local_experts"], config["shared_intermediate_size"]
    if config["layer_types"][layer] == "attention":
        shapes = under("self_attn", attention(config))
    else:
        keys = ("n_heads", "d_head", "n_groups", "d_state", "d_conv", "conv_bias", "proj_bias")
        shapes = under("mamba", mamba(config, *(f"mamba_{key}" for key in keys)))
    if count:
        shapes |= linear("block_sparse_moe.router.layer", count, width)
        shapes["block_sparse_moe.input_linear.weight"] = (count, 2 * inner, width)
        shapes["block_sparse_moe.output_linear.weight"] = (count, width, inner)
    shapes |= linear("shared_mlp.input_linear", 2 * shared, width)
    return shapes | linear("shared_mlp.output_linear", width, shared)


def nemotron_mixer(config, kind):
    def plain_mlp(width_key, has_bias):
        return mlp(["up_proj"], "down_proj", config[width_key], config["hidden_size"], has_bias)

    if kind == "M":
        sizes = ("mamba_num_heads", "mamba_head_dim", "n_groups", "ssm_state_size", "conv_kernel")
        return mamba(config, *sizes, "use_conv_bias", "use_bias")
    if kind == "*":
        return attention(config)
    if kind == "-":
        return plain_mlp("intermediate_size", config["mlp_bias"])
    count = config["n_routed_experts"]
    shared = plain_mlp("moe_shared_expert_intermediate_size", config["mlp_bias"])
    return (
        linear("gate", count, config["hidden_size"])
        | {"gate.e_score_correction_bias": (count,)}
        | each_expert(count, plain_mlp("moe_intermediate_size", False))
        | under("shared_experts", shared)
    )


def qwen3_moe_layer(config, layer):
    width, count, names = config["hidden_size"], config["num_experts"], ["gate_proj", "up_proj"]
    norms = dict.fromkeys(["q_norm.weight", "k_norm.weight"], (config["head_dim"],))
    if layer in config["mlp_only_layers"] or (layer + 1) % config["decoder_sparse_step"]:
        block = mlp(names, "down_proj", config["intermediate_size"], width)
    else:
        expert = mlp(names, "down_proj", config["moe_intermediate_size"], width)
        block = linear("gate", count, width) | each_expert(count, expert)
    return under("self_attn", attention(config) | norms) | under("mlp", block)


def mixtral_layer(config, _layer):
    width, count = config["hidden_size"], config["num_local_experts"]
    expert = mlp(["w1", "w3"], "w2", config["intermediate_size"], width)
    block = linear("gate", count, width) | each_expert(count, expert)
    return under("self_attn", attention(config)) | under("block_sparse_moe", block)


def tensor_shapes(config, layer_shapes=None):
    family, norm = config["model_type"], (config["hidden_size"],)
    table = (config["vocab_size"], config["hidden_size"])
    shapes = {} if config["tie_word_embeddings"] else {"lm_head.weight": table}
    if family == "nemotron_h":
        for i, kind in enumerate(config["hybrid_override_pattern"]):
            layer = {"norm.weight": norm} | under("mixer", nemotron_mixer(config, kind))
            shapes |= under(f"backbone.layers.{i}", layer)
        return shapes | {"backbone.embeddings.weight": table, "backbone.norm_f.weight": norm}
    layers = {"qwen3_moe": qwen3_moe_layer, "mixtral": mixtral_layer}
    layer_shapes = layer_shapes or layers.get(family, granite_layer)
    norms = {"input_layernorm.weight": norm, "post_attention_layernorm.weight": norm}
    for i in range(config["num_hidden_layers"]):
        shapes |= under(f"model.layers.{i}", norms | layer_shapes(config, i))
    return shapes | {"model.embed_tokens.weight": table, "model.norm.weight": norm}


# ---- Values ----

# By the end of a name: the mean and the deviation. Steps and rates are spread so that some heads
# forget at once and others remember for hundreds of tokens.
RANGES = {
    "conv1d.weight": (0, 0.5),
    "dt_bias": (-2.5, 2),
    "A_log": (-0.5, 1),
    ".D": (0.5, 0.4),
    "e_score_correction_bias": (0, 0.1),
    ".bias": (0, 0.3),
}


def generator(name):
    return np.random.default_rng(zlib.crc32(name.encode()))


def random_tensor(name, shape):
    usual = (1, 0.3) if len(shape) == 1 else (0, 1.2 / shape[-1] ** 0.5)
    mean, deviation = next((pair for end, pair in RANGES.items() if name.endswith(end)), usual)
    return generator(name).standard_normal(shape, np.float32) * deviation + mean


def random_tensors(config):
    return {name: random_tensor(name, shape) for name, shape in tensor_shapes(config).items()}


def write_random(folder, config):
    return write_model(folder, config, random_tensors(config))
