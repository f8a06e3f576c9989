"""A llama.cpp server that the user has started, with the model and adapters of their choice."""

import asyncio
import time
from typing import Any

import httpx

from manylora.bench.plan import Session
from manylora.bench.systems.system import System
from manylora.bench.workloads import RequestBatch
from manylora.errors import ConfigError

_REQUEST_SECONDS = 600


class LlamaCpp(System):
    """The server's adapters stand in for the workload's, in the order that it lists them."""

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self._url = session.settings["url"]
        paths = ("/props", "/lora-adapters", "/v1/models")
        answers, _ = asyncio.run(self._request_all([(path, None) for path in paths]))
        self._properties, self._adapters, models = answers
        vocab_size = models["data"][0]["meta"]["n_vocab"]
        if vocab_size != self.subject.vocab_size:
            raise ConfigError(
                f"The model at {self._url} has {vocab_size:,} tokens, and {self.subject.name} has "
                f"{self.subject.vocab_size:,}. Serve the same model there, or name it with --model."
            )

    def prepare(self, batch: RequestBatch) -> None:
        if len(batch.loaded) > len(self._adapters):
            raise ConfigError(
                f"The workload has {len(batch.loaded)} adapters, and the server at {self._url} has "
                f"{len(self._adapters)}. Start it with more in --lora."
            )

    def time(self, batch: RequestBatch) -> float:
        requests = []
        for index, prompt in enumerate(self.prompts(batch)):
            own = batch.loaded.index(batch.adapters[index]) if batch.adapters else None
            body = {
                "prompt": prompt,
                "n_predict": batch.output_tokens,
                "temperature": 0,
                "ignore_eos": True,
                "cache_prompt": False,
                "response_fields": ["tokens_predicted"],
                "lora": [
                    {"id": adapter["id"], "scale": float(place == own)}
                    for place, adapter in enumerate(self._adapters)
                ],
            }
            requests.append(("/completion", body))
        answers, seconds = asyncio.run(self._request_all(requests))
        if {answer["tokens_predicted"] for answer in answers} != {batch.output_tokens}:
            raise ConfigError(
                "The server returned fewer tokens than were asked for. Raise its --ctx-size."
            )
        return seconds

    def notes(self) -> dict[str, Any]:
        names = ("build_info", "model_path", "total_slots")
        return {"server": {name: self._properties.get(name) for name in names}}

    async def _request_all(self, requests: list[tuple[str, Any]]) -> tuple[list[Any], float]:
        """Send them all at once, and return the answers and the seconds. GETs have no body."""
        limits = httpx.Limits(max_connections=None)
        try:
            async with httpx.AsyncClient(
                base_url=self._url, timeout=_REQUEST_SECONDS, limits=limits, trust_env=False
            ) as client:
                start = time.perf_counter()
                answers = await asyncio.gather(
                    *(
                        client.request("POST" if body else "GET", path, json=body)
                        for path, body in requests
                    )
                )
                seconds = time.perf_counter() - start
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            raise ConfigError(
                f"No llama.cpp server answers at {self._url} ({error!r}). Start llama-server, and "
                "give --llama-cpp its address, such as http://127.0.0.1:8080."
            ) from None
        for answer in answers:
            if not answer.is_success:
                raise ConfigError(
                    f"{answer.url} answered {answer.status_code}: {answer.text[:300]}. --llama-cpp "
                    "needs a llama-server that has loaded its model, and asks for no key."
                )
        return [answer.json() for answer in answers], seconds
