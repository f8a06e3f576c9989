"""How long a quiet tenant waits for its first token, beside a tenant that sends the costliest requests we know.

    python benchmarks/noisy_neighbour.py [--samples 100] [--step-tokens 256] [FLAGS OF manylora serve]

The noisy tenant runs in a process of its own, and sends each kind of request again a second after its last answer.
The engine gets the first half of the cores, and the front end and both clients the rest.
"""

import argparse
import asyncio
import itertools
import json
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
ADAPTERS = Path(__file__).parents[1] / "examples/adapters"
TENANTS = "quiet: {keys: quiet, adapters: quiet}\nnoisy: {keys: noisy, adapters: noisy*}\n"
LOOP = "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}"
PROMPT_TOKENS = 32


def tokens(rng, count):
    return [rng.randrange(1000, 40_000) for _ in range(count)]


def noise(rng):
    """For each kind: its route, a function that gives a body, and how long the client waits before it leaves."""

    def body(**fields):
        return json.dumps({"model": "noisy"} | fields).encode()

    def fixed(data):
        return lambda: data

    def huge(field, item, count):
        return fixed(b'{"model":"noisy","%b":[%b]}' % (field, ((item + b",") * count)[:-1]))

    def echo(n):
        return lambda: body(prompt=tokens(rng, 2000), n=n, echo=True, logprobs=20, max_tokens=1)

    def enum():
        return body(prompt="Pick", n=64, guided_json={"enum": [f"{rng.getrandbits(28):x}" for _ in range(20_000)]})

    complete, hello = "/v1/completions", [{"role": "user", "content": "Hello"}]
    kinds = {
        "16 prompts, n 128": (complete, fixed(body(prompt=list("abcdefghijklmnop"), n=128, max_tokens=64)), None),
        "priority -1": (complete, lambda: body(prompt=tokens(rng, 500), priority=-1), None),
        "echo with logprobs, n 128": (complete, echo(128), None),
        "the same at n 64, within the limit": (complete, echo(64), None),
        "11 million lists": (complete, huge(b"ignored", b"[]", 11_000_000), None),
        "10 million ids to detokenize": ("/detokenize", huge(b"tokens", b"1", 10_000_000), None),
        "16 million ids": (complete, huge(b"prompt", b"1", 16_000_000), None),
        "31 long texts": (complete, fixed(body(prompt=[f"{n:2} " + "word " * 199_999 for n in range(31)])), None),
        "20,000-value enum, then gone": (complete, enum, 1),
    }
    for number in range(4):
        looping = fixed(body(model=f"noisy-loop-{number}", messages=hello))
        kinds[f"looping template {number}"] = "/v1/chat/completions", looping, None
    for number in range(16):
        kinds[f"cold name {number}"] = complete, fixed(body(model=f"noisy-cold-{number}", prompt="Hi")), None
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
                        re.sub(r" \d+$", "", kind) if kind.startswith(("cold", "loop")) else kind, answer.status
                    ] += 1
            except TimeoutError:
                outcomes[kind, "left"] += 1
            await asyncio.sleep(1)

    async with session(url, "noisy") as client:
        tasks = [asyncio.create_task(repeat(client, kind, *rest)) for kind, rest in noise(random.Random(0)).items()]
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
    async with client.post("/v1/completions", json=body) as answer:  # the head comes with the first token
        elapsed = 1000 * (time.perf_counter() - start)
        assert answer.status == 200, await answer.text()
        await answer.read()
    return elapsed


async def sample(client, rng, count):
    """The p50 and p99 of the milliseconds to a first token, and of the steps that ended meanwhile, its own included."""
    times, steps = [], []
    for _ in range(count):
        await asyncio.sleep(rng.uniform(0, 1))
        before = await count_steps(client)
        times.append(await first_token_ms(client, tokens(rng, PROMPT_TOKENS)))
        steps.append(await count_steps(client) - before)
    return (
        "p50 {:.0f} ms, p99 {:.0f} ms".format(*np.percentile(times, [50, 99])),
        np.percentile(times, 99),
        Counter(steps),
    )


