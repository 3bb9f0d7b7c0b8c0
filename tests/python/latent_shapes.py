"""Holds a back end to transformers on random models with latent attention, drafts included.

As a program it takes tiny models of each family, and two layers and the MTP layer of GLM-5.2 at
their real sizes but with 12 experts. The two steps are those of real_shapes.py:

    python tests/python/latent_shapes.py record DIR [NAME ...]          # with transformers
    python tests/python/latent_shapes.py check DIR DEVICE [NAME ...]

Rounding could decide an indexer's near-tie either way, so these models have none. As with their
routers, columns of the residual that only the embedding writes decide. They put a token's key in
class A, in class B or in neither, differently in each layer, and make its query seek one class and
shun the other. All other keys score exactly 0, and the earliest of them fill up the choice.
"""

import sys
import tempfile
from pathlib import Path

import accuracy
import numpy as np
import real_shapes
from hybrids import generator
from latents import GLM52, V3, V32, Checkpoint, drafted_logits

N_DECODED, SPAN, DRAFTS = 40, 5, 4
GLM_REAL = GLM52 | {
    "vocab_size": 512,
    "hidden_size": 6144,
    "intermediate_size": 12288,
    "num_hidden_layers": 2,
    "indexer_types": ["full", "shared"],
    "num_attention_heads": 64,
    "num_key_value_heads": 64,
    "q_lora_rank": 2048,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 192,
    "qk_rope_head_dim": 64,
    "v_head_dim": 256,
    "index_n_heads": 32,
    "index_head_dim": 128,
    "index_topk": 2048,
    "max_position_embeddings": 4096,
    "rope_parameters": {"rope_type": "default", "rope_theta": 8e6},
    "rms_norm_eps": 1e-5,
    "n_routed_experts": 12,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 2048,
    "routed_scaling_factor": 2.5,
}
# A config, a format and the prompt's length.
TINY = {
    "v3-bf16": (V3, "bf16", 140),
    "v3-4bit": (V3, "4bit", 140),
    "v32-fp8": (V32, "fp8", 140),
    "glm-bf16": (GLM52, "bf16", 140),
    "glm-4bit-heads": (GLM52, "4bit-heads", 140),
}
MODELS = TINY | {f"glm-real-{form}": (GLM_REAL, form, 2700) for form in ("4bit-heads", "fp8")}

# Of a token's id modulo PERIOD, 2s and 2s + 1 are the classes A and B in layers of set s.
PERIOD, N_SETS = 16, 3


class ClearCheckpoint(Checkpoint):
    def __init__(self, config, form):
        super().__init__(config, form)
        experts = real_shapes.expert_columns(config)
        own = np.setdiff1d(np.arange(config["hidden_size"]), experts)[: 2 + 2 * N_SETS]
        self.constant, self.sought, self.classes = own[0], own[1], own[2:]
        self.columns = np.concatenate([own, experts])

    def text(self, size):
        """It starts with enough keys of no class for every row's choice."""
        ids = np.random.default_rng(0).integers(self.config["vocab_size"], size=size)
        start = ids[: self.config.get("index_topk", 0) + 1]
        start[start % PERIOD < 2 * N_SETS] = 2 * N_SETS
        return ids

    def values(self, name):
        values = real_shapes.tensor_values(self.config, name, self.shapes[name])
        module = name.split(".")[-2]
        if module == "embed_tokens":
            remainders = np.arange(len(values))[:, None] % PERIOD
            values[:, self.classes] = np.where(remainders == np.arange(2 * N_SETS), 2, -2)
            values[:, self.sought] = generator(name).choice([-2, 2], len(values))
            values[:, self.constant] = 2
        elif module in real_shapes.RESIDUAL_WRITERS:
            values[self.columns] = 0
        elif module == "eh_proj":
            values[self.columns] = 0
            values[self.columns, self.columns] = 1
        elif module in ("input_layernorm", "enorm"):
            values[self.columns] = 1
        elif ".self_attn." in name:
            self.decide_the_index(module, int(name.split(".")[2]), values)
        return values

    def decide_the_index(self, module, layer, values):
        """A key's last two elements have its classes. Even heads look for A and odd ones for B."""
        if module == "q_a_proj":
            values[0] = 0
            values[0, self.constant] = 1
        elif module == "q_a_layernorm":
            values[0] = 1
        elif module == "wq_b":
            heads = values.reshape(self.config["index_n_heads"], -1, values.shape[-1])
            heads[:, -2:] = 0
            heads[::2, -2, 0] = heads[1::2, -1, 0] = 100
        elif module == "wk":
            values[-2:] = 0
            values[[-2, -1], self.classes.reshape(N_SETS, 2)[layer % N_SETS]] = 8
        elif module == "k_norm":
            values[-2:] = values.mean().round()  # 1 in its weight, and 0 in its bias
        elif module == "weights_proj":
            values[:] = 0
            values[::2, self.sought], values[1::2, self.sought] = 1, -1


def record(config, form, n_prompt):
    """Tokens, transformers' log-probabilities in accuracy.STEP, and the weights' checksum."""
    from latent_oracle import Reference

    def steps(logprobs):
        return (logprobs / accuracy.STEP).round().clip(0, 65535).astype(np.uint16)

    checkpoint = ClearCheckpoint(config, form)
    ids = checkpoint.text(n_prompt + N_DECODED + DRAFTS)
    reference = Reference(checkpoint, ids.tolist(), clear=True)
    return {
        "ids": ids,
        "steps": steps(reference.logprobs[:-DRAFTS]),
        "draft_steps": steps(np.concatenate(reference.drafts(n_prompt, SPAN, DRAFTS))),
        "checksum": sum(checkpoint.checksums.values()),
    }


def divergences(folder, recorded, device):
    """The divergences of the prompt's rows, of the decoded ones and of the drafts."""
    ids = recorded["ids"].tolist()
    n_prompt = len(ids) - N_DECODED - DRAFTS
    target, drafts = drafted_logits(folder, ids, n_prompt, SPAN, DRAFTS, device=device)
    rows = accuracy.divergences(recorded["steps"], target)
    drafted = accuracy.divergences(recorded["draft_steps"], np.concatenate(drafts))
    return {"prompt": rows[:n_prompt], "decoded": rows[n_prompt:], "drafted": drafted}


def record_named(name):
    return record(*MODELS[name])


def check(name, recorded, device):
    checkpoint = ClearCheckpoint(*MODELS[name][:2])
    with tempfile.TemporaryDirectory() as folder:
        checkpoint.write(Path(folder))
        real_shapes.require_same_weights(name, recorded, sum(checkpoint.checksums.values()))
        return divergences(Path(folder), recorded, device)


if __name__ == "__main__":
    real_shapes.main(sys.argv[1:], __doc__, MODELS, record_named, check)
