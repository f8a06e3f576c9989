"""Seeded requests, disconnects, loads, swaps, unloads and bad input at once.

Every answer must fit its digest.
"""

import asyncio
import json
import random
import shutil
import time
from collections import Counter

import httpx
import psutil
import pytest
import torch

from manylora.http.identity import ADAPTER_HEADER, parse_identity
from manylora.sources import identify
from tests.support.server import serve, wait_until
from tests.support.tiny import reference_model, save_adapter

NAMES = [f"soak-{number}" for number in range(5)]
PROMPTS = [list(range(10, 50)), [*range(10, 42), 99], [7, 8, 9]]
NEW_TOKENS = 6
BAD = [
    {"prompt": [9999]},
    {"prompt": "x", "top_p": 7},
    {"prompt": "x", "guided_regex": "("},
    {"prompt": {"a": 1}},
]


def greedy_logprobs(model, prompt):
    ids, values = list(prompt), []
    with torch.no_grad():
        for _ in range(NEW_TOKENS):
            best = model(input_ids=torch.tensor([ids])).logits[0, -1].log_softmax(-1).max(-1)
            ids.append(best.indices.item())
            values.append(best.values.item())
    return values


class Soak:
    def __init__(self, server, base, folders):
        self.server = server
        self.folders = folders
        models = {identify("x", folder).digest: reference_model(base, folder) for folder in folders}
        models[None] = reference_model(base)
        self.expected = {
            digest: [greedy_logprobs(model, p) for p in PROMPTS] for digest, model in models.items()
        }
        assert len({round(sum(values[0]), 2) for values in self.expected.values()}) == len(models)
        self.seen = Counter()

    async def run(self, seeds, turns, pause=0.0):
        headers = self.server.http.headers
        async with httpx.AsyncClient(
            base_url=self.server.url, headers=headers, timeout=300, trust_env=False
        ) as client:
            await asyncio.gather(
                *(self._user(client, random.Random(seed), turns, pause) for seed in seeds)
            )
        wait_until(lambda: not self.server.metric("vllm:num_requests_running"))
        wait_until(lambda: not self.server.metric("vllm:kv_cache_usage_perc"))
        assert "Traceback" not in self.server.log()

    async def _user(self, client, rng, turns, pause):
        actions = [self._ask, self._leave, self._load, self._unload, self._misbehave]
        for action in rng.choices(actions, [10, 2, 4, 1, 2], k=turns):
            self.seen[await action(client, rng, rng.choice(NAMES))] += 1
            await asyncio.sleep(pause)

    async def _ask(self, client, rng, name):
        name, index, stream = (
            rng.choice([name, name, name, ""]),
            rng.randrange(len(PROMPTS)),
            rng.random() < 0.5,
        )
        body = {
            "model": name,
            "prompt": PROMPTS[index],
            "max_tokens": NEW_TOKENS,
            "temperature": 0,
            "logprobs": 0,
        }
        answer = await client.post(
            "/v1/completions", json=body | {"stream": stream, "ignore_eos": True}
        )
        if name and answer.status_code == 404:
            return "unknown"
        assert answer.status_code == 200, answer.text
        parts = (
            [json.loads(event[6:]) for event in answer.text.split("\n\n")[:-2]]
            if stream
            else [answer.json()]
        )
        assert {part["system_fingerprint"] for part in parts} == {answer.headers[ADAPTER_HEADER]}
        reported, digest = parse_identity(answer.headers[ADAPTER_HEADER]) or ("", None)
        values = [
            value for part in parts for value in part["choices"][0]["logprobs"]["token_logprobs"]
        ]
        assert (reported, values) == (name, pytest.approx(self.expected[digest][index], abs=1e-3))
        return "checked" if name else "base"

    async def _leave(self, client, rng, name):
        body = {
            "model": name,
            "prompt": rng.choice(PROMPTS),
            "max_tokens": 400,
            "ignore_eos": True,
            "stream": True,
        }
        async with client.stream("POST", "/v1/completions", json=body) as answer:
            assert answer.status_code in (200, 404)
        return "left"

    async def _load(self, client, rng, name):
        body = {
            "lora_name": name,
            "lora_path": str(rng.choice(self.folders)),
            "load_inplace": rng.random() < 0.8,
        }
        answer = await client.post("/v1/load_lora_adapter", json=body)
        assert answer.status_code == 200 or (
            not body["load_inplace"] and "already" in answer.text
        ), answer.text
        return "loaded"

    async def _unload(self, client, rng, name):
        assert (
            await client.post("/v1/unload_lora_adapter", json={"lora_name": name})
        ).status_code in (200, 404)
        return "unloaded"

    async def _misbehave(self, client, rng, name):
        assert (
            await client.post("/v1/completions", json=rng.choice(BAD) | {"model": name})
        ).status_code in (400, 404)
        return "refused"

    def resident_mib(self):
        """The front end's, then the engine's."""
        processes = [psutil.Process(self.server.process.pid), *self.server.descendants()]
        return [round(process.memory_info().rss / 2**20, 1) for process in processes]


async def test_short_soak(server, tiny_llama, source):
    folders = [source / "stock" / name for name in "abc"]
    soak = Soak(server, tiny_llama, folders)
    await soak.run(range(8), turns=20)
    before = sum(soak.resident_mib())
    await soak.run(range(8, 16), turns=40)
    assert sum(soak.resident_mib()) - before < 16
    assert soak.seen["checked"] > 100
    assert soak.seen.keys() == {
        "checked",
        "base",
        "unknown",
        "left",
        "loaded",
        "unloaded",
        "refused",
    }


@pytest.mark.slow
@pytest.mark.timeout(1800)
async def test_ten_minute_soak_under_eviction(tiny_llama, tmp_path):
    folders = [
        save_adapter(tiny_llama, tmp_path / str(seed), seed=seed, r=4 + seed) for seed in range(12)
    ]
    shutil.copytree(folders[0], tmp_path / "copy")
    budgets = [
        "--adapter-memory",
        "400KiB",
        "--host-adapter-memory",
        "0",
        "--kv-cache-memory-bytes",
        "1MiB",
    ]
    with serve(tiny_llama, "--allow-runtime-lora", *budgets) as server:
        soak = Soak(server, tiny_llama, [*folders, tmp_path / "copy"])
        sizes, deadline = [], time.monotonic() + 600
        while time.monotonic() < deadline:
            await soak.run(range(8 * len(sizes), 8 * len(sizes) + 8), turns=50, pause=0.1)
            sizes.append(soak.resident_mib())
        print(dict(soak.seen), "MiB after each round:", sizes)
        assert sum(sizes[-1]) - sum(sizes[len(sizes) // 4]) < 8
