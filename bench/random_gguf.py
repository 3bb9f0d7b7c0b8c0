"""Writes a GGUF file of a config's shape, with random weights."""

import argparse
from dataclasses import dataclass, fields
from math import prod
from pathlib import Path

import gguf
import numpy as np
from common import read_json, run_script
from random_blocks import MIXES, choose_type, random_matrix
from random_tokenizer import SPECIAL, TEMPLATE, Vocabulary, random_vocabulary


@dataclass(frozen=True)
class Shape:
    """A config's keys. All are required, so that neither engine fills in a default of its own."""

    model_type: str
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int
    max_position_embeddings: int
    rms_norm_eps: float
    tie_word_embeddings: bool


@dataclass(frozen=True)
class DenseShape(Shape):
    rope_theta: float


@dataclass(frozen=True)
class GraniteShape(Shape):
    layer_types: list[str]
    position_embedding_type: str
    mamba_n_heads: int
    mamba_d_head: int
    mamba_n_groups: int
    mamba_d_state: int
    mamba_d_conv: int
    num_local_experts: int
    num_experts_per_tok: int
    shared_intermediate_size: int
    embedding_multiplier: float
    attention_multiplier: float
    residual_multiplier: float
    logits_scaling: float


@dataclass(frozen=True)
class Floats:
    """A float32 tensor whose values lie evenly within `spread` of `centre`."""

    size: tuple[int, ...]
    centre: float = 1
    spread: float = 0


# A bare size is that of quantised matrices: ([experts,] outputs, inputs).
Tensors = dict[str, Floats | tuple[int, ...]]

# By model_type: llama.cpp's architecture, and the keys.
FAMILIES: dict[str, tuple[str, type[Shape]]] = {
    "llama": ("llama", DenseShape),
    "qwen3": ("qwen3", DenseShape),
    "granitemoehybrid": ("granitehybrid", GraniteShape),
}


def read_shape(path: Path) -> Shape:
    config = read_json(path)
    try:
        if config["model_type"] not in FAMILIES:
            raise ValueError(f"model_type must be one of {', '.join(FAMILIES)}")
        _, kind = FAMILIES[config["model_type"]]
        shape = kind(**{key.name: config[key.name] for key in fields(kind)})
    except KeyError as key:
        raise ValueError(f"{path} has no {key}") from None
    except (TypeError, ValueError) as error:
        raise ValueError(f"{path} is not a config to compare: {error}") from None
    if isinstance(shape, GraniteShape) and shape.position_embedding_type != "nope":
        raise ValueError(f'{path}: position_embedding_type must be "nope"')
    return shape


def attention_tensors(shape: Shape) -> Tensors:
    width = shape.hidden_size
    queries = shape.num_attention_heads * shape.head_dim
    keys = shape.num_key_value_heads * shape.head_dim
    tensors: Tensors = {
        "attn_q.weight": (queries, width),
        "attn_k.weight": (keys, width),
        "attn_v.weight": (keys, width),
        "attn_output.weight": (width, queries),
    }
    if shape.model_type == "qwen3":
        tensors |= {f"attn_{name}_norm.weight": Floats((shape.head_dim,)) for name in "qk"}
    return tensors


