"""Random matrices in GGUF's types, and which type llama-quantize gives each tensor."""

from functools import cache

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type
from numpy.typing import NDArray

# By the name of a mix, the type of most of its matrices.
MIXES = {
    "Q4_0": Type.Q4_0,
    "Q4_K_M": Type.Q4_K,
    "Q5_K_M": Type.Q5_K,
    "Q6_K": Type.Q6_K,
    "Q8_0": Type.Q8_0,
}
# A block's float16 fields: each one's byte offset, and its value for a scale of 1.
HALF_FIELDS: dict[Type, dict[int, float]] = {
    Type.Q4_0: {0: 1},
    Type.Q8_0: {0: 1},
    Type.Q4_K: {0: 1, 2: 7.5},
    Type.Q5_K: {0: 1, 2: 15.5},
    Type.Q6_K: {208: 1},
}


def choose_type(mix: str | None, name: str, is_head: bool, n_layers: int) -> Type:
    """A mix has more bits in its head, and a _K_M mix in two matrices of half of the layers."""
    if mix is None or mix == "Q8_0":
        return MIXES[mix or "Q4_0"]
    if mix.endswith("_K_M") and (".attn_v." in name or ".ffn_down" in name):
        layer, eighth = int(name.split(".")[1]), n_layers // 8
        if layer < eighth or layer >= 7 * n_layers // 8 or (layer - eighth) % 3 == 2:
            return Type.Q6_K
    return Type.Q6_K if is_head else MIXES[mix]


def random_blocks(
    kind: Type, count: int, scale: float, generator: np.random.Generator
) -> NDArray[np.uint8]:
    _, size = gguf.GGML_QUANT_SIZES[kind]
    words = generator.bit_generator.random_raw(-(-count * size // 8))
    blocks = words.view(np.uint8)[: count * size].reshape(count, size)
    scales = generator.choice([-scale, scale], count)
    for offset, value in HALF_FIELDS[kind].items():
        blocks.view(np.float16)[:, offset // 2] = scales * value
    return blocks


@cache
def unit_deviation(kind: Type) -> float:
    return float(
        gguf.dequantize(random_blocks(kind, 1024, 1, np.random.default_rng(0)), kind).std()
    )


def random_matrix(
    kind: Type, rows: int, columns: int, generator: np.random.Generator
) -> NDArray[np.uint8]:
    """Blocks whose weights have a mean of 0 and a deviation of 1 / sqrt(columns)."""
    block_weights, _ = gguf.GGML_QUANT_SIZES[kind]
    scale = 1 / (unit_deviation(kind) * columns**0.5)
    return random_blocks(kind, rows * columns // block_weights, scale, generator)
