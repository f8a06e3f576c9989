"""A tiny BERT that can read text, and adapters for it as sentence-transformers saves them."""

import string

import torch
from peft import LoraConfig
from transformers import BertTokenizer

from tests.support.families import save_base
from tests.support.tiny import perturb


def save_bert(folder, task, **overrides):
    save_base("bert", task, folder, **{"pad_token_id": 0} | overrides)
    letters = string.ascii_lowercase + string.digits
    tokens = [
        "[PAD]",
        "[UNK]",
        "[CLS]",
        "[SEP]",
        "[MASK]",
        *string.punctuation,
        *letters,
        *(f"##{c}" for c in letters),
    ]
    BertTokenizer(vocab={token: index for index, token in enumerate(tokens)}).save_pretrained(
        folder
    )
    return folder


def save_embedder_adapter(base, folder):
    """With its own pooling, dense layer, prompt and maximum length."""
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.modules import (
        Dense,
        Normalize,
        Pooling,
        Transformer,
    )

    torch.manual_seed(0)
    modules = [
        Transformer(str(base), max_seq_length=48),
        Pooling(64, "max"),
        Dense(64, 24),
        Normalize(),
    ]
    model = SentenceTransformer(
        modules=modules, device="cpu", prompts={"query": "find: "}, default_prompt_name="query"
    )
    model.add_adapter(LoraConfig(r=4, lora_alpha=16, target_modules=["query", "value", "dense"]))
    perturb(model)
    model.save_pretrained(str(folder), create_model_card=False)
    return folder
