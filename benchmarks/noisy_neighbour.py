"""How long a quiet tenant waits for its first token, beside a tenant that sends the costliest
requests we know.

    python benchmarks/noisy_neighbour.py [--samples 100] [--step-tokens 256] [--shape NAME] [FLAGS OF manylora serve]

The noisy tenant runs in a process of its own, and sends each kind of request again a second after
its last answer. Of up to 16 cores, the engine gets the first half, and the front end and both
clients the rest.
"""

import argparse
import asyncio
import importlib.util
import json
import math
import multiprocessing
import os
import random
import re
import shutil
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import aiohttp
import numpy as np
import psutil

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
HAS_S3 = importlib.util.find_spec("boto3") is not None
ADAPTERS = Path(__file__).parents[1] / "examples/adapters"
TENANTS = "quiet: {keys: quiet, adapters: quiet}\nnoisy: {keys: noisy, adapters: noisy*}\n"
LOOP = "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}"
PROMPT_TOKENS = 32


def tokens(rng, count):
    return [rng.randrange(1000, 40_000) for _ in range(count)]


def noise(rng):
    """For each kind: its route, a function that gives a body, and how long the client waits before
    it leaves.
    """

    def body(**fields):
        return json.dumps({"model": "noisy"} | fields).encode()

    def fixed(data):
        return lambda: data

    def huge(field, item, count):
        return fixed(b'{"model":"noisy","%b":[%b]}' % (field, ((item + b",") * count)[:-1]))

    def echo(n):  # urgent, or it would wait behind the tenant's 2,048 sequences until the end
        return lambda: body(
            prompt=tokens(rng, 2000), n=n, echo=True, logprobs=20, max_tokens=1, priority=-1
        )

    def enum():
        return body(
            prompt="Pick",
            n=64,
            guided_json={"enum": [f"{rng.getrandbits(28):x}" for _ in range(20_000)]},
        )

    complete, hello = "/v1/completions", [{"role": "user", "content": "Hello"}]
    kinds = {
        "16 prompts, n 128": (
            complete,
            fixed(body(prompt=list("abcdefghijklmnop"), n=128, max_tokens=64)),
            None,
        ),
        "priority -1": (complete, lambda: body(prompt=tokens(rng, 500), priority=-1), None),
        "echo with logprobs, n 128": (complete, echo(128), None),
        "the same at n 64, within the limit": (complete, echo(64), None),
        "11 million lists": (complete, huge(b"ignored", b"[]", 11_000_000), None),
        "10 million ids to detokenize": ("/detokenize", huge(b"tokens", b"1", 10_000_000), None),
        "16 million ids": (complete, huge(b"prompt", b"1", 16_000_000), None),
        "31 long texts": (
            complete,
            fixed(body(prompt=[f"{n:2} " + "word " * 199_999 for n in range(31)])),
            None,
        ),
        "20,000-value enum, then gone": (complete, enum, 1),
    }
    for number in range(4):
        looping = fixed(body(model=f"noisy-loop-{number}", messages=hello))
        kinds[f"looping template {number}"] = "/v1/chat/completions", looping, None
    for number in range(16 if HAS_S3 else 0):
        kinds[f"cold name {number}"] = (
            complete,
            fixed(body(model=f"noisy-cold-{number}", prompt="Hi")),
            None,
        )
    return kinds


def session(url, key):
    headers = {"authorization": f"Bearer {key}", "content-type": "application/json"}
    return aiohttp.ClientSession(url, headers=headers, timeout=aiohttp.ClientTimeout())


async def be_noisy(url, stop):
    outcomes = Counter()

    async def repeat(client, kind, path, make_body, patience):
        while True:
            try:
                async with asyncio.timeout(patience), client.post(path, data=make_body()) as answer:
                    async for _ in answer.content.iter_any():
                        pass
                    outcomes[
                        re.sub(r" \d+$", "", kind) if kind.startswith(("cold", "loop")) else kind,
                        answer.status,
                    ] += 1
            except TimeoutError:
                outcomes[kind, "left"] += 1
            await asyncio.sleep(1)

    async with session(url, "noisy") as client:
        tasks = [
            asyncio.create_task(repeat(client, kind, *rest))
            for kind, rest in noise(random.Random(0)).items()
        ]
        await asyncio.to_thread(stop.wait)
        for task in tasks:
            task.cancel()
    for (kind, status), count in sorted(outcomes.items(), key=str):
        print(f"  the noisy tenant's {kind}: {count} times {status}")


