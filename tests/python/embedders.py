"""Tiny embedding models and rerankers as sentence-transformers saves them, and its results."""

import string

import numpy as np
from commands import penstock_json

LIMIT = 48  # tokens
POSITIONS = 512
WIDTH = 64
SPECIALS = ["[CLS]", "[PAD]", "[SEP]", "[UNK]", "[MASK]"]  # the padding has RoBERTa's id
LETTERS = string.ascii_letters + string.digits + ".,:?"
TOKENS = [*SPECIALS, *LETTERS, *(f"##{letter}" for letter in LETTERS)]

TEXTS = ["a", "The cat sat.", "Où est le café? 東京", "Dogs bark at night, " * 9, " two  spaces "]
QUERY = "Who barks?"

ENCODER_FRAME = {"single": "[CLS] $A [SEP]", "pair": "[CLS] $A [SEP] $B:1 [SEP]:1"}
FRAMES = {
    "bert": ENCODER_FRAME,
    "roberta": ENCODER_FRAME | {"pair": "[CLS] $A [SEP] [SEP] $B [SEP]"},
    "qwen3": {"single": "$A [SEP]", "pair": "$A $B [SEP]"},
    "mistral": {"single": "[CLS] $A [SEP]", "pair": "[CLS] $A $B [SEP]"},
}
FRAMES["xlm-roberta"] = FRAMES["camembert"] = FRAMES["roberta"]


def write_tokenizer(folder, family):
    """WordPiece with a token for each letter, which keeps case."""
    from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors
    from transformers import PreTrainedTokenizerFast

    ids = {token: id for id, token in enumerate(TOKENS)}
    tokenizer = Tokenizer(models.WordPiece(ids, unk_token="[UNK]"))
    tokenizer.normalizer = normalizers.BertNormalizer(lowercase=False, strip_accents=True)
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    framing = [(token, ids[token]) for token in ["[CLS]", "[SEP]"]]
    tokenizer.post_processor = processors.TemplateProcessing(
        **FRAMES[family], special_tokens=framing
    )
    names = ["input_ids", "attention_mask", *["token_type_ids"] * (family == "bert")]
    PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        pad_token="[PAD]",
        model_max_length=LIMIT,
        model_input_names=names,
    ).save_pretrained(folder)


def write_transformer(folder, family, auto_class="AutoModel", **changes):
    import torch
    import transformers

    sizes = {"vocab_size": len(TOKENS), "max_position_embeddings": POSITIONS, "pad_token_id": 1}
    sizes |= {"hidden_size": WIDTH, "intermediate_size": 96, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 2}
    if family in ("qwen3", "mistral"):
        sizes |= {"num_key_value_heads": 1, "head_dim": 32}
    elif family != "bert":
        sizes |= {"type_vocab_size": 1}
    config = transformers.AutoConfig.for_model(family, **sizes | changes)
    model = getattr(transformers, auto_class).from_config(config)
    torch.manual_seed(0)
    with torch.no_grad():
        for name, tensor in model.named_parameters():
            tensor.normal_(1 if name.lower().endswith("norm.weight") else 0, 0.15)
    model.save_pretrained(folder)
    write_tokenizer(folder, family)
    return folder


def write_embedder(folder, family="bert", pooling="mean", after=(), transformer=None, **options):
    """`after` are the modules that follow the pooling."""
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.modules import Pooling, Transformer

    base = write_transformer(folder / "base", family)
    modules = [Transformer(str(base), **transformer or {}), Pooling(WIDTH, pooling), *after]
    options = {"prompts": {"query": "Find: "}} | options
    model = SentenceTransformer(modules=modules, device="cpu", **options)
    model.save(str(folder / "model"), create_model_card=False)
    return folder / "model"


def write_reranker(folder, family="bert", labels=1):
    classifier = "AutoModelForSequenceClassification"
    return write_transformer(folder, family, classifier, num_labels=labels)


def reference_vectors(folder, texts, **options):
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(str(folder), device="cpu").encode(texts, **options)


def reference_scores(folder, query, documents):
    from sentence_transformers import CrossEncoder

    return CrossEncoder(str(folder), device="cpu").predict([(query, text) for text in documents])


def repeated(flag, values):
    return [word for value in values for word in (flag, value)]


def vectors_of(reply):
    assert [entry["index"] for entry in reply["data"]] == list(range(len(reply["data"])))
    return np.array([entry["embedding"] for entry in reply["data"]], np.float32)


def scores_of(reply):
    """In the order of the documents."""
    results = sorted(reply["results"], key=lambda result: result["index"])
    return np.array([result["relevance_score"] for result in results], np.float32)


def embed(model, texts, *flags):
    return vectors_of(penstock_json("embed", model, *repeated("-p", texts), *flags))


def rerank(model, query, documents, *flags):
    return penstock_json("rerank", model, "-q", query, *repeated("-d", documents), *flags)


def unit(vectors):
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)


def cosines(first, second):
    return (unit(first.astype(np.float64)) * unit(second.astype(np.float64))).sum(axis=-1)
