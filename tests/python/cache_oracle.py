"""transformers with its keys and values rounded as llama.cpp's q8_0 rounds them."""

import torch
import transformers
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask


def rounded(heads, cache_type):
    """`heads` is [batch, heads, positions, head size]. Float16's own rounding is left out."""
    if cache_type == "f16":
        return heads
    groups = []
    for group in heads.split(32, dim=-1):
        step = group.abs().amax(dim=-1, keepdim=True) / 127
        groups.append((group / step).nan_to_num().round() * step.half().float())
    return torch.cat(groups, dim=-1)


def round_cache(model, key_type, value_type):
    """From now on the model attends to rounded keys, after their norm and rope, and values."""

    def attend(module, queries, keys, values, *more, **options):
        keys, values = rounded(keys, key_type), rounded(values, value_type)
        return sdpa_attention_forward(module, queries, keys, values, *more, **options)

    name = f"cache_{key_type}_{value_type}"
    transformers.AttentionInterface.register(name, attend)
    transformers.AttentionMaskInterface.register(name, sdpa_mask)
    model.set_attn_implementation(name)
    return model
