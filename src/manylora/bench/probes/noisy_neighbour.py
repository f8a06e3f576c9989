"""How long a quiet tenant waits for its first token, beside a tenant that sends costly requests.

Flags that are not listed here go to `manylora serve`. The noisy tenant runs in a process of its
own. Of up to 16 cores, the engine gets the first half, and the front end and both clients the rest.
"""

import argparse
import asyncio
import gc
import math
import multiprocessing
import os
import random
import re
import shutil
import socket
import statistics
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import Any

import aiohttp

from manylora.bench.flags import count, number
from manylora.bench.probes import noise
from manylora.bench.processes import SystemFailedError
from manylora.bench.record import Recorder
from manylora.bench.report import distribution_text
from manylora.bench.shapes import SHAPES
from manylora.bench.subject import Subject, open_subject, write_adapters, write_config
from manylora.bench.summary import distribution
from manylora.bench.systems.server import start_server
from manylora.bench.vocabulary import write_tokenizer
from manylora.bench.workloads import AdapterId
from manylora.errors import ConfigError

SUMMARY = "a quiet tenant's time to its first token, beside a noisy one"

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOL_SHAPE = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "vocab_size": 49152,
    "max_position_embeddings": 8192,
    "tie_word_embeddings": True,
    "torch_dtype": "bfloat16",
}
TENANTS = "quiet: {keys: quiet, adapters: quiet}\nnoisy: {keys: noisy, adapters: noisy*}\n"
PROMPT_TOKENS = 32


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(serve_flags=[])
    add = parser.add_argument
    add("--samples", type=count, default=100, help="default: %(default)s")
    add("--step-tokens", type=count, default=256, help="default: %(default)s")
    add(
        "--pause",
        type=float,
        default=1,
        help="the most seconds between the quiet tenant's requests",
    )
    add(
        "--seconds",
        type=number,
        default=math.inf,
        help="end the noise after this long, samples or not",
    )
    add(
        "--shape",
        choices=("smollm2-135m", "llama-3.2-1b", "qwen3-4b", "llama-3.1-8b"),
        help="a model with random weights, which needs no network",
    )
    add(
        "--examples",
        type=Path,
        default=Path("examples/adapters"),
        metavar="DIR",
        help="the example adapters, used without --shape (default: %(default)s)",
    )


