"""The models and requests of test_allocations.py. Their weights are random and mean nothing."""

import json
import shutil

import decoders
import gguf
import gguf_files
import hybrids
import latents
import numpy as np
from checkpoints import write_model
from commands import penstock
from paths import ROOT
from safetensors.numpy import load_file, save_file
from serving import HELLO, TEMPLATES, write_tiny_model
from test_profile import STORED, rocprof_lines

SEEDS = ROOT / "tests" / "fuzz" / "seeds"
SETTINGS = {"device": "cpu", "threads": 1, "ctx-size": 512, "cache-tokens": 2048, "seed": 1}
SETTINGS |= {"parallel": 2, "port": 0, "alias": "tiny", "keep-alive-seconds": 0}
SAMPLING = {"repeat-penalty": 1.1, "dry-multiplier": 0.8, "top-k": 9, "logit-bias": "5+1"}
SAMPLING |= {"dry-sequence-breaker": "a", "typical-p": 0.9, "xtc-probability": 0.5}


def seed(kind, name):
    """The parts of one of the fuzzer's inputs."""
    return (SEEDS / kind / name).read_text().split("\n===\n")


def write_files(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(content if isinstance(content, str) else json.dumps(content))
    return folder


# ---- Hugging Face's and MLX's folders ----

TEMPLATE = (TEMPLATES / "chatml.jinja").read_text()
GRANITE = hybrids.GRANITE | {"num_hidden_layers": 2, "layer_types": ["mamba", "attention"]}
MIXTRAL = hybrids.MIXTRAL | {"num_hidden_layers": 1, "num_local_experts": 3}
LATENT = latents.V32 | {"num_hidden_layers": 1, "hidden_size": 64, "intermediate_size": 64}
LATENT |= {"q_lora_rank": 64, "kv_lora_rank": 64, "num_attention_heads": 1, "index_n_heads": 2}
LATENT |= {"num_key_value_heads": 1, "n_routed_experts": 4, "n_group": 1, "topk_group": 1}
BERT = {"model_type": "bert", "vocab_size": 8, "hidden_size": 32, "intermediate_size": 32}
BERT |= {"num_hidden_layers": 1, "num_attention_heads": 1, "max_position_embeddings": 1024}


def random_tensors(shapes):
    return {name: hybrids.random_tensor(name, shape) for name, shape in shapes.items()}


def bert_tensors():
    layer = ["attention.self.query", "attention.self.key", "attention.self.value"]
    layer += ["attention.output.dense", "intermediate.dense", "output.dense"]
    shapes = {}
    for name in layer:
        shapes |= hybrids.linear(f"encoder.layer.0.{name}", 32, 32, has_bias=True)
    for name in ["embeddings", "encoder.layer.0.attention.output", "encoder.layer.0.output"]:
        shapes |= {f"{name}.LayerNorm.{part}": (32,) for part in ("weight", "bias")}
    for name, rows in {"word": 8, "position": 1024, "token_type": 2}.items():
        shapes |= hybrids.linear(f"embeddings.{name}_embeddings", rows, 32)
    return random_tensors(shapes)


def write_embedder(folder):
    write_model(folder, BERT, bert_tensors())
    modules = [
        {"type": f"models.{name}", "path": name} for name in ("Transformer", "Pooling", "Dense")
    ]
    files = {
        "modules.json": modules,
        "Pooling/config.json": {"pooling_mode": "mean"},
        "Dense/config.json": {"out_features": 16, "bias": False},
        "config_sentence_transformers.json": {"prompts": {"q": "a, "}, "default_prompt_name": "q"},
        "sentence_bert_config.json": {"do_lower_case": True},
    }
    write_files(folder, files)
    save_file(random_tensors({"linear.weight": (16, 32)}), folder / "Dense" / "model.safetensors")
    return folder


def write_reranker(folder):
    head = hybrids.linear("bert.pooler.dense", 32, 32, True)
    head |= hybrids.linear("classifier", 1, 32, True)
    config = BERT | {"architectures": ["BertForSequenceClassification"], "id2label": {"0": "a"}}
    return write_model(folder, config, hybrids.under("bert", bert_tensors()) | random_tensors(head))


def write_folders(root):
    small = {"num_hidden_layers": 1, "hidden_size": 32, "intermediate_size": 32}
    small |= {"num_attention_heads": 1, "num_key_value_heads": 1}
    one_layer = {"num_hidden_layers": 1}
    with_tokenizers = {
        "experts": (hybrids.write_random(root / "experts", MIXTRAL), "byte_level"),
        "hybrid": (hybrids.write_random(root / "hybrid", GRANITE), "byte_fallback"),
        "delta": (decoders.write_random(root / "delta", decoders.QWEN3_5), "unigram"),
        "window": (decoders.write_random(root / "window", decoders.GEMMA3), "wordpiece"),
        "rope": (decoders.write_random(root / "rope", decoders.PHI4_MINI | one_layer), "unigram"),
        "latent": (latents.write_random(root / "latent", LATENT), "byte_level"),
        "embedder": (write_embedder(root / "embedder"), "wordpiece"),
        "reranker": (write_reranker(root / "reranker"), "byte_fallback"),
    }
    folders = {"dense": write_tiny_model(root / "dense", **small)}
    for name, (folder, tokenizer) in with_tokenizers.items():
        folders[name] = write_files(folder, {"tokenizer.json": seed("tokenizer", tokenizer)[0]})
    templates = [{"name": name, "template": TEMPLATE} for name in ("default", "tool_use")]
    files = {
        "tokenizer_config.json": {"chat_template": templates, "bos_token": {"content": "<s>"}},
        "generation_config.json": {"temperature": 0.5, "eos_token_id": [40], "top_k": 3},
    }
    write_files(folders["hybrid"], files)
    folders["mlx"] = root / "mlx"
    result = penstock("quantize", "-m", folders["hybrid"], "-o", folders["mlx"])
    assert result.returncode == 0, result.stderr
    return folders


# ---- GGUF files ----


def gguf_model(architecture, config, tensors, keys):
    """Each tensor gets the gguf package's name for it, and the experts are stacked."""
    keys = {
        "block_count": config.get("num_hidden_layers", 3),
        "context_length": 1024,
        "embedding_length": config["hidden_size"],
        "feed_forward_length": config["intermediate_size"],
        "attention.head_count": config["num_attention_heads"],
        "attention.head_count_kv": config.get("num_key_value_heads", 1),
        "attention.layer_norm_rms_epsilon": 1e-5,
    } | keys
    kind = next(kind for kind, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names, groups = gguf.get_tensor_name_map(kind, keys["block_count"]), {}
    for name, values in tensors.items():
        before, experts, after = name.partition(".experts.")
        name = before + experts + after.partition(".")[2]
        name = name.replace("dt_bias", "dt_proj.bias").replace("correction_bias", "correction.bias")
        own = names.get_name(name, try_suffixes=[".weight", ".bias"])
        groups.setdefault(own, []).append(-np.exp(values) if "A_log" in name else values)
    stacked = {name: np.stack(group).squeeze() for name, group in groups.items()}
    keys = {f"{architecture}.{key}": value for key, value in keys.items()}
    return gguf_files.Model(
        {"general.architecture": architecture} | keys,
        {name: gguf_files.Tensor(values) for name, values in stacked.items()},
    )


def write_gguf_files(root):
    mixtral = gguf_model(
        "llama",
        MIXTRAL,
        hybrids.random_tensors(MIXTRAL),
        {"expert_count": 3, "expert_used_count": 2},
    )
    mixtral = gguf_files.retyped(mixtral, lambda _: [gguf_files.Type.Q4_0])
    divisors = {"rope_freqs.weight": gguf_files.Tensor(np.linspace(1, 4, 8, dtype=np.float32))}
    granite = GRANITE | {"num_local_experts": 0}
    tensors = hybrids.random_tensors(granite)
    for name in [name for name in tensors if "shared_mlp" in name]:
        values, prefix = tensors.pop(name), name.partition("shared_mlp")[0]
        parts = ["gate", "up"] if "input" in name else ["down"]
        for part, rows in zip(parts, np.split(values, len(parts)), strict=True):
            tensors[f"{prefix}mlp.{part}_proj.weight"] = rows
    mamba = {"time_step_rank": 8, "group_count": 1, "state_size": 24, "conv_kernel": 4}
    mamba = hybrids.under("ssm", mamba | {"inner_size": 128}) | {"feed_forward_length": 128}
    latent = LATENT | latents.NO_MTP | {"num_hidden_layers": 2}
    del latent["index_topk"]
    sizes = {"q_lora_rank": 64, "kv_lora_rank": 64, "key_length": 80, "value_length": 40}
    sizes = hybrids.under("attention", sizes) | {"leading_dense_block_count": 1}
    sizes |= {"expert_count": 4, "expert_used_count": 3, "expert_shared_count": 1}
    sizes |= {"expert_feed_forward_length": 64, "rope.dimension_count": 16}
    sizes |= {"rope.scaling.type": "yarn", "rope.scaling.factor": 8.0}
    sizes |= {"rope.scaling.original_context_length": 128, "rope.scaling.yarn_log_multiplier": 0.1}
    pooled = {"attention.layer_norm_epsilon": 1e-5, "pooling_type": 1, "attention.causal": False}
    models = {
        "sentencepiece": mixtral.changed(tensors=divisors),
        "byte_level": gguf_model("granitehybrid", granite, tensors, mamba),
        "unigram": gguf_model("deepseek2", latent, latents.random_tensors(latent), sizes),
        "wordpiece": gguf_model("bert", BERT, bert_tensors(), pooled),
    }
    files = {}
    for tokenizer, model in models.items():
        name = f"gguf-{model.keys['general.architecture']}"
        keys = gguf_files.read(SEEDS / "gguf" / tokenizer).keys
        keys.pop("tokenizer.ggml.precompiled_charsmap", None)
        model = model.changed(keys | {"tokenizer.chat_template": TEMPLATE})
        parts = {"split_max_tensors": 8} if tokenizer == "sentencepiece" else {}
        files[name] = model.write(root / f"{name}.gguf", **parts)
    return files


def write_hub_cache(root, checkpoint, gguf_file):
    """A checkpoint and a GGUF file, as if they had been downloaded."""
    commit = "0" * 40
    snapshot = root / "hub" / "models--a--b" / "snapshots" / commit
    shutil.copytree(checkpoint, snapshot)
    shutil.copy(gguf_file, snapshot / "b-Q8_0.gguf")
    (snapshot / "model.safetensors").rename(snapshot / "shard")
    index = {"weight_map": dict.fromkeys(load_file(snapshot / "shard"), "shard")}
    write_files(snapshot, {"model.safetensors.index.json": index})
    listing = {"files": dict.fromkeys(sorted(file.name for file in snapshot.iterdir()))}
    write_files(snapshot.parents[1], {"refs/main": commit, f"trees/{commit}.json": listing})
    (root / "alone").mkdir()
    shutil.copy(gguf_file, root / "alone")
    return {"by name": "a/b", "by quant": "a/b:Q8_0", "from a folder": root / "alone"}


# ---- Requests for the server ----

PARAMETERS = {"type": "object", "properties": {"s": {"$ref": "#/$defs/s"}}, "required": ["s"]}
PARAMETERS |= {"$defs": {"s": {"enum": ["a", 1.5]}}, "additionalProperties": False}
MANY_KEYS = {f"key{i}": [i / 2] for i in range(12)}  # a table of json-c's starts with room for 11
FORCED = {"tool_choice": "required", "parallel_tool_calls": False, "reasoning_effort": "none"}


def http(path, body=None):
    text = "" if body is None else json.dumps(body)
    headers = f"Host: localhost\r\nConnection: close\r\nContent-Length: {len(text)}\r\n"
    return f"{'GET' if body is None else 'POST'} {path} HTTP/1.1\r\n{headers}\r\n{text}"


def seed_request(name, **changes):
    route, body, *_ = seed("request", name)
    return route.split()[0], json.loads(body) | changes


def generating_requests():
    tools = [{"type": "function", "function": {"name": "f", "parameters": PARAMETERS}}]
    call = {"type": "any", "disable_parallel_tool_use": True}
    anthropic_tools = [{"name": "f", "input_schema": PARAMETERS}]
    responses_tools = [{"type": "function", "name": "f", "parameters": PARAMETERS}]
    custom_tools = [{"type": "custom", "name": "g"}]
    short_input = {"logit_bias": {ord('"'): 100}}
    continued = [*HELLO, {"role": "assistant", "content": [{"type": "text", "text": "So"}]}]
    plain = {"response_format": None, "n": 1}
    return {
        "chat": seed_request("chat_options", chat_template_kwargs=MANY_KEYS, modalities=["text"]),
        "chat-continued": seed_request("chat_options", messages=continued, **plain),
        "chat-tools": seed_request("chat_tools", max_tokens=4),
        "chat-call": seed_request("chat_forced", tools=tools, **FORCED),
        "completions": seed_request("completions"),
        "llama": seed_request("llama"),
        "anthropic": seed_request("anthropic", max_tokens=4, thinking={"type": "adaptive"}),
        "anthropic-call": (
            "/v1/messages",
            {"messages": HELLO, "max_tokens": 99, "tools": anthropic_tools, "tool_choice": call},
        ),
        "responses": seed_request("responses", max_output_tokens=16),
        "responses-call": ("/v1/responses", {"input": "Hi", "tools": responses_tools} | FORCED),
        "responses-custom": (
            "/v1/responses",
            {"input": "Hi", "tools": custom_tools} | short_input | FORCED,
        ),
    }


def requests():
    """By name: the request, and the settings that it needs."""
    found = {}
    for name, (path, body) in generating_requests().items():
        body.pop("stream_options", None)
        found[name] = http(path, body | {"stream": False}), {}
        found[f"{name}-streamed"] = http(path, body | {"stream": True}), {}
    for name in ("tokenize", "template"):
        found[name] = http(*seed_request(name)), {}
    found["detokenize"] = http("/detokenize", {"tokens": [0, 6, 250]}), {}
    for path in ("/v1/models", "/props", "/"):
        found[path] = http(path), {}
    short = {"prompt": "a", "n_predict": 4}
    for file in sorted((SEEDS / "schema").iterdir()):
        schema = {"json_schema": json.loads(file.read_text())}
        found[f"schema-{file.name}"] = http("/completion", short | schema), {}
    for file in sorted((SEEDS / "grammar").iterdir()):
        grammar = {"grammar": file.read_text()}
        found[f"grammar-{file.name}"] = http("/completion", short | grammar), {}
    found["schema-as-text"] = http("/v1/completions", short | {"guided_json": "{}"}), {}
    for name in ("typed_calls", "xml_calls"):
        template = {"chat-template-file": TEMPLATES / f"{name}.jinja"}
        template["chat-template-kwargs"] = json.dumps({"bos_token": ""})
        found[name] = found["chat-call"][0], template
    for name in ("filters", "methods", "operators", "statements"):
        source, variables = seed("jinja", name)
        variables = json.loads(variables)
        source = f"{{% set messages = {variables.pop('messages')} %}}{source}"
        body = {"messages": HELLO, "chat_template_kwargs": variables}
        found[f"jinja-{name}"] = http("/apply-template", body), {"chat-template": source}
    return found


def write_scenarios(root):
    """As tests/allocations/sweep.c describes them."""
    models = write_folders(root) | write_gguf_files(root)
    models |= write_hub_cache(root, models["embedder"], models["gguf-bert"])
    places = {"user-home": root, "hub-cache": root / "hub", "hub-offline": "on"}

    def scenario(name, model, settings=None, **rest):
        settings = SETTINGS | places | {"model": models[model]} | (settings or {})
        return {"name": name, "settings": {key: str(settings[key]) for key in settings}} | rest

    drafts = {"draft-min": 2, "draft-max": 2}
    speculating = {
        "lookup": ("dense", drafts | {"speculate": "lookup"}),
        "draft": ("experts", drafts | {"draft-model": models["experts"]}),
        "mtp": ("latent", drafts | {"speculate": "mtp"}),
    }
    runs = {name: (name, SAMPLING) for name in models} | speculating
    found = [scenario(f"load {name}", *run, loads=True) for name, run in runs.items()]
    found += [scenario("load with threads", "experts", {"threads": 3}, loads=True)]
    found += [scenario("load for ref", "hybrid", {"device": "ref"}, loads=True)]
    gpu = {"device": "cuda", "ctx-size": 64, "cache-tokens": 64, "step-tokens": 32}
    found += [scenario("load on a GPU", "experts", gpu, loads=True)]
    found += [scenario("load on both", "experts", gpu | {"n-cpu-moe": 1}, loads=True)]
    found += [scenario(f"use {name}", *run) for name, run in runs.items()]
    found += [scenario("start", "dense", loads=True, http=http("/v1/models"))]
    for name, (request, settings) in requests().items():
        found += [scenario(f"serve {name}", "dense", settings, http=request)]
    trace = {"run.json": (STORED / "run.json").read_text(), "trace.csv": "\n".join(rocprof_lines())}
    profile = write_files(root / "profile", trace)
    found += [{"name": "store a profile", "profile": str(profile), "loads": True}]
    rerank = {"query": "a", "documents": ["b", "ab"], "return_documents": True}
    found += [scenario("serve rerank", "reranker", http=http("/v1/rerank", rerank))]
    embed = {"input": ["a", "ab"], "encoding_format": "base64"}
    return [*found, scenario("serve embeddings", "embedder", http=http("/v1/embeddings", embed))]
