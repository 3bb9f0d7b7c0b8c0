"""Tiny models of each family, as llama.cpp's converter writes them.

Most are 256 wide, so that some of their rows are whole blocks of every type and others are not.
"""

import json

import decoders
import embedders
import hybrids
import latents
import llama_cpp
import multimodal
import numpy as np
import oracle
import transformers
from checkpoints import edit_config, logits, read_config, write_model
from safetensors.numpy import load_file
from tokenizers import pre_tokenizers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

IDS = np.random.default_rng(1).integers(67, size=70).tolist()
WIDE = {"hidden_size": 256}
BIASES = {"attention_bias": True, "mlp_bias": True}
DENSE = WIDE | {"num_attention_heads": 8, "intermediate_size": 256}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = {"rope_type": "yarn", "factor": 4.0, "beta_fast": 3.0, "beta_slow": 0.1, "truncate": False}


def rope(scaling):
    return {"rope_parameters": scaling | {"rope_theta": 500.0}}


def stretched(scaling):
    return rope(scaling | {"original_max_position_embeddings": 64})


# transformers saves these.
SAVED = {
    "llama": DENSE | stretched(LLAMA3) | {"model_type": "llama", "tie_word_embeddings": True},
    "llama-biases": DENSE | BIASES | stretched(YARN) | {"model_type": "llama", "head_dim": 64},
    "mistral": DENSE | rope({"rope_type": "linear", "factor": 3.0}) | {"model_type": "mistral"},
    "qwen2": DENSE | {"model_type": "qwen2", "intermediate_size": 96},
    "qwen3": DENSE | {"model_type": "qwen3", "head_dim": 16, "tie_word_embeddings": True},
    "gpt2": {"model_type": "gpt2", "n_embd": 256, "n_head": 4, "n_ctx": 128, "n_positions": 128},
}
GRANITE = hybrids.GRANITE | WIDE | {"mamba_n_heads": 16, "mamba_d_head": 32, "vocab_size": 72}
NO_EXPERTS = {"num_local_experts": 0, "num_experts_per_tok": 0}
NO_MAMBA = {"layer_types": ["attention"] * 3, "position_embedding_type": "rope"}
NEMOTRON = hybrids.NEMOTRON | WIDE | {"hybrid_override_pattern": "ME*EM", "num_hidden_layers": 5}
NEMOTRON |= {"n_group": 4, "topk_group": 2, "vocab_size": 72}
EXPERT_KEYS = ("num_experts_per_tok", "n_routed_experts", "n_group", "topk_group")
NEMOTRON_DENSE = {key: value for key, value in NEMOTRON.items() if key not in EXPERT_KEYS}
# The converter doesn't write the period of Gemma's windows, which is 6 in every release.
GEMMA3 = decoders.GEMMA3 | WIDE | {"num_hidden_layers": 6, "sliding_window_pattern": 6}
# These are spelled as they are published.
PUBLISHED = {
    "mixtral": hybrids.MIXTRAL | WIDE,
    "qwen3_moe": hybrids.QWEN3_MOE | WIDE | {"moe_intermediate_size": 256},
    "granite": GRANITE,
    "granite-no-experts": GRANITE | NO_EXPERTS,
    "granite-no-mamba": GRANITE | NO_MAMBA,
    "granite-dense": GRANITE | NO_MAMBA | NO_EXPERTS,
    "nemotron": NEMOTRON,
    "nemotron-dense": NEMOTRON_DENSE | {"hybrid_override_pattern": "M-*-M"},
    "gemma3": GEMMA3 | {"final_logit_softcapping": 3.0},
    "phi4": decoders.PHI4 | WIDE | {"sliding_window": 33},
    "phi4-mini": decoders.PHI4_MINI,
    "gpt_oss": decoders.GPT_OSS | WIDE,
    "gpt_oss-mxfp4": decoders.GPT_OSS,
    "qwen3_next": decoders.QWEN3_NEXT | WIDE,
    "qwen3_5": decoders.QWEN3_5 | WIDE,
    "qwen3_5_moe": decoders.QWEN3_5_MOE | WIDE,
}
LATENT = {
    "deepseek_v3": latents.V3 | WIDE | latents.NO_MTP | {"n_shared_experts": 2},
    "deepseek_v3-one-query-matrix": latents.V3 | latents.NO_MTP | {"q_lora_rank": None},
    "deepseek_v32": latents.V32 | WIDE,
    "glm-5.2": latents.GLM52 | WIDE | {"index_share_for_mtp_iteration": False},
}
CONFIGS = SAVED | PUBLISHED | LATENT
MULTIMODAL = ["mistral3", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe"]
# Converted a second time, with the options that join matrices.
JOINED = {
    "llama-biases": ["--fuse-qkv"],
    "qwen3_moe": ["--fuse-qkv"],
    "qwen3_5_moe": ["--fuse-qkv", "--fuse-gate-up-exps"],
}


def write_checkpoint(folder, name):
    config = dict(CONFIGS[name])
    if name in SAVED:
        oracle.tiny_model(config.pop("model_type"), **config).save_pretrained(folder)
        return
    if name in LATENT:
        checkpoint = latents.Checkpoint(config)
        write_model(folder, config, {key: checkpoint.floats(key) for key in checkpoint.shapes})
    elif name.endswith("mxfp4"):
        write_model(folder, *decoders.with_mxfp4_experts(config, decoders.random_tensors(config)))
    else:
        decoders.write_random(folder, config)
    if "architectures" not in config:
        edit_config(folder, architectures=[MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[config["model_type"]]])
    if name == "gemma3":  # the converter cuts its table to so many rows
        counted = {"model": {"vocab": [""] * config["vocab_size"]}, "added_tokens": []}
        (folder / "tokenizer.json").write_text(json.dumps(counted))


def write_multimodal(folder, name):
    """The releases have their experts transposed."""
    multimodal.tiny_model(name).save_pretrained(folder, save_original_format=name == "mistral3")
    tensors = {
        key: values.swapaxes(1, 2).copy() if ".experts." in key else values
        for key, values in load_file(folder / "model.safetensors").items()
    }
    write_model(folder, read_config(folder), tensors)


def write_byte_tokenizer(folder, tokenizer_class, specials):
    tokens = [*specials, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    vocabulary = {token: id for id, token in enumerate([*tokens, "no", "ye", "yes"])}
    merges = [("n", "o"), ("y", "e"), ("ye", "s")]
    tokenizer = tokenizer_class(vocab=vocabulary, merges=merges)
    tokenizer.add_tokens(specials, special_tokens=True)
    tokenizer.save_pretrained(folder)


def write_pooling(root):
    """Returns their folders. The converter knows Qwen's reranker by its name."""
    folders = {
        "bert-mean": embedders.write_embedder(root / "bert-mean"),
        "bert-cls": embedders.write_embedder(root / "bert-cls", pooling="cls"),
        "bert-reranker": embedders.write_reranker(root / "bert-reranker"),
        "qwen3-last": embedders.write_embedder(root / "qwen3-last", "qwen3", "lasttoken"),
    }
    # The converter wants each family's own kind of tokenizer, with its special tokens named.
    for name in ("bert-mean", "bert-cls", "bert-reranker"):
        vocabulary = {token: id for id, token in enumerate(embedders.TOKENS)}
        transformers.BertTokenizer(vocab=vocabulary).save_pretrained(folders[name])
    qwen = transformers.Qwen2Tokenizer, ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
    roberta = transformers.RobertaTokenizer, ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]
    for name, auto_class, tokenizer in [
        ("qwen3-last", "AutoModel", qwen),
        ("qwen3-reranker", "AutoModelForCausalLM", qwen),
        ("roberta-reranker", "AutoModelForSequenceClassification", roberta),
    ]:
        folder = folders.setdefault(name, root / name)
        embedders.write_transformer(
            folder, name.split("-")[0], auto_class, vocab_size=264, num_labels=1
        )
        write_byte_tokenizer(folder, *tokenizer)
    return folders


def write_all(root):
    """Writes the folder NAME and the file NAME.gguf of each, and NAME-joined.gguf of some."""

    def job(name, *options, folder=None):
        outfile = root / f"{name}.gguf"
        return [folder or root / name, "--outtype=f32", f"--outfile={outfile}", *options]

    jobs = [job(name, folder=folder) for name, folder in write_pooling(root).items()]
    for name in MULTIMODAL:
        write_multimodal(root / name, name)
        jobs.append(job(name))
    for name, config in CONFIGS.items():
        write_checkpoint(root / name, name)
        options = ["--no-mtp"] * (config["model_type"] in decoders.QWENS)
        jobs.append(job(name, *options))
        if name in JOINED:
            jobs.append(job(f"{name}-joined", *options, *JOINED[name], folder=root / name))
    # Or transformers would fill in its keys for experts, and the converter believe them.
    edit_config(root / "nemotron-dense", without=["model_type"])
    llama_cpp.convert(jobs)
    edit_config(root / "nemotron-dense", model_type="nemotron_h")
    return root


def assert_values_kept(path, model, ids=IDS):
    """Returns ref's logits, which must be those of `model` as the gguf package dequantises it. A
    shared expert of another type than the routed ones is added at another place in the sum."""
    expected = logits(model.dequantised().write(path.with_name("floats.gguf")), ids)
    has_shared = any("shexp" in name for name in model.tensors)
    assert np.isfinite(expected).all()
    np.testing.assert_allclose(logits(path, ids), expected, rtol=0, atol=1e-4 * has_shared)
    return expected
