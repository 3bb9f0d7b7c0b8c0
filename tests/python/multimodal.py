"""Tiny multimodal models of transformers, with a random text part of each family that has one."""

import copy

import decoders
import hybrids
import torch
import transformers

TOWER = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
TOWER |= {"image_size": 8, "patch_size": 4}
QWEN_TOWER = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1, "patch_size": 2}
QWEN_TOWER |= {"out_hidden_size": 64, "num_position_embeddings": 4, "deepstack_visual_indexes": [0]}
PLAIN = decoders.COMMON | {"head_dim": 16}
SECTIONS = {"rope_scaling": {"rope_type": "default", "mrope_section": [2, 3, 3]}}

# By model_type: the text part's config and the tower's.
PARTS = {
    "gemma3": (decoders.GEMMA3, TOWER),
    "mistral3": (PLAIN | {"model_type": "mistral", "sliding_window": None}, TOWER),
    "llava": (PLAIN | {"model_type": "llama"}, TOWER),
    "idefics3": (PLAIN | {"model_type": "llama"}, TOWER),
    "qwen2_vl": (PLAIN | SECTIONS, QWEN_TOWER | {"embed_dim": 8}),
    "qwen2_5_vl": (PLAIN | SECTIONS, QWEN_TOWER),
    "qwen3_vl": (PLAIN | SECTIONS | {"tie_word_embeddings": True}, QWEN_TOWER),
    "qwen3_vl_moe": (hybrids.QWEN3_MOE | PLAIN | SECTIONS, QWEN_TOWER),
    "qwen3_5": (decoders.QWEN3_5 | {"tie_word_embeddings": True}, QWEN_TOWER),
    "qwen3_5_moe": (decoders.QWEN3_5_MOE, QWEN_TOWER),
}


def tiny_model(model_type):
    text, tower = PARTS[model_type]
    own_type = ["model_type"] * model_type.startswith("qwen")
    text = {key: value for key, value in text.items() if key not in ["architectures", *own_type]}
    config = transformers.AutoConfig.for_model(
        model_type,
        text_config=copy.deepcopy(text),
        vision_config=dict(tower),
        tie_word_embeddings=text["tie_word_embeddings"],
    )
    model = transformers.AutoModelForImageTextToText.from_config(
        config, attn_implementation="eager", experts_implementation="eager"
    )
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            parameter.copy_(torch.from_numpy(hybrids.random_tensor(name, parameter.shape)))
    return model.eval()
