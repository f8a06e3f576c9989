"""Two replicas behind the router, under seeded traffic and faults.

It runs in namespaces of its own. The first replica meets only the faults that it should survive, so
that its memory can be followed to the end.
"""

import asyncio
import contextlib
import json
import os
import random
import signal
import subprocess
import sys
import time
from collections import Counter

import boto3
import httpx
import psutil
import pytest
from transformers import AutoTokenizer

from manylora.http.identity import ADAPTER_HEADER, parse_identity
from manylora.sources import identify
from tests.server.test_soak import NEW_TOKENS, PROMPTS, greedy_logprobs
from tests.support.s3 import Bucket
from tests.support.server import serve, wait_until
from tests.support.tiny import CHAT_TEMPLATE, reference_model, save_adapter

SECONDS = float(os.environ.get("MANYLORA_SOAK_SECONDS", 600))
HANG_SECONDS = 120
PORTS, S3_PORT = (8001, 8002), 9000
TENANTS = "".join(
    f"{name}: {{keys: {name}, adapters: {name}/*, load: true}}\n" for name in ("red", "blue")
)
MESSAGES = [{"role": "user", "content": "Hello"}]


class Fleet:
    """Starts a replica again when it has exited, as an orchestrator would."""

    def __init__(self, stack, base, root, s3):
        self.stack, self.base, self.root, self.s3, self.logs = stack, base, root, s3, []
        self.replicas = [self.start(number) for number in range(2)]
        flags = [word for replica in self.replicas for word in ("--replica", replica.url)]
        route = serve(
            *flags,
            "--tenants",
            root / "tenants.yaml",
            api_key="operator",
            command=("-m", "manylora", "route"),
        )
        self.router = stack.enter_context(route)

    def start(self, number):
        flags = [
            "--port",
            PORTS[number],
            "--tenants",
            self.root / "tenants.yaml",
            "--allow-runtime-lora",
        ]
        flags += [
            "--adapter-source",
            "s3://adapters/all",
            "--download-dir",
            self.root / f"disk/{number}",
        ]
        flags += [
            "--disk-cache-size",
            "300KiB",
            "--adapter-memory",
            "300KiB",
            "--host-adapter-memory",
            "0",
        ]
        flags += ["--kv-cache-memory-bytes", "1MiB"]
        return self.stack.enter_context(serve(self.base, *flags, api_key="operator", wait=False))

    def children(self, number, module):
        return [child for child in self.replicas[number].descendants() if module in child.cmdline()]

    async def lose_second(self, process, number):
        """Returns how long the replica took to exit."""
        start, replica = time.monotonic(), self.replicas[1]
        process.send_signal(number)
        await asyncio.to_thread(replica.process.wait, 70)
        seconds = time.monotonic() - start
        self.logs.append(replica.log())
        self.replicas[1] = self.start(1)
        await asyncio.to_thread(lambda: self.replicas[1].url)
        return seconds

    async def engine_stopped(self):
        assert (
            await self.lose_second(*self.children(1, "manylora.engine.process"), signal.SIGSTOP)
            < 60
        )

    async def engine_killed(self):
        await self.lose_second(*self.children(1, "manylora.engine.process"), signal.SIGKILL)

    async def replica_killed(self):
        await self.lose_second(self.replicas[1].process, signal.SIGKILL)

    async def replica_stopped(self):
        await paused(self.replicas[1].process, 40)

    async def s3_silent(self):
        await paused(self.s3, 40)

    async def sandboxes_stopped(self, number=signal.SIGSTOP):
        for sandbox in self.children(0, "manylora.chat.sandbox") + self.children(
            1, "manylora.chat.sandbox"
        ):
            sandbox.send_signal(number)
        await asyncio.sleep(15)

    async def sandboxes_killed(self):
        await self.sandboxes_stopped(signal.SIGKILL)

    async def disk_full(self):
        filler = self.root / "disk/filler"
        with filler.open("wb", buffering=0) as file:
            for _ in range(200):  # again and again, since evictions free room
                with contextlib.suppress(OSError):
                    while file.write(bytes(4096)):
                        pass
                await asyncio.sleep(0.1)
        filler.unlink()

    def resident_mib(self):
        processes = [psutil.Process(each.process.pid) for each in (self.router, self.replicas[0])]
        return [
            each.memory_info().rss / 2**20
            for each in processes + self.children(0, "manylora.engine.process")
        ]