def run(args: argparse.Namespace, scratch: Path, recorder: Recorder) -> None:
    if not args.shape and not (args.examples / "sql").is_dir():
        raise ConfigError(
            f"{args.examples} does not hold the example adapters. Run this in manylora's clone, or "
            "give --examples or --shape."
        )
    if not noise.HAS_S3:
        print("boto3 is not installed, so the noise lacks the names in a silent bucket.")
    scratch.mkdir(parents=True, exist_ok=True)
    # The bucket is a socket that takes connections and never answers.
    with (
        tempfile.TemporaryDirectory(dir=scratch) as folder,
        socket.create_server(("127.0.0.1", 0)) as bucket,
    ):
        arguments = _write_files(Path(folder), args)
        arguments += ["--shutdown-timeout", "0", "--max-num-batched-tokens", str(args.step_tokens)]
        cores = sorted(os.sched_getaffinity(0))[:16]
        engine_cores = cores[: max(len(cores) // 2, 1)]
        os.sched_setaffinity(0, cores[len(cores) // 2 :])
        env = _environment(bucket.getsockname()[1], threads=len(engine_cores))
        with start_server([*arguments, *args.serve_flags], scratch, env) as server:
            [engine] = [
                each for each in server.family() if "manylora.engine.process" in each.cmdline()
            ]
            for thread in engine.threads():
                os.sched_setaffinity(thread.id, engine_cores)
            asyncio.run(_measure(server.url, args, recorder))


def _write_files(folder: Path, args: argparse.Namespace) -> list[str]:
    """Write the model, the adapters and the tenants, and return the arguments that serve them."""
    if args.shape:
        config = SMOL_SHAPE if args.shape == "smollm2-135m" else SHAPES[args.shape]
        subject = _random_model(folder, config)
        adapters = [AdapterId(8, 0), AdapterId(8, 1)]
        write_adapters(subject, adapters)
        quiet, noisy = map(subject.adapter_folder, adapters)
        arguments = ["serve", str(subject.folder), "--load-format", "dummy"]
    else:
        quiet = args.examples / "sql"
        noisy = args.examples / "json"
        arguments = ["serve", MODEL]

    source = folder / "source"
    shutil.copytree(quiet, source / "quiet")
    shutil.copytree(noisy, source / "noisy")
    for name in noise.LOOPING_ADAPTERS:
        shutil.copytree(noisy, source / name)
        (source / name / "chat_template.jinja").write_text(noise.LOOPING_TEMPLATE + name)
    (folder / "tenants.yaml").write_text(TENANTS)
    arguments += ["--tenants", str(folder / "tenants.yaml"), "--adapter-source", str(source)]
    if noise.HAS_S3:
        arguments.append("s3://silent/adapters")
    return arguments


def _random_model(folder: Path, config: Any) -> Subject:
    model = write_config(folder / "model", config)
    write_tokenizer(model, config["vocab_size"], config["model_type"])
    return open_subject(str(model), folder, "cpu", "bfloat16")


def _environment(bucket_port: int, threads: int) -> dict[str, str]:
    env = {name: value for name, value in os.environ.items() if not name.startswith("AWS_")}
    return env | {
        "AWS_ACCESS_KEY_ID": "none",
        "AWS_SECRET_ACCESS_KEY": "none",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{bucket_port}",
        "AWS_EC2_METADATA_DISABLED": "true",
        "OMP_NUM_THREADS": str(threads),
    }


async def _measure(url: str, args: argparse.Namespace, recorder: Recorder) -> None:
    gc.freeze()  # a full collection in this client would count as the server's delay
    context = multiprocessing.get_context("spawn")
    async with noise.tenant_session(url, "quiet") as client:
        quiet = _QuietTenant(client)
        await quiet.sample(3, pause=0)
        times, _ = await quiet.sample(args.samples, args.pause / 10, args.seconds / 4)
        idle = distribution(times)
        recorder.add(
            {"case": "idle", "ttft_ms": idle}, f"First token, idle: {distribution_text(idle)}"
        )
        step_alone = statistics.median(
            [await quiet.first_token_ms(args.step_tokens) for _ in range(5)]
        )

        stop = context.Event()
        noisy = context.Process(target=noise.make_noise, args=[url, stop])
        noisy.start()
        try:
            await asyncio.sleep(5)
            interval_ms = min(max(step_alone / 20, 5), 50)  # a step is timed to within this
            watching = asyncio.create_task(quiet.watch(interval_ms / 1000))
            times, steps = await quiet.sample(args.samples, args.pause, args.seconds)
            watching.cancel()
        finally:
            stop.set()
            noisy.join()

    ttft = distribution(times)
    step = distribution(quiet.step_ms or [step_alone])
    health = distribution(quiet.health_ms)
    by_steps = dict(sorted(Counter(steps).items()))
    aim = 2 * idle["p99"] + step_alone
    verdict = "met" if ttft["p99"] <= aim else "missed"
    recorder.add(
        {
            "case": "noise",
            "ttft_ms": ttft,
            "requests_by_steps": by_steps,
            "step_alone_ms": step_alone,
            "step_ms": step,
            "aim_ms": aim,
            "health_ms": health,
        },
        f"First token, in the noise: {distribution_text(ttft)}",
        f"Those requests by the steps that they took: {by_steps}",
        f"A full step: {step_alone:.0f} ms for one prompt alone; in the noise, "
        f"{distribution_text(step)}",
        f"Twice the idle p99 and a full step: {aim:.0f} ms, {verdict}",
        f"/health meanwhile: {distribution_text(health)}",
    )


class _QuietTenant:
    def __init__(self, client: aiohttp.ClientSession) -> None:
        self._client = client
        self._rng = random.Random(1)
        self.health_ms: list[float] = []
        self.step_ms: list[float] = []

    async def first_token_ms(self, prompt_tokens: int) -> float:
        prompt = noise.random_tokens(self._rng, prompt_tokens)
        body = {"model": "quiet", "prompt": prompt, "max_tokens": 1, "stream": True}
        start = time.perf_counter()
        async with self._client.post("/v1/completions", json=body) as response:
            elapsed = time.perf_counter() - start  # the head comes with the first token
            text = await response.text()
        if response.status != 200:
            raise SystemFailedError(f"The quiet tenant got HTTP {response.status}: {text}")
        return 1000 * elapsed

    async def sample(
        self, requests: int, pause: float, seconds: float = math.inf
    ) -> tuple[list[float], list[int]]:
        """Return each request's ms to its first token, and the steps that ended meanwhile."""
        times: list[float] = []
        steps = []
        deadline = time.monotonic() + seconds
        while len(times) < requests and time.monotonic() < deadline:
            await asyncio.sleep(self._rng.uniform(0, pause))
            steps_before, _ = await self._scrape()
            times.append(await self.first_token_ms(PROMPT_TOKENS))
            steps_after, _ = await self._scrape()
            steps.append(steps_after - steps_before)
        return times, steps

    async def watch(self, interval: float) -> None:
        """Time /health, and the steps for as long as the engine has work, until cancelled."""
        last_steps, _ = await self._scrape()
        last_step_at = None
        while True:
            start = time.perf_counter()
            async with self._client.get("/health"):
                self.health_ms.append(1000 * (time.perf_counter() - start))
            steps, is_busy = await self._scrape()
            now = time.perf_counter()
            if steps > last_steps:
                if last_step_at is not None:
                    self.step_ms.append(1000 * (now - last_step_at) / (steps - last_steps))
                last_steps = steps
                last_step_at = now
            if not is_busy:
                last_step_at = None
            await asyncio.sleep(interval)

    async def _scrape(self) -> tuple[int, bool]:
        """Return how many steps the engine has made, and whether it has any request."""
        async with self._client.get("/metrics") as response:
            text = await response.text()
        requests = _metric(text, "num_requests_running") + _metric(text, "num_requests_waiting")
        return int(_metric(text, "iteration_tokens_total_count")), requests > 0


def _metric(text: str, name: str) -> float:
    found = re.search(rf"(?m)^vllm:{name}\b.* (\S+)", text)
    if found is None:
        raise SystemFailedError(f"/metrics has no vllm:{name}.")
    return float(found[1])
