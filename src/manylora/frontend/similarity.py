"""Scores pairs with an embedder, by the similarity of a query's vector and a document's."""

from collections.abc import Hashable, Sequence
from dataclasses import replace

import numpy as np

from manylora.frontend.input_processor import Scored
from manylora.frontend.outputs import PoolingOutput, PoolingRequestOutput


class EmbeddedPairs:
    """Pairs of a query and a document, in which a text that repeats is embedded once."""

    def __init__(self, queries: Sequence[Scored], documents: Sequence[Scored]) -> None:
        self.texts: list[Scored] = []
        """The distinct texts to embed."""
        self.uses: list[int] = []
        """How often each of them is in a pair."""
        self._positions: dict[Hashable, int] = {}
        self._queries = [self._add(text) for text in queries]
        self._documents = [self._add(text) for text in documents]

    def scores(
        self, embeddings: Sequence[PoolingRequestOutput], measure: str
    ) -> list[PoolingRequestOutput]:
        """The result for each pair, from the results for `texts`."""
        results = []
        for index, positions in enumerate(zip(self._queries, self._documents, strict=True)):
            query = embeddings[positions[0]]
            document = embeddings[positions[1]]
            score = _similarity(query.outputs.data, document.outputs.data, measure)
            result = replace(
                document,
                index=index,
                prompt_token_ids=query.prompt_token_ids + document.prompt_token_ids,
                outputs=PoolingOutput(np.array([score], np.float32)),
            )
            results.append(result)
        return results

    def _add(self, text: Scored) -> int:
        key: Hashable = id(text)
        if isinstance(text, str):
            key = text
        elif isinstance(text, list):
            key = tuple(text)
        if key not in self._positions:
            self._positions[key] = len(self.texts)
            self.texts.append(text)
            self.uses.append(0)
        self.uses[self._positions[key]] += 1
        return self._positions[key]


def _similarity(left: np.ndarray, right: np.ndarray, measure: str) -> float:
    if measure == "euclidean":
        return -float(np.linalg.norm(left - right, 2))
    if measure == "manhattan":
        return -float(np.linalg.norm(left - right, 1))
    if measure == "dot":
        return float(left @ right)
    norms = np.linalg.norm(left) * np.linalg.norm(right)
    return float(left @ right / max(norms, 1e-12))
