"""Reads, writes and rewrites GGUF files with the gguf package."""

import functools
import zlib
from dataclasses import dataclass, replace

import gguf
import numpy as np
from checkpoints import read_config
from gguf import GGMLQuantizationType as Type
from gguf import GGUFValueType as ValueType
from safetensors.numpy import load_file

FLOATS = [Type.F32, Type.F16, Type.BF16]
BLOCKS = [Type[name] for name in "Q8_0 Q4_0 Q4_1 Q5_0 Q5_1 Q2_K Q3_K Q4_K Q5_K Q6_K".split()]
BLOCKS += [Type.IQ4_NL, Type.IQ4_XS, Type.MXFP4]


@dataclass
class Tensor:
    data: np.ndarray  # float32, or the bytes of each row
    kind: Type = Type.F32

    def floats(self):
        return gguf.dequantize(self.data, self.kind)


@dataclass
class Model:
    keys: dict
    tensors: dict

    def changed(self, keys=None, tensors=None):
        """None removes a key or a tensor."""

        def merged(old, new):
            return {name: value for name, value in (old | (new or {})).items() if value is not None}

        return Model(merged(self.keys, keys), merged(self.tensors, tensors))

    def dequantised(self):
        tensors = {name: Tensor(tensor.floats()) for name, tensor in self.tensors.items()}
        return replace(self, tensors=tensors)

    def write(self, path, **options):
        """The options are GGUFWriter's. Returns the path, or the first part's."""
        writer = gguf.GGUFWriter(path, "", **options)
        writer.kv_data[0].clear()
        writer.data_alignment = self.keys.get("general.alignment", writer.data_alignment)
        for key, value in self.keys.items():
            writer.add_key_value(key, value, ValueType.get_type(value))
        for name, tensor in self.tensors.items():
            writer.add_tensor(name, tensor.data, raw_dtype=tensor.kind)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return writer.format_shard_names(path)[0]


def read(path):
    reader = gguf.GGUFReader(path)
    keys = {key: field.contents() for key, field in reader.fields.items() if key[:5] != "GGUF."}
    return Model(keys, {t.name: Tensor(np.array(t.data), t.tensor_type) for t in reader.tensors})


def llama(folder):
    """A Llama checkpoint of float32, without its tokenizer."""
    config, stored = read_config(folder), load_file(folder / "model.safetensors")
    head_size = config["hidden_size"] // config["num_attention_heads"]
    keys = {
        "general.architecture": "llama",
        "llama.block_count": config["num_hidden_layers"],
        "llama.context_length": config.get("max_position_embeddings", 2048),
        "llama.embedding_length": config["hidden_size"],
        "llama.feed_forward_length": config["intermediate_size"],
        "llama.attention.head_count": config["num_attention_heads"],
        "llama.attention.head_count_kv": config["num_key_value_heads"],
        "llama.attention.layer_norm_rms_epsilon": 1e-6,
    }
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    tensors = {}
    for name, values in stored.items():
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            halves = values.reshape(-1, 2, head_size // 2, values.shape[1])
            values = halves.swapaxes(1, 2).reshape(values.shape)
        tensors[names.get_name(name, try_suffixes=[".weight"])] = Tensor(values)
    return Model(keys, tensors)


# ---- Random blocks ----


@functools.cache
def usable_blocks(kind):
    """Blocks of random bytes whose weights are of the size that a width of 256 wants."""
    n_bytes = gguf.GGML_QUANT_SIZES[kind][1]
    blocks = np.random.default_rng(kind.value).integers(256, size=(8000, n_bytes), dtype=np.uint8)
    with np.errstate(all="ignore"):
        sizes = np.sqrt(np.square(gguf.dequantize(blocks, kind)).mean(axis=1))
    return blocks[(sizes > 0.02) & (sizes < 0.1)]


def random_blocks(name, shape, kind):
    blocks, n_weights = usable_blocks(kind), gguf.GGML_QUANT_SIZES[kind][0]
    random = np.random.default_rng(zlib.crc32(name.encode()))
    chosen = random.integers(len(blocks), size=(*shape[:-1], shape[-1] // n_weights))
    return Tensor(blocks[chosen].reshape(*shape[:-1], -1), kind)


def retyped(model, choose):
    """Each matrix that llama-quantize could quantise gets the first type that fits its rows, of
    those that `choose(name)` lists. Floats are rounded, and blocks are random."""
    kept = ("norm", ".bias", "ssm_conv1d", "ssm_a", "ssm_d", "ffn_gate_inp", "position_embd")
    tensors = {}
    for name, tensor in model.tensors.items():
        values = tensor.floats()
        if values.ndim == 1 or any(f"{part}." in f"{name}." for part in kept):
            continue
        fitting = (k for k in choose(name) if values.shape[-1] % gguf.GGML_QUANT_SIZES[k][0] == 0)
        kind = next(fitting, Type.F16)
        if kind in FLOATS:
            tensors[name] = Tensor(gguf.quantize(values, kind), kind)
        else:
            tensors[name] = random_blocks(name, values.shape, kind)
    return model.changed(tensors=tensors)
