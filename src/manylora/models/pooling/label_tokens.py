"""Rerankers that score by a causal model's logits for a few tokens, such as yes and no."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from manylora.errors import ConfigError
from manylora.models.pooling.recipe import (
    Files,
    LabelTokens,
    RecipeError,
    check_known,
    folder_files,
    list_modules,
    read_json,
)
from manylora.text.tokenizer import open_tokenizer

OVERRIDES = ("classifier_from_token", "is_original_qwen3_reranker", "method")
"""vLLM's."""


def read_logit_score(files: Files) -> LabelTokens | None:
    """From a sentence-transformers folder whose one module after the Transformer is LogitScore."""
    modules = list_modules(files)
    if [kind for kind, _ in modules] != ["LogitScore"]:
        return None
    name = f"{modules[0][1]}/config.json"
    config = read_json(files, name)
    if (
        "true_token_id" not in config
        or config.get("module_input_name", "causal_logits") != "causal_logits"
    ):
        raise RecipeError(
            f"{name} must give a true_token_id, and work on causal_logits. Copy the whole folder."
        )
    check_known(config, name, "true_token_id", "false_token_id")
    return LabelTokens((config["true_token_id"],), config.get("false_token_id"))


def find_label_tokens(
    folder: Path, fields: Mapping[str, Any], stored: Mapping[str, Any]
) -> LabelTokens | None:
    """`fields` are those of config.json with the overrides, and `stored` those without."""
    converted = any(
        str(name).endswith("ForSequenceClassification")
        for name in stored.get("architectures") or ()
    )
    # Such a checkpoint has its own head.
    words = fields.get("classifier_from_token")
    if words is None or converted:
        return read_logit_score(folder_files(folder))
    method = fields.get("method") or (
        "from_2_way_softmax" if fields.get("is_original_qwen3_reranker") else None
    )
    counts = {"from_2_way_softmax": (2,), "no_post_processing": range(1, 1000)}.get(str(method), ())
    if not isinstance(words, list) or len(words) not in counts:
        raise RecipeError(
            'classifier_from_token needs "method": "from_2_way_softmax" with the tokens for no '
            'and yes, or "no_post_processing" with one for each label.'
        )
    try:
        backend = open_tokenizer(folder).backend_tokenizer
    except Exception as error:  # tokenizers raises plain Exception
        raise ConfigError(
            f"classifier_from_token needs the tokenizer in {folder}: {error}"
        ) from error
    ids = [backend.token_to_id(str(word)) for word in words]
    if None in ids:
        raise RecipeError(
            f"classifier_from_token has {words[ids.index(None)]!r}, which is not one token."
        )
    return (
        LabelTokens((ids[1],), ids[0])
        if method == "from_2_way_softmax"
        else LabelTokens(tuple(ids))
    )
