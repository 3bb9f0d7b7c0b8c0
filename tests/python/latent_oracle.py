"""transformers as the oracle for latent attention, and for an MTP layer made of its parts."""

import copy
import functools

import numpy as np
import oracle
import torch
import transformers
from latents import round_ends

CHUNK = 512  # rows at a time, since eager attention holds all their scores
MTP_OWN = ("enorm.weight", "hnorm.weight", "eh_proj.weight")


class AsPenstockIndexes(torch.overrides.TorchFunctionMode):
    """Within an indexer, rounds queries and keys to FP8 and gives ties to the lower position."""

    def __init__(self, rounds_scales):
        super().__init__()
        self.rounds_scales, self.has_rounded = rounds_scales, False

    def rounded(self, vectors, axis):
        scales = vectors.abs().amax(axis, keepdim=True).clamp(min=1e-4) / 448
        scales = scales.log2().ceil().exp2() if self.rounds_scales else scales
        return (vectors / scales).to(torch.float8_e4m3fn).float() * scales

    def __torch_function__(self, function, _types, args=(), kwargs=None):
        if function is torch.matmul and not self.has_rounded:
            self.has_rounded = True
            return function(self.rounded(args[0], -1), self.rounded(args[1], -2))
        if function is torch.Tensor.topk:
            ranked = args[0].sort(dim=-1, descending=True, stable=True)
            return torch.return_types.topk([part[..., : args[1]] for part in ranked])
        return function(*args, **kwargs or {})


def indexers(model):
    return [module for module in model.modules() if type(module).__name__.endswith("Indexer")]


def refuse_near_ties(model):
    """From now on, fails where noise of 3% of an indexer's inputs would change its choice."""

    def note_keys(_indexer, inputs, options):
        caches.append(shallow_copy(options["past_key_values"]))

    def check(indexer, inputs, _options, result):
        noisy = [x + torch.randn(x.shape, generator=random) * x.std() * 0.03 for x in inputs[:2]]
        other = indexer.forward(*noisy, *inputs[2:], past_key_values=caches.pop())
        assert torch.equal(result.sort().values, other.sort().values)

    random, caches = torch.Generator().manual_seed(0), []
    oracle.refuse_near_ties(model)
    for indexer in indexers(model):
        indexer.register_forward_pre_hook(note_keys, with_kwargs=True)
        indexer.register_forward_hook(check, with_kwargs=True)


def shallow_copy(cache):
    """Enough to branch off, since a layer replaces its tensors when it grows."""
    branch = copy.copy(cache)
    branch.layers = [copy.copy(layer) for layer in cache.layers]
    return branch


def load(config, floats, index):
    """`floats` has every tensor of the model. `index` is "floats", as it comes, or "fp8"."""

    def index_in_fp8(forward, *args, **kwargs):
        with AsPenstockIndexes(config.get("quantization_config", {}).get("scale_fmt") == "ue8m0"):
            return forward(*args, **kwargs)

    keys = {key: value for key, value in config.items() if not key.startswith("quantization")}
    parsed = transformers.AutoConfig.for_model(**copy.deepcopy(keys))
    model, outcome = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(parsed)].from_pretrained(
        None,
        config=parsed,
        state_dict={name: torch.from_numpy(values) for name, values in floats.items()},
        dtype=torch.float32,
        attn_implementation="eager",
        experts_implementation="eager",
        output_loading_info=True,
    )
    assert not any(outcome.values()), outcome
    # transformers fixes these two at 1e-6, where the models' own code takes the config's.
    for name, module in model.named_modules():
        if name.endswith(("q_a_layernorm", "kv_a_layernorm")):
            module.variance_epsilon = config["rms_norm_eps"]
    for indexer in indexers(model) if index == "fp8" else []:
        indexer.forward = functools.partial(index_in_fp8, indexer.forward)
    return model.eval()


def run(model, rows, cache):
    """The states after the last norm, of rows that follow those in the cache."""
    results = [
        model.model(inputs_embeds=chunk[None], past_key_values=cache, use_cache=True)
        for chunk in rows.split(CHUNK)
    ]
    return torch.cat([result.last_hidden_state[0] for result in results])


class Reference:
    """A checkpoint's target on a text. With `clear`, no choice may be a near-tie."""

    @torch.no_grad()
    def __init__(self, checkpoint, ids, index="fp8", clear=False):
        self.checkpoint, self.config = checkpoint, checkpoint.config
        self.index, self.clear = index, clear
        self.mtp_prefix = f"model.layers.{self.config['num_hidden_layers']}."
        names = [name for name in checkpoint.shapes if not name.startswith(self.mtp_prefix)]
        model = self.load(self.config, {name: name for name in names})
        self.embedded = model.model.embed_tokens(torch.tensor(ids))
        self.hidden = run(model, self.embedded, transformers.DynamicCache(config=model.config))
        self.logprobs = model.lm_head(self.hidden).log_softmax(-1).numpy()

    def load(self, config, sources):
        floats = {name: self.checkpoint.floats(source) for name, source in sources.items()}
        model = load(config, floats, self.index)
        if self.clear:
            refuse_near_ties(model)
        return model

    def load_mtp_layer(self):
        """A model of that one layer, with the target's head and with shared_head.norm before it."""
        sources = {"model.norm.weight": f"{self.mtp_prefix}shared_head.norm.weight"}
        for name in self.checkpoint.shapes:
            if name.startswith(self.mtp_prefix) and not name.endswith(
                (*MTP_OWN, "head.norm.weight")
            ):
                sources[name.replace(self.mtp_prefix, "model.layers.0.")] = name
            elif name in ("model.embed_tokens.weight", "lm_head.weight"):
                sources[name] = name
        one_layer = {"num_hidden_layers": 1, "first_k_dense_replace": 0, "indexer_types": ["full"]}
        return self.load(self.config | one_layer, sources)

    @torch.no_grad()
    def drafts(self, prompt, span, drafts):
        """Log-probabilities as latents.drafted_logits arranges its logits."""

        def join(embedded, hidden):
            halves = [
                torch.rms_norm(half, half.shape[-1:], weight, self.config["rms_norm_eps"])
                for half, weight in [(embedded, enorm), (hidden, hnorm)]
            ]
            return torch.cat(halves, -1) @ projection.T

        def reuse(_indexer, _inputs, choices):
            if is_chained:
                return kept[-1]
            kept.append(choices[:, -1:])

        model, kept, rounds, done = self.load_mtp_layer(), [], [], 0
        enorm, hnorm, projection = (
            torch.from_numpy(self.checkpoint.floats(self.mtp_prefix + name)) for name in MTP_OWN
        )
        for indexer in indexers(model) if self.config.get("index_share_for_mtp_iteration") else []:
            indexer.register_forward_hook(reuse)
        cache = transformers.DynamicCache(config=model.config)
        for end in round_ends(len(self.embedded), prompt, span, drafts):
            is_chained, rows = False, join(self.embedded[done + 1 : end + 1], self.hidden[done:end])
            states = [run(model, rows, cache)[-1:]]
            is_chained, branch, done = True, shallow_copy(cache), end
            for embedded in self.embedded[end + 1 : end + drafts]:
                states.append(run(model, join(embedded[None], states[-1]), branch))
            rounds.append(model.lm_head(torch.cat(states)).log_softmax(-1).numpy())
        return np.array(rounds)