async def watch(client, waits, steps):
    """How long /health takes, and when the engine's count of steps goes up."""
    last = None
    while True:
        start = time.perf_counter()
        async with client.get("/health"):
            waits.append(1000 * (time.perf_counter() - start))
        if last != (last := await count_steps(client)):
            steps.append((time.perf_counter(), last))
        await asyncio.sleep(0.05)


async def count_steps(client):
    async with client.get("/metrics") as answer:
        return float(re.search(r"iteration_tokens_total_count.* (\S+)", await answer.text())[1])


async def measure(url, samples, step_tokens):
    rng, context = random.Random(1), multiprocessing.get_context("spawn")
    async with session(url, "quiet") as client:
        await sample(client, rng, 3)
        idle = await sample(client, rng, samples)
        alone = statistics.median([await first_token_ms(client, tokens(rng, step_tokens)) for _ in range(5)])
        noisy = context.Process(target=run_noisy, args=[url, stop := context.Event()])
        noisy.start()
        try:
            await asyncio.sleep(5)
            health = asyncio.create_task(watch(client, waits := [], ends := []))
            beside = await sample(client, rng, samples)
            health.cancel()
        finally:
            stop.set()
            noisy.join()
    lengths = [1000 * (t1 - t0) / (n1 - n0) for (t0, n0), (t1, n1) in itertools.pairwise(ends)]
    full = np.percentile(lengths, 99)
    print(f"First token, idle: {idle[0]}")
    print(f"Beside the noisy tenant: {beside[0]}; requests by the steps that they took: {dict(beside[2])}")
    print(f"A full step: {alone:.0f} ms for one prompt alone; in the noise, p99 {full:.0f} ms of {len(lengths)} steps")
    print(f"Twice the idle p99 and a full step in the noise: {2 * idle[1] + full:.0f} ms")
    print(f"/health meanwhile: p99 {np.percentile(waits, 99):.0f} ms, longest {max(waits):.0f} ms")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--samples", type=int, default=100)
    parser.add_argument("--step-tokens", type=int, default=256)
    args, flags = parser.parse_known_args()
    # The bucket is a socket that takes connections and never answers.
    with tempfile.TemporaryDirectory() as folder, socket.create_server(("127.0.0.1", 0)) as silent:
        source, log = Path(folder, "source"), Path(folder, "log")
        shutil.copytree(ADAPTERS / "sql", source / "quiet")
        for name in "noisy", *(f"noisy-loop-{number}" for number in range(4)):
            shutil.copytree(ADAPTERS / "json", source / name)
            if "loop" in name:
                (source / name / "chat_template.jinja").write_text(LOOP + name)
        Path(folder, "tenants.yaml").write_text(TENANTS)
        environment = {name: value for name, value in os.environ.items() if not name.startswith("AWS_")}
        environment |= {"AWS_ACCESS_KEY_ID": "none", "AWS_SECRET_ACCESS_KEY": "none", "AWS_DEFAULT_REGION": "us-east-1"}
        environment |= {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{silent.getsockname()[1]}"}
        cores = sorted(os.sched_getaffinity(0))
        engines, others = cores[: max(len(cores) // 2, 1)], cores[len(cores) // 2 :]
        os.sched_setaffinity(0, others)
        environment |= {"AWS_EC2_METADATA_DISABLED": "true", "OMP_NUM_THREADS": str(len(engines))}
        command = [
            sys.executable,
            "-m",
            "manylora",
            "serve",
            MODEL,
            "--port",
            "0",
            "--tenants",
            f"{folder}/tenants.yaml",
        ]
        command += ["--adapter-source", str(source), "s3://silent/adapters", "--shutdown-timeout", "0"]
        command += ["--max-num-batched-tokens", str(args.step_tokens), *flags]
        with log.open("w") as output, subprocess.Popen(command, stderr=output, env=environment) as server:
            try:
                while not (listening := re.search(r"Listening on (\S+)\n", log.read_text())):
                    assert server.poll() is None, log.read_text()
                    time.sleep(0.2)
                [engine] = psutil.Process(server.pid).children()
                for thread in engine.threads():
                    os.sched_setaffinity(thread.id, engines)
                asyncio.run(measure(listening[1], args.samples, args.step_tokens))
            finally:
                server.terminate()


if __name__ == "__main__":
    main()