async def paused(process, seconds):
    process.send_signal(signal.SIGSTOP)
    try:
        await asyncio.sleep(seconds)
    finally:
        process.send_signal(signal.SIGCONT)


class Traffic:
    def __init__(self, base, folders):
        chat = AutoTokenizer.from_pretrained(base).apply_chat_template(
            MESSAGES, add_generation_prompt=True
        )
        self.digests = [identify("", folder).digest for folder in folders]
        self.expected = {}
        for digest, folder in zip(self.digests, folders, strict=True):
            model = reference_model(base, folder)
            self.expected[digest] = [
                greedy_logprobs(model, prompt) for prompt in (*PROMPTS, chat["input_ids"])
            ]
        assert len({round(sum(values[0]), 2) for values in self.expected.values()}) == len(folders)
        self.seen, self.causes, self.longest = Counter(), Counter(), 0.0

    async def user(self, url, seed, done):
        rng, tenant = random.Random(seed), ("red", "blue")[seed % 2]
        headers = {"authorization": f"Bearer {tenant}"}
        async with httpx.AsyncClient(
            base_url=url, headers=headers, timeout=None, trust_env=False
        ) as client:
            while not done.is_set():
                action, start = (
                    rng.choices([self.ask, self.swap, self.leave], [20, 1, 2])[0],
                    time.monotonic(),
                )
                async with asyncio.timeout(HANG_SECONDS):
                    self.seen[await action(client, rng, tenant)] += 1
                self.longest = max(self.longest, time.monotonic() - start)
                await asyncio.sleep(rng.uniform(0.2, 0.8))

    async def ask(self, client, rng, tenant, number=None):
        number = rng.randrange(-1, len(self.digests)) if number is None else number
        name = f"{tenant}/{number}" if number >= 0 else f"{tenant}/swapped"
        index, stream = rng.randrange(len(PROMPTS) + 1), rng.random() < 0.5
        body = {
            "model": name,
            "max_tokens": NEW_TOKENS,
            "temperature": 0,
            "stream": stream,
            "ignore_eos": True,
        }
        if chats := index == len(PROMPTS):
            answer = await client.post(
                "/v1/chat/completions", json=body | {"messages": MESSAGES, "logprobs": True}
            )
        else:
            answer = await client.post(
                "/v1/completions", json=body | {"prompt": PROMPTS[index], "logprobs": 0}
            )
        if answer.status_code != 200:
            return self.refused(answer, (404, 502, 503) if number < 0 else (502, 503))
        events = [
            json.loads(line[6:]) for line in answer.text.splitlines() if line.startswith("data: {")
        ]
        parts = events if stream else [answer.json()]
        if "error" in parts[-1]:
            return "broke off"
        reported, digest = parse_identity(answer.headers[ADAPTER_HEADER])
        assert reported == name and (number < 0 or digest == self.digests[number])
        tables = [table for part in parts if (table := part["choices"][0]["logprobs"])]
        values = [each["logprob"] for table in tables for each in table["content"]] if chats else []
        values += [] if chats else [value for table in tables for value in table["token_logprobs"]]
        assert values == pytest.approx(self.expected[digest][index], abs=1e-3)
        return "checked"

    async def swap(self, client, rng, tenant):
        path = f"s3://adapters/all/{tenant}/{rng.randrange(len(self.digests))}"
        body = {"lora_name": f"{tenant}/swapped", "lora_path": path, "load_inplace": True}
        answer = await client.post("/v1/load_lora_adapter", json=body)
        return "swapped" if answer.status_code == 200 else self.refused(answer, (502, 503))

    async def leave(self, client, rng, tenant):
        body = {
            "model": f"{tenant}/0",
            "prompt": "Hi",
            "max_tokens": 400,
            "ignore_eos": True,
            "stream": True,
        }
        async with client.stream("POST", "/v1/completions", json=body) as answer:
            assert answer.status_code in (200, 502, 503)
        return "left"

    def refused(self, answer, allowed):
        assert answer.status_code in allowed, answer.text
        message = answer.json()["error"]["message"]
        assert "No replica" not in message or "swapped" in message, (
            "the first replica is up, and has the source"
        )
        self.causes[answer.status_code, message[:70]] += 1
        return "refused"


