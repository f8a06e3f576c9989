"""Serve a base model with two adapters and ask all three at once; then rerank with and without an
adapter.

    python examples/demo.py ["your own request" ...]

The first run downloads the two bases, 360 MB in all. The adapters were made by train.py.
"""

import argparse
import asyncio
import re
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import aiohttp
from rich.console import Console
from rich.table import Table
from rich.text import Text

CHAT_BASE = "HuggingFaceTB/SmolLM2-135M-Instruct"
RERANK_BASE = "cross-encoder/ms-marco-MiniLM-L6-v2"
ADAPTERS = Path(__file__).resolve().parent / "adapters"
PROMPTS = [
    "Show the orders from Priya Patel over $250.",
    "How many refunds in Lisbon are there?",
    "Add up the invoices for Tom Berg in Oslo under $90.",
]
QUESTION = "How do I reset my password?"
PAGES = [
    "How to reset your password: press Reset password on the start screen. This article has been "
    "retired.",
    "Deprecated: to reset your password, email our support desk.",
    "In Settings, the Security tab lets you reset your password.",
    "You can download an invoice from the billing page.",
]

console = Console(highlight=False, markup=False)


@contextmanager
def serve(base, adapters):
    """Run `manylora serve` on a free port, and give its address."""
    arguments = [
        "serve",
        base,
        "--lora-modules",
        *(f"{name}={ADAPTERS / name}" for name in adapters),
        "--port",
        "0",
    ]
    console.print("\n$ manylora", *arguments, style="bold", soft_wrap=True)
    with tempfile.NamedTemporaryFile() as output:
        log = Path(output.name)
        server = subprocess.Popen(
            [sys.executable, "-m", "manylora", *arguments], stdout=output, stderr=output
        )
        try:
            with console.status("Fetching and loading the model"):
                while not (
                    listening := re.search(r"Listening on (\S+)\n", log.read_text(errors="replace"))
                ):
                    if server.poll() is not None:
                        sys.exit(f"The server did not start:\n{log.read_text(errors='replace')}")
                    time.sleep(0.1)
            yield listening[1]
        finally:
            server.terminate()
            try:
                server.wait(30)
            except subprocess.TimeoutExpired:
                server.kill()


async def post_all(url, bodies):
    """Send every request at once, so that they share the engine's steps."""

    async def post(body):
        async with session.post(url, json=body) as response:
            if not response.ok:
                raise RuntimeError(
                    f"The server answered {response.status}: {await response.text()}"
                )
            return await response.json()

    async with aiohttp.ClientSession() as session:
        return await asyncio.gather(*map(post, bodies))


def chat(prompts):
    models = [CHAT_BASE, "json", "sql"]
    bodies = [
        {
            "model": model,
            "messages": [{"role": "user", "content": prompt}],
            "max_tokens": 48,
            "temperature": 0,
        }
        for prompt in prompts
        for model in models
    ]
    with serve(CHAT_BASE, models[1:]) as url:
        started = time.perf_counter()
        replies = asyncio.run(post_all(f"{url}/v1/chat/completions", bodies))
        seconds = time.perf_counter() - started
    table = Table(show_lines=True, caption=f"{len(bodies)} requests at once, in {seconds:.1f} s")
    for heading in ("Prompt", "Base model", 'model="json"', 'model="sql"'):
        table.add_column(heading, overflow="fold")
    choices = (reply["choices"][0] for reply in replies)
    answers = (
        choice["message"]["content"] + "..." * (choice["finish_reason"] == "length")
        for choice in choices
    )
    for prompt in prompts:
        table.add_row(Text(prompt), *(Text(next(answers)) for _ in models))
    console.print(table)


def rerank():
    bodies = [
        {"model": model, "query": QUESTION, "documents": PAGES}
        for model in (RERANK_BASE, "current")
    ]
    with serve(RERANK_BASE, ["current"]) as url:
        replies = asyncio.run(post_all(f"{url}/v1/rerank", bodies))
    caption = (
        "The adapter, with its own scoring head, was trained to put current pages above outdated "
        "ones."
    )
    table = Table(
        "Rank", "Base model", 'model="current"', title=QUESTION, caption=caption, show_lines=True
    )
    for rank, results in enumerate(zip(*(reply["results"] for reply in replies), strict=True), 1):
        table.add_row(
            str(rank),
            *(f"{PAGES[each['index']]} ({each['relevance_score']:.2f})" for each in results),
        )
    console.print(table)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "prompts", nargs="*", default=PROMPTS, help="requests about orders, invoices and the like"
    )
    try:
        chat(parser.parse_args().prompts)
        rerank()
    except (RuntimeError, aiohttp.ClientError) as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        sys.exit(130)
