"""Writes llama.cpp's side of the comparison: a config's shape with random Q4_0 weights."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray
from random_tokenizer import SPECIAL, TEMPLATE, Vocabulary

FAMILIES = ("llama", "qwen3")
BLOCK_WEIGHTS = 32
BLOCK = np.dtype([("scale", "<f2"), ("codes", "u1", BLOCK_WEIGHTS // 2)])
CODE_DEVIATION = 4.64  # root mean square of the codes, which run from -8 to 7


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
    rope_theta: float
    rms_norm_eps: float
    tie_word_embeddings: bool


def read_shape(path: Path) -> Shape:
    try:
        config = json.loads(path.read_bytes())
        shape = Shape(**{key: config[key] for key in Shape.__annotations__})
    except KeyError as key:
        raise ValueError(f"{path} has no {key}") from None
    except (TypeError, ValueError) as error:
        raise ValueError(f"{path} is not a config: {error}") from None
    if shape.model_type not in FAMILIES:
        raise ValueError(f"{path}: model_type must be {' or '.join(FAMILIES)}")
    return shape


def list_tensors(shape: Shape) -> dict[str, tuple[int, ...]]:
    """Matrices are (outputs, inputs); the others are norm weights."""
    width, inner = shape.hidden_size, shape.intermediate_size
    queries = shape.num_attention_heads * shape.head_dim
    keys = shape.num_key_value_heads * shape.head_dim
    layer: dict[str, tuple[int, ...]] = {
        "attn_norm": (width,),
        "attn_q": (queries, width),
        "attn_k": (keys, width),
        "attn_v": (keys, width),
        "attn_output": (width, queries),
        "ffn_norm": (width,),
        "ffn_gate": (inner, width),
        "ffn_up": (inner, width),
        "ffn_down": (width, inner),
    }
    if shape.model_type == "qwen3":
        layer |= {"attn_q_norm": (shape.head_dim,), "attn_k_norm": (shape.head_dim,)}
    tensors: dict[str, tuple[int, ...]] = {"token_embd": (shape.vocab_size, width)}
    for index in range(shape.num_hidden_layers):
        tensors |= {f"blk.{index}.{name}": size for name, size in layer.items()}
    tensors["output_norm"] = (width,)
    if not shape.tie_word_embeddings:
        tensors["output"] = (shape.vocab_size, width)
    return {f"{name}.weight": size for name, size in tensors.items()}


def random_matrix(rows: int, columns: int, generator: np.random.Generator) -> NDArray[Any]:
    """Blocks whose weights have a mean of 0 and a deviation of 1 / sqrt(columns)."""
    count = rows * columns // BLOCK_WEIGHTS
    data = generator.integers(256, size=count * BLOCK.itemsize, dtype=np.uint8)
    scale = 1 / (CODE_DEVIATION * columns**0.5)
    data.view(BLOCK)["scale"] = generator.choice(np.array([-scale, scale], np.float16), count)
    return data


def describe(writer: gguf.GGUFWriter, shape: Shape) -> None:
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q4_0)
    writer.add_vocab_size(shape.vocab_size)
    writer.add_embedding_length(shape.hidden_size)
    writer.add_feed_forward_length(shape.intermediate_size)
    writer.add_block_count(shape.num_hidden_layers)
    writer.add_head_count(shape.num_attention_heads)
    writer.add_head_count_kv(shape.num_key_value_heads)
    writer.add_key_length(shape.head_dim)
    writer.add_value_length(shape.head_dim)
    writer.add_context_length(shape.max_position_embeddings)
    writer.add_rope_freq_base(shape.rope_theta)
    writer.add_layer_norm_rms_eps(shape.rms_norm_eps)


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


def write_model(shape: Shape, path: Path, vocabulary: Vocabulary | None = None) -> None:
    """Holds one tensor in memory at a time."""
    tensors = list_tensors(shape)
    writer = gguf.GGUFWriter(path, shape.model_type)
    describe(writer, shape)
    if vocabulary:
        describe_tokenizer(writer, vocabulary)
    else:
        writer.add_tokenizer_model("none")
    for name, size in tensors.items():
        if len(size) == 1:
            writer.add_tensor_info(name, size, np.dtype(np.float32), 4 * size[0])
        else:
            stored = (size[0], size[1] // BLOCK_WEIGHTS * BLOCK.itemsize)
            kind = gguf.GGMLQuantizationType.Q4_0
            writer.add_tensor_info(name, stored, np.dtype(np.uint8), stored[0] * stored[1], kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    generator = np.random.default_rng(0)
    for size in tensors.values():
        if len(size) == 1:
            writer.write_tensor_data(np.ones(size, np.float32))
        else:
            writer.write_tensor_data(random_matrix(size[0], size[1], generator))
    writer.close()
