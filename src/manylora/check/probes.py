"""The inputs that every model is given, and the distance between two models' answers."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from manylora.adapters.config.choices import vocabulary_sites
from manylora.check.case import Case
from manylora.check.images import ImageProbe
from manylora.errors import RequestError
from manylora.protocol import Task

NEW_TOKENS = 8
"""Generated after each prompt, because decoding takes other kernels than a prompt does."""

_SAMPLE_QUERY = "When does the last train leave for the coast?"
_SAMPLES = (
    "The last train to the coast leaves at ten past nine, and tickets cost less if you book the "
    "day before.",
    "SELECT name, total FROM orders WHERE total > 100 ORDER BY total DESC;",
    "Thank you so much! The parcel came early, but the lid was cracked. Can I get a refund?",
    'Extract the person as JSON: {"name": "Ada", "city": "London", "age": 36}',
)
_ROWS_PROBED = 16

Answers = list[np.ndarray]
"""For each input: the logprob of each token after the first, an embedding, or logits."""


@dataclass(frozen=True)
class Probes:
    texts: Sequence[str]
    query: str | None = None
    """A cross-encoder scores it against each text."""
    token_ids: Sequence[list[int]] = ()
    """Generation is compared on ids, so that every model scores the same tokens."""
    image: ImageProbe | None = None
    """Its answer comes after those of the others."""


def make_probes(case: Case, prompts: Sequence[str], query: str | None) -> Probes:
    texts = prompts or _SAMPLES
    if query is not None and case.base.task != "classify":
        raise RequestError(
            f"--query is for cross-encoders, and this base is served to {case.base.task}. Remove "
            "it."
        )
    if case.base.task != "generate":
        is_cross_encoder = case.label_count == 1 and not hasattr(case.model_spec.model, "score")
        return Probes(texts, _SAMPLE_QUERY if query is None and is_cross_encoder else query)
    room = case.model_spec.max_model_len - NEW_TOKENS
    token_ids = [case.tokenizer(text)["input_ids"][:room] for text in texts]
    if not all(token_ids):
        raise RequestError("A prompt has no tokens. Give some text.")
    invocation = list(case.weights.invocation)
    if invocation:  # without it, an aLoRA does nothing
        token_ids = [[*ids[:2], *invocation, *ids[2:]][:room] for ids in token_ids]
    # Ordinary text would never reach the rows of added or trained tokens.
    changes = [case.weights.changes.get(site.name) for site in vocabulary_sites(case.base) if site]
    own = {
        token
        for c in changes
        if c and c.row_ids is not None
        for token in c.row_ids[-_ROWS_PROBED:].tolist()
    }
    own.update(range(case.base_vocab_size, case.weights.vocab_size)[:_ROWS_PROBED])
    if own:
        token_ids.append([*token_ids[0][:4], *sorted(own)][:room])
    return Probes(texts, token_ids=token_ids)


def distance(task: Task, ours: Answers, theirs: Answers | None) -> float | None:
    """The mean gap of logprobs or logits, or of embeddings relative to their length.

    None if incomparable.
    """
    if theirs is None:
        return None
    pairs = list(zip(ours, theirs, strict=True))
    if task == "generate":  # the base scores a sequence only as far as it knows its tokens
        pairs = [(one[: len(other)], other[: len(one)]) for one, other in pairs]
    if any(one.shape != other.shape for one, other in pairs):
        return None
    if task == "embed":
        gaps = np.array(
            [np.linalg.norm(one - other) / (np.linalg.norm(other) + 1e-12) for one, other in pairs]
        )
    else:
        gaps = np.abs(np.concatenate([one - other for one, other in pairs]))
    return float(gaps.mean()) if gaps.size and np.isfinite(gaps).all() else None