def run_noisy(url, stop):
    asyncio.run(be_noisy(url, stop))


async def first_token_ms(client, prompt, **fields):
    body = {"model": "quiet", "prompt": prompt, "max_tokens": 1, "stream": True} | fields
    start = time.perf_counter()
    # The head comes with the first token.
    async with client.post("/v1/completions", json=body) as answer:
        elapsed = 1000 * (time.perf_counter() - start)
        assert answer.status == 200, await answer.text()
        await answer.read()
    return elapsed


async def sample(client, rng, count, pause, seconds=math.inf):
    """For each request: the milliseconds to its first token, and the steps that ended meanwhile,
    its own included.
    """
    times, steps, deadline = [], [], time.monotonic() + seconds
    while len(times) < count and time.monotonic() < deadline:
        await asyncio.sleep(rng.uniform(0, pause))
        before, _ = await scrape(client)
        times.append(await first_token_ms(client, tokens(rng, PROMPT_TOKENS)))
        steps.append((await scrape(client))[0] - before)
    return times, steps


def summary(times):
    p50, p99 = np.percentile(times, [50, 99])
    return f"p50 {p50:.0f} ms, p99 {p99:.0f} ms, longest {max(times):.0f} ms, of {len(times)}"


async def watch(client, interval, waits, lengths):
    """How long /health takes, and how long the steps take while the engine has work, both in
    milliseconds.
    """
    last, since = (await scrape(client))[0], None
    while True:
        start = time.perf_counter()
        async with client.get("/health"):
            waits.append(1000 * (time.perf_counter() - start))
        (steps, is_busy), now = await scrape(client), time.perf_counter()
        if steps > last:
            lengths += [1000 * (now - since) / (steps - last)] if since else []
            last, since = steps, now
        since = since if is_busy else None
        await asyncio.sleep(interval)


async def scrape(client):
    """How many steps the engine has made, and whether it has any request."""
    async with client.get("/metrics") as answer:
        text = await answer.text()
    names = "iteration_tokens_total_count", "num_requests_running", "num_requests_waiting"
    steps, running, waiting = (
        float(re.search(rf"(?m)^vllm:{name}\b.* (\S+)", text)[1]) for name in names
    )
    return int(steps), running + waiting > 0


async def measure(url, args):
    rng, context = random.Random(1), multiprocessing.get_context("spawn")
    async with session(url, "quiet") as client:
        await sample(client, rng, 3, 0)
        idle, _ = await sample(client, rng, args.samples, args.pause / 10, args.seconds / 4)
        print(f"First token, idle: {summary(idle)}", flush=True)
        alone = statistics.median(
            [await first_token_ms(client, tokens(rng, args.step_tokens)) for _ in range(5)]
        )
        noisy = context.Process(target=run_noisy, args=[url, stop := context.Event()])
        noisy.start()
        try:
            await asyncio.sleep(5)
            interval = np.clip(alone / 20, 5, 50) / 1000  # a step's length is known to within this
            health = asyncio.create_task(watch(client, interval, waits := [], lengths := []))
            beside, steps = await sample(client, rng, args.samples, args.pause, args.seconds)
            health.cancel()
        finally:
            stop.set()
            noisy.join()
    bound = 2 * np.percentile(idle, 99) + np.percentile(lengths or [alone], 99)
    verdict = "met" if np.percentile(beside, 99) <= bound else "missed"
    print(f"First token, in the noise: {summary(beside)}")
    print(f"Those requests by the steps that they took: {dict(sorted(Counter(steps).items()))}")
    print(
        f"A full step: {alone:.0f} ms for one prompt alone; in the noise, "
        f"{summary(lengths or [alone])}"
    )
    print(f"Twice the idle p99 and the p99 of a step in the noise: {bound:.0f} ms, {verdict}")
    print(f"/health meanwhile: {summary(waits)}")


