"""Random checkpoints of Gemma 3, Phi-3, gpt-oss, Qwen3-Next and Qwen3.5, made with NumPy alone.

As in hybrids.py, configs and tensors are spelled as in the published models, and every value
matters. `write_random(folder, CONFIGS[name])` writes one, and also takes the configs of hybrids.py.
"""

import hybrids
import numpy as np
from checkpoints import write_model
from hybrids import attention, each_expert, generator, linear, mlp, under

COMMON = {
    "vocab_size": 67,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "rms_norm_eps": 1e-2,
    "rope_theta": 500.0,
    "tie_word_embeddings": False,
    "pad_token_id": 0,
}
GEMMA3 = COMMON | {
    "architectures": ["Gemma3ForCausalLM"],
    "model_type": "gemma3_text",
    "num_hidden_layers": 3,
    "head_dim": 32,
    "query_pre_attn_scalar": 32,
    "sliding_window": 9,
    "sliding_window_pattern": 2,
    "rope_local_base_freq": 50.0,
    "rope_scaling": {"rope_type": "linear", "factor": 8.0},
    "tie_word_embeddings": True,
}
PHI4 = COMMON | {"architectures": ["Phi3ForCausalLM"], "model_type": "phi3"}
PHI4 |= {"original_max_position_embeddings": 512, "rope_scaling": None, "sliding_window": None}
PHI4_MINI = PHI4 | {
    "partial_rotary_factor": 0.75,
    "original_max_position_embeddings": 256,
    "max_position_embeddings": 2048,
    "sliding_window": 4096,
    "tie_word_embeddings": True,
    "rope_scaling": {
        "type": "longrope",
        "short_factor": [1.0, 1.1, 1.3, 1.6, 2.0, 2.5],
        "long_factor": [1.2, 2.0, 3.0, 5.0, 7.0, 9.0],
    },
}
GPT_OSS = COMMON | {
    "architectures": ["GptOssForCausalLM"],
    "model_type": "gpt_oss",
    "head_dim": 32,
    "attention_bias": True,
    "layer_types": ["sliding_attention", "full_attention"],
    "sliding_window": 9,
    "num_local_experts": 6,
    "num_experts_per_tok": 2,
    "swiglu_limit": 7.0,
    "rope_scaling": {
        "rope_type": "yarn",
        "factor": 8.0,
        "beta_fast": 32.0,
        "beta_slow": 1.0,
        "original_max_position_embeddings": 64,
        "truncate": False,
    },
}
DELTA_NET = COMMON | {
    "num_hidden_layers": 3,
    "full_attention_interval": 2,
    "head_dim": 32,
    "partial_rotary_factor": 0.25,
    "linear_conv_kernel_dim": 4,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
}
QWEN_EXPERTS = {
    "num_experts": 7,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 64,
    "shared_expert_intermediate_size": 64,
}
QWEN3_NEXT = DELTA_NET | QWEN_EXPERTS
QWEN3_NEXT |= {"architectures": ["Qwen3NextForCausalLM"], "model_type": "qwen3_next"}
QWEN3_NEXT |= {"norm_topk_prob": True, "decoder_sparse_step": 1, "mlp_only_layers": []}
QWEN3_5 = {key: value for key, value in DELTA_NET.items() if key != "rope_theta"} | {
    "architectures": ["Qwen3_5ForCausalLM"],
    "model_type": "qwen3_5_text",
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 500.0,
        "partial_rotary_factor": 0.25,
        "mrope_interleaved": True,
        "mrope_section": [2, 1, 1],
    },
}
QWEN3_5_MOE = QWEN3_5 | QWEN_EXPERTS
QWEN3_5_MOE |= {"architectures": ["Qwen3_5MoeForCausalLM"], "model_type": "qwen3_5_moe_text"}
CONFIGS = {
    "gemma3": GEMMA3,
    "phi4": PHI4,
    "phi4-mini": PHI4_MINI,
    "gpt_oss": GPT_OSS,
    "qwen3_next": QWEN3_NEXT,
    "qwen3_5": QWEN3_5,
    "qwen3_5_moe": QWEN3_5_MOE,
}

# ---- Names and shapes ----


def norms(size, *modules):
    return {f"{module}.weight": (size,) for module in modules}


def gated_mlp(config, width_key):
    return mlp(["gate_proj", "up_proj"], "down_proj", config[width_key], config["hidden_size"])


def normed_attention(config):
    return attention(config) | norms(config["head_dim"], "q_norm", "k_norm")


def gemma3_layer(config, _layer):
    return (
        under("self_attn", normed_attention(config))
        | under("mlp", gated_mlp(config, "intermediate_size"))
        | norms(config["hidden_size"], "pre_feedforward_layernorm", "post_feedforward_layernorm")
    )


