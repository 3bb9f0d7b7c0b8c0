"""Small checkpoints made with NumPy, and the drivers that load a model folder."""

import json
import random
import subprocess

import numpy as np
from paths import DRIVERS
from safetensors.numpy import save_file

LLAMA = {
    "model_type": "llama",
    "vocab_size": 61,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}
IDS = [(i * i * 7 + i) % 61 for i in range(40)]


def llama_tensors(config=LLAMA):
    width, mlp_width = config["hidden_size"], config["intermediate_size"]
    kv_width = width // config["num_attention_heads"] * config["num_key_value_heads"]
    table = (config["vocab_size"], width)
    shapes = {"model.embed_tokens": table, "lm_head": table, "model.norm": (width,)}
    layer = {
        "input_layernorm": (width,),
        "post_attention_layernorm": (width,),
        "self_attn.q_proj": (width, width),
        "self_attn.k_proj": (kv_width, width),
        "self_attn.v_proj": (kv_width, width),
        "self_attn.o_proj": (width, width),
        "mlp.gate_proj": (mlp_width, width),
        "mlp.up_proj": (mlp_width, width),
        "mlp.down_proj": (width, mlp_width),
    }
    for i in range(config["num_hidden_layers"]):
        shapes |= {f"model.layers.{i}.{name}": shape for name, shape in layer.items()}
    random = np.random.default_rng(0)
    return {
        f"{name}.weight": random.standard_normal(shape, np.float32) / 8 + (len(shape) == 1)
        for name, shape in shapes.items()
    }


def write_model(folder, config=LLAMA, tensors=None):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    save_file(llama_tensors() if tensors is None else tensors, folder / "model.safetensors")
    return folder


def read_config(folder):
    return json.loads((folder / "config.json").read_text())


def edit_config(folder, without=(), **changes):
    config = {key: value for key, value in read_config(folder).items() if key not in without}
    (folder / "config.json").write_text(json.dumps(config | changes))


def run_logits(folder, ids, **options):
    """The finished driver, with logits as bytes. drivers/logits.c describes the options."""
    command = [DRIVERS / "logits", folder, *(f"{key}={value}" for key, value in options.items())]
    return subprocess.run(command, input=" ".join(map(str, ids)).encode(), capture_output=True)


def logits(folder, ids=IDS, device="ref", **options):
    result = run_logits(folder, ids, device=device, **options)
    assert result.returncode == 0, result.stderr.decode()
    return np.frombuffer(result.stdout, np.float32).reshape(len(ids), -1)


def log_softmax(values):
    shifted = values - values.max(axis=-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True))


def run_plan(path):
    return subprocess.run([DRIVERS / "plan", path], capture_output=True, text=True, timeout=60)


def plan(path):
    """Facts about the plan of a folder, or of a config file with random 4-bit weights."""
    result = run_plan(path)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def assert_refused(result, *causes):
    """A finished process failed with one line that names each cause."""
    assert result.returncode in (1, 2), result.stderr
    assert result.stderr.count("\n") == 1, result.stderr
    for cause in causes:
        assert cause in result.stderr


def assert_changed_configs_are_refused_or_run(folder, config, values, n_tries, ids=(1,), **options):
    """Each try gives one or two of the config's keys one of `values`."""
    chance = random.Random(0)
    for _ in range(n_tries):
        keys = chance.sample(sorted(config), chance.choice([1, 1, 2]))
        changes = {key: chance.choice(values) for key in keys}
        (folder / "config.json").write_text(json.dumps(config | changes))
        result = run_logits(folder, ids, device="ref", **options)
        if result.returncode == 0:
            assert np.isfinite(np.frombuffer(result.stdout, np.float32)).all(), changes
        else:
            assert (result.returncode, result.stderr.count(b"\n")) == (1, 1), changes