def mamba_tensors(shape: GraniteShape) -> Tensors:
    heads, groups = shape.mamba_n_heads, shape.mamba_n_groups
    inner = heads * shape.mamba_d_head
    channels = inner + 2 * groups * shape.mamba_d_state
    return {
        "ssm_in.weight": (inner + channels + heads, shape.hidden_size),
        "ssm_conv1d.weight": Floats((channels, shape.mamba_d_conv), 0, 0.8),
        "ssm_conv1d.bias": Floats((channels,), 0, 0.4),
        "ssm_dt.bias": Floats((heads,), -3.5, 2),
        "ssm_a": Floats((heads, 1), -1.5, 1.1),
        "ssm_d": Floats((heads, 1), 1, 0.4),
        "ssm_norm.weight": Floats((groups, inner // groups)),
        "ssm_out.weight": (shape.hidden_size, inner),
    }


def mlp_tensors(width: int, inner: int, suffix: str = "", stack: tuple[int, ...] = ()) -> Tensors:
    return {
        f"ffn_gate{suffix}.weight": (*stack, inner, width),
        f"ffn_up{suffix}.weight": (*stack, inner, width),
        f"ffn_down{suffix}.weight": (*stack, width, inner),
    }


def layer_tensors(shape: Shape, index: int) -> Tensors:
    width, inner = shape.hidden_size, shape.intermediate_size
    tensors: Tensors = {"attn_norm.weight": Floats((width,)), "ffn_norm.weight": Floats((width,))}
    if not isinstance(shape, GraniteShape):
        return tensors | attention_tensors(shape) | mlp_tensors(width, inner)
    is_mamba = shape.layer_types[index] == "mamba"
    tensors |= mamba_tensors(shape) if is_mamba else attention_tensors(shape)
    # llama.cpp's converter and quantiser leave a router in float32.
    tensors["ffn_gate_inp.weight"] = Floats((shape.num_local_experts, width), 0, (3 / width) ** 0.5)
    tensors |= mlp_tensors(width, inner, "_exps", (shape.num_local_experts,))
    return tensors | mlp_tensors(width, shape.shared_intermediate_size, "_shexp")


def list_tensors(shape: Shape) -> Tensors:
    tensors: Tensors = {"token_embd.weight": (shape.vocab_size, shape.hidden_size)}
    for index in range(shape.num_hidden_layers):
        layer = layer_tensors(shape, index)
        tensors |= {f"blk.{index}.{name}": tensor for name, tensor in layer.items()}
    tensors["output_norm.weight"] = Floats((shape.hidden_size,))
    if not shape.tie_word_embeddings:
        tensors["output.weight"] = (shape.vocab_size, shape.hidden_size)
    return tensors


def describe_granite(writer: gguf.GGUFWriter, shape: GraniteShape) -> None:
    heads = shape.num_key_value_heads
    writer.add_head_count_kv([0 if kind == "mamba" else heads for kind in shape.layer_types])
    writer.add_rope_scaling_finetuned(False)  # this architecture's switch for rope
    writer.add_ssm_time_step_rank(shape.mamba_n_heads)
    writer.add_ssm_inner_size(shape.mamba_n_heads * shape.mamba_d_head)
    writer.add_ssm_group_count(shape.mamba_n_groups)
    writer.add_ssm_state_size(shape.mamba_d_state)
    writer.add_ssm_conv_kernel(shape.mamba_d_conv)
    writer.add_expert_count(shape.num_local_experts)
    writer.add_expert_used_count(shape.num_experts_per_tok)
    writer.add_expert_shared_feed_forward_length(shape.shared_intermediate_size)
    writer.add_embedding_scale(shape.embedding_multiplier)
    writer.add_attention_scale(shape.attention_multiplier)
    writer.add_residual_scale(shape.residual_multiplier)
    writer.add_logit_scale(shape.logits_scaling)


def describe(writer: gguf.GGUFWriter, shape: Shape) -> None:
    writer.add_vocab_size(shape.vocab_size)
    writer.add_embedding_length(shape.hidden_size)
    writer.add_feed_forward_length(shape.intermediate_size)
    writer.add_block_count(shape.num_hidden_layers)
    writer.add_head_count(shape.num_attention_heads)
    writer.add_key_length(shape.head_dim)
    writer.add_value_length(shape.head_dim)
    writer.add_context_length(shape.max_position_embeddings)
    writer.add_layer_norm_rms_eps(shape.rms_norm_eps)
    if isinstance(shape, GraniteShape):
        describe_granite(writer, shape)
    if isinstance(shape, DenseShape):
        writer.add_head_count_kv(shape.num_key_value_heads)
        writer.add_rope_freq_base(shape.rope_theta)


def describe_tokenizer(writer: gguf.GGUFWriter, vocabulary: Vocabulary) -> None:
    tokens = vocabulary.tokens
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("qwen2")
    writer.add_token_list(tokens + SPECIAL)
    writer.add_token_types(
        [gguf.TokenType.NORMAL] * len(tokens) + [gguf.TokenType.CONTROL] * len(SPECIAL)
    )
    writer.add_token_merges(vocabulary.merges)
    writer.add_eos_token_id(len(tokens) + len(SPECIAL) - 1)
    writer.add_add_bos_token(False)
    writer.add_chat_template(TEMPLATE)


def write_model(
    shape: Shape, path: Path, vocabulary: Vocabulary | None = None, mix: str | None = None
) -> None:
    """Holds one tensor in memory at a time. Without a mix, every matrix is Q4_0."""
    tensors = list_tensors(shape)
    head = "token_embd.weight" if shape.tie_word_embeddings else "output.weight"
    types = {
        name: choose_type(mix, name, name == head, shape.num_hidden_layers) for name in tensors
    }
    architecture, _ = FAMILIES[shape.model_type]
    writer = gguf.GGUFWriter(path, architecture)
    writer.add_file_type(gguf.LlamaFileType[f"MOSTLY_{mix or 'Q4_0'}"])
    describe(writer, shape)
    if vocabulary:
        describe_tokenizer(writer, vocabulary)
    else:
        writer.add_tokenizer_model("none")
    for name, tensor in tensors.items():
        if isinstance(tensor, Floats):
            writer.add_tensor_info(name, tensor.size, np.dtype(np.float32), 4 * prod(tensor.size))
        else:
            stored = gguf.quant_shape_to_byte_shape(tensor, types[name])
            writer.add_tensor_info(name, stored, np.dtype(np.uint8), prod(stored), types[name])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    generator = np.random.default_rng(0)
    for name, tensor in tensors.items():
        if isinstance(tensor, Floats):
            values = tensor.centre + tensor.spread * generator.uniform(-1, 1, tensor.size)
            writer.write_tensor_data(values.astype(np.float32))
        else:
            rows = prod(tensor[:-1])
            writer.write_tensor_data(random_matrix(types[name], rows, tensor[-1], generator))
    writer.close()


def write_usable_model(config: Path, path: Path, mix: str) -> None:
    """With a made-up tokenizer, so that every command takes it."""
    shape = read_shape(config)
    write_model(shape, path, random_vocabulary(shape.vocab_size), mix)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config", type=Path)
    parser.add_argument("mix", choices=MIXES)
    parser.add_argument("output", type=Path)
    options = parser.parse_args()
    write_usable_model(options.config, options.output, options.mix)


if __name__ == "__main__":
    run_script(main)
