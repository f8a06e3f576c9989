"""Streams from an engine in its own process, as served, and the gaps between their tokens while
adapters load.
"""

import asyncio
import gc
import itertools
import time
from collections.abc import AsyncIterator, Sequence
from typing import Any

import numpy as np

from manylora.api.async_llm import AsyncLLM
from manylora.api.batch import gather_or_cancel
from manylora.bench.plan import Session
from manylora.bench.systems.engines import lora_id, lora_request, our_settings
from manylora.bench.systems.system import System
from manylora.bench.workloads import AdapterId, RequestBatch
from manylora.config.args import AsyncEngineArgs
from manylora.frontend.params import RequestOutputKind, SamplingParams

_CONCURRENT_LOADS = 4


class Streams(System):
    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self._runner = asyncio.Runner()
        self._engine = AsyncLLM.from_engine_args(AsyncEngineArgs(**our_settings(session)))
        gc.freeze()  # as the server does, since a full collection would pause every stream

    def gaps(self, batch: RequestBatch, loading: bool) -> tuple[np.ndarray, int]:
        """The seconds between a stream's outputs while every stream is running, and the loads
        finished meanwhile.
        """
        return self._runner.run(self._measure(batch, loading))

    def all_gaps(self, batch: RequestBatch) -> np.ndarray:
        """The seconds between a stream's outputs, from its first to its last."""
        return self._runner.run(self._measure_all(batch))

    def close(self) -> None:
        gc.unfreeze()
        self._engine.shutdown()
        self._runner.close()

    def _generate(self, batch: RequestBatch, index: int, prompt: Any) -> AsyncIterator[Any]:
        params = SamplingParams(
            temperature=0,
            max_tokens=batch.output_tokens,
            ignore_eos=True,
            detokenize=False,
            output_kind=RequestOutputKind.DELTA,
        )
        request = lora_request(self.subject, batch.adapters[index]) if batch.adapters else None
        return self._engine.generate(prompt, params, str(index), lora_request=request)

    async def _measure_all(self, batch: RequestBatch) -> np.ndarray:
        async def stream(index: int, prompt: Any) -> np.ndarray:
            outputs = self._generate(batch, index, prompt)
            return np.diff([time.perf_counter() async for _ in outputs])

        streams = itertools.starmap(stream, enumerate(self.engine_prompts(batch)))
        return np.concatenate(await gather_or_cancel(list(streams)))

    async def _measure(self, batch: RequestBatch, loading: bool) -> tuple[np.ndarray, int]:
        arrivals: list[list[float]] = [[] for _ in batch.lengths]
        loads: list[float] = []
        all_running = asyncio.Event()
        one_done = asyncio.Event()

        async def stream(index: int, prompt: Any) -> None:
            async for _ in self._generate(batch, index, prompt):
                arrivals[index].append(time.perf_counter())
                if not all_running.is_set() and all(arrivals):
                    all_running.set()
            one_done.set()

        async def load(adapters: Sequence[AdapterId]) -> None:
            """Each stays until the next is in, so that its upload ends; then it is dropped, to be
            read anew.
            """
            await all_running.wait()
            held: list[AdapterId] = []
            for adapter in itertools.takewhile(
                lambda _: not one_done.is_set(), itertools.cycle(adapters)
            ):
                await self._engine.add_lora(lora_request(self.subject, adapter))
                loads.append(time.perf_counter())
                held.append(adapter)
                if len(held) > 1:
                    await self._engine.remove_lora(lora_id(held.pop(0)))
            for adapter in held:
                await self._engine.remove_lora(lora_id(adapter))

        loaders = [
            load(batch.others[lane::_CONCURRENT_LOADS])
            for lane in range(_CONCURRENT_LOADS * loading)
        ]
        await gather_or_cancel(
            [*itertools.starmap(stream, enumerate(self.engine_prompts(batch))), *loaders]
        )
        start = max(times[0] for times in arrivals)
        stop = min(times[-1] for times in arrivals)
        gaps = [
            np.diff([moment for moment in times if start <= moment <= stop]) for times in arrivals
        ]
        return np.concatenate(gaps), sum(moment <= stop for moment in loads)