def phi3_layer(config, _layer):
    width, inner, apart = config["hidden_size"], config["intermediate_size"], attention(config)
    rows = sum(apart[f"{name}_proj.weight"][0] for name in "qkv")
    return (
        linear("self_attn.qkv_proj", rows, width)
        | linear("self_attn.o_proj", *apart["o_proj.weight"])
        | linear("mlp.gate_up_proj", 2 * inner, width)
        | linear("mlp.down_proj", width, inner)
    )


def gpt_oss_layer(config, _layer):
    width, inner = config["hidden_size"], config["intermediate_size"]
    count = config["num_local_experts"]
    experts = {
        "gate_up_proj": (count, width, 2 * inner),
        "gate_up_proj_bias": (count, 2 * inner),
        "down_proj": (count, inner, width),
        "down_proj_bias": (count, width),
    }
    return (
        under("self_attn", attention(config) | {"sinks": (config["num_attention_heads"],)})
        | linear("mlp.router", count, width, has_bias=True)
        | under("mlp.experts", experts)
    )


def delta_net(config):
    width, n_heads = config["hidden_size"], config["linear_num_value_heads"]
    inner = n_heads * config["linear_value_head_dim"]
    channels = inner + 2 * config["linear_num_key_heads"] * config["linear_key_head_dim"]
    rows = {"qkv": channels, "z": inner, "b": n_heads, "a": n_heads}
    if config["model_type"] == "qwen3_next":
        rows = {"qkvz": channels + inner, "ba": 2 * n_heads}
    return (
        {f"in_proj_{name}.weight": (count, width) for name, count in rows.items()}
        | {"conv1d.weight": (channels, 1, config["linear_conv_kernel_dim"])}
        | dict.fromkeys(["dt_bias", "A_log"], (n_heads,))
        | norms(config["linear_value_head_dim"], "norm")
        | linear("out_proj", width, inner)
    )


def qwen_feed_forward(config, layer):
    width, count = config["hidden_size"], config.get("num_experts")
    if not count or layer in config.get("mlp_only_layers", []):
        return gated_mlp(config, "intermediate_size")
    return (
        linear("gate", count, width)
        | each_expert(count, gated_mlp(config, "moe_intermediate_size"))
        | under("shared_expert", gated_mlp(config, "shared_expert_intermediate_size"))
        | linear("shared_expert_gate", 1, width)
    )


def qwen_layer(config, layer):
    shapes = under("mlp", qwen_feed_forward(config, layer))
    if (layer + 1) % config["full_attention_interval"]:
        return shapes | under("linear_attn", delta_net(config))
    rows = 2 * config["num_attention_heads"] * config["head_dim"]
    queries = linear("q_proj", rows, config["hidden_size"], config.get("attention_bias"))
    return shapes | under("self_attn", normed_attention(config) | queries)


QWENS = ("qwen3_next", "qwen3_5_text", "qwen3_5_moe_text")
LAYERS = {"gemma3_text": gemma3_layer, "phi3": phi3_layer, "gpt_oss": gpt_oss_layer}
LAYERS |= dict.fromkeys(QWENS, qwen_layer)


def tensor_shapes(config):
    return hybrids.tensor_shapes(config, LAYERS.get(config["model_type"]))


# ---- Values ----


def is_stored_less_one(config, name):
    """True of the weight of a norm that multiplies by 1 + its weight."""
    is_norm = name.endswith("norm.weight") and "linear_attn" not in name
    return is_norm and config["model_type"] in ("gemma3_text", *QWENS)


def random_tensor(config, name, shape):
    """Some of gpt-oss's gates and values pass its limit, and its sinks take a good share."""
    ranges = {
        "sinks": (2, 1.5),
        "gate_up_proj": (0, 3 / config["hidden_size"] ** 0.5),
        "gate_up_proj_bias": (0, 2),
        "down_proj": (0, 0.1 / config["intermediate_size"] ** 0.5),
        "down_proj_bias": (0, 0.3),
    }
    if own := ranges.get(name.rsplit(".", 1)[1]):
        return generator(name).standard_normal(shape, np.float32) * own[1] + own[0]
    return hybrids.random_tensor(name, shape) - is_stored_less_one(config, name)


def random_tensors(config):
    shapes = tensor_shapes(config)
    return {name: random_tensor(config, name, shape) for name, shape in shapes.items()}


def write_random(folder, config):
    return write_model(folder, config, random_tensors(config))


def with_mxfp4_experts(config, tensors):
    """gpt-oss's config and tensors as released: random codes of about the experts' magnitude."""
    packed = dict(tensors)
    for name in (name for name in tensors if name.endswith("_proj")):
        count, columns, rows = tensors[name].shape
        usual = 127 + round(np.log2(packed.pop(name).std() / 4))
        groups, random = (count, rows, columns // 32), generator(name)
        packed[f"{name}_blocks"] = random.integers(256, size=(*groups, 16), dtype=np.uint8)
        packed[f"{name}_scales"] = random.integers(usual - 1, usual + 2, groups, np.uint8)
    return config | {"quantization_config": {"quant_method": "mxfp4"}}, packed