@pytest.mark.timeout(1700)
async def test_faults(tiny_llama, tmp_path, monkeypatch):
    settings = {
        "AWS_ACCESS_KEY_ID": "none",
        "AWS_SECRET_ACCESS_KEY": "none",
        "AWS_DEFAULT_REGION": "us-east-1",
    }
    settings |= {
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{S3_PORT}",
    }
    for name, value in settings.items():
        monkeypatch.setenv(name, value)
    folders = [
        save_adapter(tiny_llama, tmp_path / str(seed), seed=seed, r=4 + seed) for seed in range(10)
    ]
    for folder in folders[::2]:
        (folder / "chat_template.jinja").write_text(
            CHAT_TEMPLATE + "{# its own, so rendered in the sandbox #}"
        )
    (tmp_path / "tenants.yaml").write_text(TENANTS)
    (tmp_path / "disk").mkdir()
    traffic = Traffic(tiny_llama, folders)
    with contextlib.ExitStack() as stack:
        subprocess.run(
            ["mount", "-t", "tmpfs", "-o", "size=8m", "none", tmp_path / "disk"], check=True
        )
        stack.callback(subprocess.run, ["umount", "--lazy", tmp_path / "disk"])
        moto = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(S3_PORT)]
        s3 = stack.enter_context(
            subprocess.Popen(moto, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        )
        stack.callback(s3.kill)
        wait_until(lambda: psutil.Process(s3.pid).net_connections())
        bucket = Bucket(boto3.client("s3"), "adapters")
        for tenant in "red", "blue":
            for folder in folders:
                bucket.upload(folder, f"all/{tenant}/{folder.name}")
        fleet = Fleet(stack, tiny_llama, tmp_path, s3)
        wait_until(lambda: fleet.router.http.get("/health").status_code == 200)

        faults = [
            fleet.engine_stopped,
            fleet.engine_killed,
            fleet.replica_killed,
            fleet.replica_stopped,
        ]
        faults += [
            fleet.s3_silent,
            fleet.sandboxes_stopped,
            fleet.sandboxes_killed,
            fleet.disk_full,
        ]
        rng, done, sizes, struck = random.Random(0), asyncio.Event(), [], []
        async with asyncio.TaskGroup() as tasks:
            for seed in range(6):
                tasks.create_task(traffic.user(fleet.router.url, seed, done))
            deadline = time.monotonic() + SECONDS
            while time.monotonic() < deadline:
                if not len(struck) % len(faults):
                    rng.shuffle(faults)
                await asyncio.sleep(10)
                sizes.append(fleet.resident_mib())
                struck.append((fault := faults[len(struck) % len(faults)]).__name__)
                await fault()
            done.set()
        print(
            f"\n{struck}\n{dict(traffic.seen)}; the longest took {traffic.longest:.0f} s",
            *traffic.causes.items(),
            sep="\n",
        )
        print(
            "MiB of the router, the first replica and its engine:",
            [[round(x) for x in each] for each in sizes],
        )

        await asyncio.sleep(20)  # for the router to bring the replicas into line
        async with httpx.AsyncClient(
            base_url=fleet.router.url, headers={"x-api-key": "red"}, timeout=60
        ) as client:
            assert {
                await traffic.ask(client, rng, "red", number) for number in range(len(folders))
            } == {"checked"}
        for replica in fleet.replicas:
            assert (
                replica.metric("vllm:num_requests_running")
                == replica.metric("vllm:num_requests_waiting")
                == 0
            )
        assert traffic.seen["checked"] > 4 * traffic.seen["refused"]
        assert "Traceback" not in "".join(
            fleet.logs + [each.log() for each in (fleet.router, *fleet.replicas)]
        )
        early, late = sizes[len(sizes) // 3], sizes[-1]
        assert max(after - before for before, after in zip(early, late, strict=True)) < 10
