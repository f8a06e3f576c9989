"""What the systems of an offline run share: random inputs, made before the clock starts."""

from functools import cached_property
from typing import Any

import numpy as np

from manylora.bench.pictures import random_picture
from manylora.bench.plan import Session
from manylora.bench.workloads import RequestBatch

_QUERY_WORDS = 8
_PAIR_MARKS = 3


class System:
    def __init__(self, session: Session) -> None:
        self.subject = session.subject
        self._rng = np.random.default_rng(0)

    def prepare(self, batch: RequestBatch) -> None:
        """Get ready for passes over this batch."""

    def time(self, batch: RequestBatch) -> float:
        """The seconds of one pass."""
        raise NotImplementedError

    def notes(self) -> dict[str, Any]:
        """Anything else to record about the passes since `prepare`."""
        return {}

    def close(self) -> None:
        """Stop whatever was started."""

    def prompts(self, batch: RequestBatch) -> list[list[int]]:
        size = self.subject.vocab_size  # special tokens lie at either end
        return [
            self._rng.integers(size // 16, size * 3 // 4, length).tolist()
            for length in batch.lengths
        ]

    def engine_prompts(self, batch: RequestBatch) -> list[Any]:
        """The prompts as `LLM` takes them. An image comes first, in place of that many tokens."""
        vision = self.subject.vision
        if batch.image is None or vision is None:
            return [{"prompt_token_ids": ids} for ids in self.prompts(batch)]
        replaced = vision.tokens(batch.image) + len(vision.placeholder) - 1
        return [
            {
                "prompt_token_ids": [*vision.placeholder, *ids[replaced:]],
                "multi_modal_data": {"image": random_picture(self._rng, batch.image)},
            }
            for ids in self.prompts(batch)
        ]

    def pairs(self, batch: RequestBatch) -> list[tuple[str, str]]:
        """Queries and documents that tokenize to the batch's lengths."""
        pairs = []
        for length in batch.lengths:
            words = self._rng.choice(self._words, max(2, length - _PAIR_MARKS)).tolist()
            cut = min(_QUERY_WORDS, len(words) // 2)
            pairs.append((" ".join(words[:cut]), " ".join(words[cut:])))
        return pairs

    @cached_property
    def _words(self) -> np.ndarray:
        """Words of one token each."""
        from tokenizers import Tokenizer

        tokenizer = Tokenizer.from_file(str(self.subject.folder / "tokenizer.json"))
        tokenizer.no_padding()
        texts = {
            tokenizer.decode([token]).strip()
            for token in range(min(tokenizer.get_vocab_size(), 8000))
        }
        words = sorted(text for text in texts if text.isalpha() and text.isascii())
        lengths = np.array(
            [len(tokenizer.encode(f" {word}", add_special_tokens=False)) for word in words]
        )
        return np.array(words)[lengths == lengths.min()]
