"""The libraries that train adapters: transformers with PEFT, and sentence-transformers."""

import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
from peft import PeftModel
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSequenceClassification

from manylora.bench.plan import Session
from manylora.bench.systems.system import System
from manylora.bench.workloads import MAX_RUNNING, AdapterId, RequestBatch

_RERANK_BATCH = 64
_BATCH_SIZES = (32, 16, 8, 4, 2, 1)


class Peft(System):
    """Mixed batches go through `adapter_names`, and a reranker's inputs are sorted by length."""

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        subject = self.subject
        dtype = getattr(torch, self.subject.dtype)
        auto: Any = (
            AutoModelForCausalLM
            if subject.task == "generate"
            else AutoModelForSequenceClassification
        )
        if subject.random_weights:
            with torch.device(subject.device):
                model = auto.from_config(AutoConfig.from_pretrained(subject.folder), dtype=dtype)
        else:
            model = auto.from_pretrained(subject.folder, dtype=dtype).to(subject.device)
        self._model = model.eval()
        self._loaded: list[AdapterId] = []

    def prepare(self, batch: RequestBatch) -> None:
        """Hold this batch's adapters only. Without any, the model is plain transformers again."""
        if self._loaded and not set(self._loaded) <= set(batch.loaded):
            self._model = self._model.unload()
            self._loaded = []
        for adapter in sorted(set(batch.loaded) - set(self._loaded)):
            folder = str(self.subject.adapter_folder(adapter))
            options = {"adapter_name": adapter.name, "autocast_adapter_dtype": False}
            if self._loaded:
                self._model.load_adapter(folder, **options)
            else:
                self._model = PeftModel.from_pretrained(self._model, folder, **options)  # type: ignore[arg-type]
            self._loaded.append(adapter)
        if batch.adapters:
            self._model.set_adapter(batch.adapters[0].name)
        self._model.eval()

    @torch.inference_mode()
    def time(self, batch: RequestBatch) -> float:
        calls = list(self._calls(batch))
        start = time.perf_counter()
        for inputs in calls:
            tokens = batch.output_tokens
            if tokens:
                options = {
                    "max_new_tokens": tokens,
                    "min_new_tokens": tokens,
                    "do_sample": False,
                    "pad_token_id": 0,
                }
                self._model.generate(**inputs, **options)
            else:
                self._model(**inputs)
        if self.subject.device != "cpu":
            torch.cuda.synchronize(self.subject.device)
        return time.perf_counter() - start

    def _calls(self, batch: RequestBatch) -> Iterator[dict[str, Any]]:
        prompts = self.prompts(batch)
        order = sorted(range(len(prompts)), key=batch.lengths.__getitem__)
        size = MAX_RUNNING if batch.output_tokens else _RERANK_BATCH
        for first in range(0, len(order), size):
            chosen = order[first : first + size]
            rows = [torch.tensor(prompts[index]) for index in chosen]
            ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True).to(self.subject.device)
            inputs: dict[str, Any] = {"input_ids": ids, "attention_mask": (ids != 0).long()}
            if len(set(batch.adapters)) > 1:
                inputs["adapter_names"] = [batch.adapters[index].name for index in chosen]
            yield inputs


class SentenceTransformers(System):
    """It has one adapter active at a time, so each gets its pairs in turn.

    The batch size is the best of a trial.
    """

    def __init__(self, session: Session) -> None:
        from sentence_transformers import CrossEncoder

        super().__init__(session)
        subject = self.subject
        self._encoder = CrossEncoder(
            str(subject.folder), device=subject.device, model_kwargs={"dtype": subject.dtype}
        )
        self._loaded: set[AdapterId] = set()
        self._batch_size = _BATCH_SIZES[0]

    def prepare(self, batch: RequestBatch) -> None:
        """The case without adapters comes first, while the model has none."""
        for adapter in sorted(set(batch.loaded) - self._loaded):
            self._encoder.model.load_adapter(
                str(self.subject.adapter_folder(adapter)), adapter_name=adapter.name
            )
            self._loaded.add(adapter)
        self._batch_size = min(_BATCH_SIZES, key=self._timer(batch))

    def time(self, batch: RequestBatch) -> float:
        return self._timer(batch)(self._batch_size)

    def notes(self) -> dict[str, Any]:
        return {"batch_size": self._batch_size}

    def _timer(self, batch: RequestBatch) -> Callable[[int], float]:
        groups: dict[AdapterId | None, list[tuple[str, str]]] = {}
        for index, pair in enumerate(self.pairs(batch)):
            groups.setdefault(batch.adapters[index] if batch.adapters else None, []).append(pair)

        def seconds(batch_size: int) -> float:
            start = time.perf_counter()
            for adapter, pairs in groups.items():
                if adapter:
                    self._encoder.model.set_adapter(adapter.name)
                self._encoder.predict(pairs, batch_size=batch_size, show_progress_bar=False)
            return time.perf_counter() - start

        return seconds
