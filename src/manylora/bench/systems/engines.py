"""manylora and vLLM, through the `LLM` interface that they share."""

import time
from types import ModuleType
from typing import Any

from manylora.bench.plan import Session
from manylora.bench.subject import Subject
from manylora.bench.systems.system import System
from manylora.bench.workloads import MAX_RUNNING, AdapterId, RequestBatch
from manylora.frontend.params import LoRARequest


def shared_settings(session: Session) -> dict[str, Any]:
    subject = session.subject
    settings = {
        "model": str(subject.folder),
        "dtype": subject.dtype,
        "load_format": "dummy" if subject.random_weights else "auto",
        "skip_tokenizer_init": subject.random_weights,
        "max_model_len": session.max_length,
        "max_num_seqs": MAX_RUNNING,
        "enable_prefix_caching": False,
    }
    if subject.task != "generate":
        settings["runner"] = "pooling"
    elif subject.device != "cpu":
        settings["kv_cache_memory_bytes"] = session.cache_bytes
    return settings


def our_settings(session: Session) -> dict[str, Any]:
    settings = shared_settings(session) | {"device": session.subject.device}
    settings["speculative_config"] = {"method": "none"}  # answers to random prompts repeat
    if session.resident or session.subject.device != "cpu":
        settings["adapter_memory"] = session.adapter_bytes
    return settings | dict(session.settings)


def lora_id(adapter: AdapterId) -> int:
    return adapter.rank * 10_000 + adapter.on_head * 5000 + adapter.number


def lora_request(subject: Subject, adapter: AdapterId, kind: type = LoRARequest) -> Any:
    return kind(adapter.name, lora_id(adapter), str(subject.adapter_folder(adapter)))


class _LlmSystem(System):
    def __init__(
        self, session: Session, package: ModuleType, request_type: type, settings: dict[str, Any]
    ) -> None:
        super().__init__(session)
        self._package = package
        self._request_type = request_type
        self._llm = package.LLM(settings.pop("model"), **settings)

    def prepare(self, batch: RequestBatch) -> None:
        for adapter in batch.others:
            self._llm.llm_engine.add_lora(lora_request(self.subject, adapter, self._request_type))

    def time(self, batch: RequestBatch) -> float:
        requests = {
            adapter: lora_request(self.subject, adapter, self._request_type)
            for adapter in batch.loaded
        }
        options = {
            "lora_request": [requests[adapter] for adapter in batch.adapters] or None,
            "use_tqdm": False,
        }
        if batch.text:
            inputs: list[Any] = [list(side) for side in zip(*self.pairs(batch), strict=True)]
        else:
            inputs = [self.engine_prompts(batch)]
        tokens = batch.output_tokens
        if tokens:
            sampling = self._package.SamplingParams
            inputs.append(
                sampling(temperature=0, max_tokens=tokens, ignore_eos=True, detokenize=False)
            )
            call = self._llm.generate
        elif batch.text:
            call = self._llm.score
        else:
            call = self._llm.classify
        start = time.perf_counter()
        outputs = call(*inputs, **options)
        seconds = time.perf_counter() - start
        if len(outputs) != len(batch.lengths) or (
            tokens and {len(o.outputs[0].token_ids) for o in outputs} != {tokens}
        ):
            raise RuntimeError("The engine returned fewer tokens than were asked for.")
        return seconds


class Manylora(_LlmSystem):
    def __init__(self, session: Session) -> None:
        import manylora

        super().__init__(session, manylora, LoRARequest, our_settings(session))
        self._loaded: set[AdapterId] = set()

    def prepare(self, batch: RequestBatch) -> None:
        """Leave only this batch's adapters in the engine, so that the arena's use is theirs."""
        if batch.loaded:
            for adapter in self._loaded - set(batch.loaded):
                self._llm.llm_engine.remove_lora(lora_id(adapter))
            self._loaded = set(batch.loaded)
        self._adapted = bool(batch.loaded)
        super().prepare(batch)

    def notes(self) -> dict[str, Any]:
        return {"adapter_bytes": self._llm.llm_engine.stats.adapter_bytes} if self._adapted else {}

    def close(self) -> None:
        self._llm.shutdown()


class Vllm(_LlmSystem):
    def __init__(self, session: Session) -> None:
        import vllm
        from vllm.lora.request import LoRARequest as VllmRequest

        # With a KV cache of a fixed size, the share only has to pass vLLM's check for free memory.
        settings = shared_settings(session) | {"gpu_memory_utilization": 0.1}
        if session.max_rank:
            settings |= {
                "enable_lora": True,
                "max_lora_rank": session.max_rank,
                "max_loras": session.resident or session.max_adapters,
                "max_cpu_loras": max(session.max_adapters, session.resident or 0),
            }
        if session.subject.vision:
            settings["skip_tokenizer_init"] = False  # its image processor needs a tokenizer
            settings["limit_mm_per_prompt"] = {"image": 1, "video": 0}
            if session.max_rank:
                settings["enable_tower_connector_lora"] = True
        super().__init__(session, vllm, VllmRequest, settings | dict(session.settings))