def random_model(folder, shape):
    """The arguments of manylora serve that name it, and the folders of two adapters for it."""
    from manylora.bench.subject import SHAPES, open_subject, write_adapters
    from manylora.bench.traffic.vocabulary import write_tokenizer
    from manylora.bench.workloads import AdapterId

    config = {"smollm2-135m": SMOL_SHAPE, **SHAPES}[shape]
    (base := folder / "model").mkdir()
    (base / "config.json").write_text(json.dumps(config))
    write_tokenizer(base, config["vocab_size"], config["model_type"])
    subject, adapters = (
        open_subject(str(base), folder, "cpu", "bfloat16"),
        [AdapterId(8, n) for n in range(2)],
    )
    write_adapters(subject, adapters)
    return [str(base), "--load-format", "dummy"], *map(subject.adapter_folder, adapters)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0], allow_abbrev=False)
    parser.add_argument("--samples", type=int, default=100)
    parser.add_argument("--step-tokens", type=int, default=256)
    parser.add_argument(
        "--pause",
        type=float,
        default=1,
        help="the most seconds between the quiet tenant's requests",
    )
    parser.add_argument(
        "--seconds",
        type=float,
        default=math.inf,
        help="end the noise after this long, samples or not",
    )
    shapes = "smollm2-135m", "llama-3.2-1b", "qwen3-4b", "llama-3.1-8b"
    parser.add_argument(
        "--shape", choices=shapes, help="a model with random weights, which needs no network"
    )
    args, flags = parser.parse_known_args()
    if not HAS_S3:
        print("boto3 is not installed, so the noise lacks the names in a silent bucket.")
    # The bucket is a socket that takes connections and never answers.
    with tempfile.TemporaryDirectory() as folder, socket.create_server(("127.0.0.1", 0)) as silent:
        source, log = Path(folder, "source"), Path(folder, "log")
        real = [MODEL], ADAPTERS / "sql", ADAPTERS / "json"
        model, quiet, noisy = random_model(Path(folder), args.shape) if args.shape else real
        shutil.copytree(quiet, source / "quiet")
        for name in "noisy", *(f"noisy-loop-{number}" for number in range(4)):
            shutil.copytree(noisy, source / name)
            if "loop" in name:
                (source / name / "chat_template.jinja").write_text(LOOP + name)
        Path(folder, "tenants.yaml").write_text(TENANTS)
        environment = {
            name: value for name, value in os.environ.items() if not name.startswith("AWS_")
        }
        environment |= {
            "AWS_ACCESS_KEY_ID": "none",
            "AWS_SECRET_ACCESS_KEY": "none",
            "AWS_DEFAULT_REGION": "us-east-1",
        }
        environment |= {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{silent.getsockname()[1]}"}
        cores = sorted(os.sched_getaffinity(0))[:16]
        engines, others = cores[: max(len(cores) // 2, 1)], cores[len(cores) // 2 :]
        os.sched_setaffinity(0, others)
        environment |= {"AWS_EC2_METADATA_DISABLED": "true", "OMP_NUM_THREADS": str(len(engines))}
        command = [
            sys.executable,
            "-m",
            "manylora",
            "serve",
            *model,
            "--port",
            "0",
            "--shutdown-timeout",
            "0",
        ]
        command += ["--tenants", f"{folder}/tenants.yaml", "--adapter-source", str(source)]
        command += ["s3://silent/adapters"] if HAS_S3 else []
        command += ["--max-num-batched-tokens", str(args.step_tokens), *flags]
        with (
            log.open("w") as output,
            subprocess.Popen(command, stderr=output, env=environment) as server,
        ):
            try:
                while not (listening := re.search(r"Listening on (\S+)\n", log.read_text())):
                    assert server.poll() is None, log.read_text()
                    time.sleep(0.2)
                children = psutil.Process(server.pid).children()
                [engine] = [
                    child for child in children if "manylora.engine.process" in child.cmdline()
                ]
                for thread in engine.threads():
                    os.sched_setaffinity(thread.id, engines)
                asyncio.run(measure(listening[1], args))
            finally:
                server.terminate()


if __name__ == "__main__":
    main()
