"""transformers in float32, as the oracle for logits."""

import numpy as np
import torch
import transformers
from checkpoints import read_config
from safetensors.torch import load_file

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()

DECODER = {
    "vocab_size": 67,
    "hidden_size": 72,
    "intermediate_size": 100,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "rms_norm_eps": 1e-2,
}
GPT2 = {"vocab_size": 67, "n_embd": 60, "n_layer": 2, "n_head": 3, "layer_norm_epsilon": 1e-2}
NO_SPECIAL_TOKENS = {"bos_token_id": None, "eos_token_id": None, "pad_token_id": None}


def from_config(family, **options):
    config = transformers.AutoConfig.for_model(family, **options)
    return transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()


def tiny_model(family, **options):
    """Every parameter is random, and large enough that each part of the model matters."""
    model = from_config(
        family, **(GPT2 if family == "gpt2" else DECODER) | NO_SPECIAL_TOKENS | options
    )
    random = torch.Generator().manual_seed(0)
    for name, parameter in model.named_parameters():
        noise = torch.randn(parameter.shape, generator=random)
        if parameter.dim() == 2:
            parameter.data = noise * 1.2 / model.config.hidden_size**0.5
        else:
            parameter.data = noise * 0.3 + name.endswith("weight")
    return model


def load(folder):
    """The folder must hold every tensor of the model, and no other."""
    model, outcome = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, experts_implementation="eager", output_loading_info=True
    )
    assert not any(outcome.values()), outcome
    # For Nemotron, transformers' scan takes time_step_min as a floor, which its own one-token step
    # and mlx-lm don't: that key only describes how training starts.
    for module in model.modules():
        if hasattr(module, "time_step_limit"):
            module.time_step_limit = model.config.time_step_limit
    return model.eval()


def logprobs(model, ids):
    with torch.no_grad():
        return model(torch.tensor([ids]), use_cache=False).logits[0].log_softmax(-1).numpy()


def refuse_near_ties(model):
    """From now on, fails where noise of 3% of a router's input would change its choice."""

    def choice(result):
        return next(part for part in result if not part.is_floating_point()).sort().values

    def check(router, inputs, result):
        noise = torch.randn(inputs[0].shape, generator=random) * inputs[0].std() * 0.03
        assert torch.equal(choice(result), choice(router.forward(inputs[0] + noise)))

    random = torch.Generator().manual_seed(0)
    for module in model.modules():
        if type(module).__name__.endswith("Router"):
            module.register_forward_hook(check)


def decoded_logprobs(model, ids, n_prompt):
    """The same through transformers' cache: a prompt, and then one token at a time."""
    rows, cache = [], None
    with torch.no_grad():
        for piece in [ids[:n_prompt], *([token] for token in ids[n_prompt:])]:
            result = model(torch.tensor([piece]), past_key_values=cache, use_cache=True)
            rows.append(result.logits[0].log_softmax(-1))
            cache = result.past_key_values
    return torch.cat(rows).numpy()


def dequantize(words, scales, biases, bits):
    """MLX's affine format: a row is one stream of bits, lowest first."""
    stream = np.unpackbits(words.view(np.uint8), axis=1, bitorder="little")
    codes = sum(stream[:, bit::bits] << bit for bit in range(bits))
    groups = codes.reshape(*scales.shape, -1) * scales[..., None] + biases[..., None]
    return groups.reshape(len(words), -1)


def load_dequantized(folder):
    """A folder in MLX's format, as a transformers model with the same values."""
    config = read_config(folder)
    quantization = config.pop("quantization")
    for key in ("quantization_config", "dtype", "torch_dtype"):
        config.pop(key, None)
    stored = load_file(folder / "model.safetensors")
    state = {}
    for name, tensor in stored.items():
        module, kind = name.rsplit(".", 1)
        if kind in ("scales", "biases"):
            continue
        if tensor.dtype == torch.uint32:
            grid = [stored[f"{module}.{part}"].float().numpy() for part in ("scales", "biases")]
            bits = quantization.get(module, quantization)["bits"]
            tensor = torch.from_numpy(dequantize(tensor.numpy(), *grid, bits))
        if config["model_type"] == "gpt2":
            name = name.replace("model.", "transformer.", 1)
            tensor = tensor.t() if ".h." in name else tensor
        state[name] = tensor
    model = from_config(config.pop("model_type"), **config)
    outcome = model.load_state_dict(state, strict=False)
    assert not outcome.unexpected_keys
    assert outcome.missing_keys == ["lm_head.weight"] * model.config.tie_word_embeddings
    return model
