"""One stream's speed with and without speculation, where drafts are right, absent and wrong."""

import argparse
import contextlib
import random
import statistics
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from manylora.api.inputs import TextPrompt
from manylora.bench.record import Recorder
from manylora.frontend.params import LoRARequest, SamplingParams, StructuredOutputsParams

if TYPE_CHECKING:
    from manylora.api.llm import LLM

SUMMARY = "what speculative decoding gains or costs one stream"

PASSAGE = (
    "The harbour office opens at seven and closes at four. Boats longer than twelve metres must "
    "book a berth two days ahead, and pay on arrival. Fresh water is free at the north quay, "
    "while electricity is metered. Fuel is sold on weekdays only. Visitors who stay for more "
    "than a week get a tenth off, and may leave a dinghy in the shed behind the chandlery. The "
    "showers take tokens, which the office and the bakery both sell."
)
DIGITS = "".join(random.Random(0).choices("0123456789", k=200))
RECORD = {
    "type": "object",
    "properties": {
        "action": {"enum": ["list", "count", "sum"]},
        "table": {"type": "string"},
        "customer": {"type": "string"},
        "city": {"type": "string"},
        "min": {"type": "integer"},
        "max": {"type": "integer"},
    },
    "required": ["action", "table"],
    "additionalProperties": False,
}
"""What the example adapter `json` writes."""
REQUEST = "Add up the invoices for Tom Berg in Oslo under $90."

_LENGTH: dict[str, Any] = {"max_tokens": 80, "ignore_eos": True}
TASKS = {
    "copying": (
        f"Original text:\n{PASSAGE}\n\nThe same text again, word for word:\nThe harbour",
        SamplingParams(temperature=0, **_LENGTH),
    ),
    "explaining": ("Tides rise and fall because", SamplingParams(temperature=0, **_LENGTH)),
    "inventing": (
        "Here is a list of unusual words:",
        SamplingParams(temperature=1.5, seed=0, **_LENGTH),
    ),
    "misleading": (f"Random digits: {DIGITS}", SamplingParams(top_k=10, seed=0, **_LENGTH)),
}
METHODS = {
    "none": {"method": "none"},
    "ngram": {"method": "ngram", "prompt_lookup_min": 2},
    "suffix": {"method": "suffix"},
    "mtp": {"method": "mtp"},
}
"""`mtp` drafts as the default does, on any device."""

_FEWEST_ROUNDS = 7
_SECONDS_PER_TASK = 4


class _Task(NamedTuple):
    name: str
    prompt: str
    params: SamplingParams
    adapter: LoRARequest | None = None


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "model",
        nargs="?",
        default="HuggingFaceTB/SmolLM2-135M-Instruct",
        help="a folder or Hub id (default: %(default)s)",
    )
    add("device", nargs="?", default="auto", help="auto, cpu, cuda or cuda:N")
    add("--json-adapter", metavar="FOLDER", help="also time examples/adapters/json under a schema")


def run(args: argparse.Namespace, scratch: Path, recorder: Recorder) -> None:
    from manylora.api.llm import LLM

    with contextlib.ExitStack() as stack:
        engines = {}
        for method, config in METHODS.items():
            llm = LLM(
                args.model,
                device=args.device,
                speculative_config=config,
                kv_cache_memory_bytes=2**28,
                adapter_memory=2**24,
                max_num_seqs=32,
                max_num_batched_tokens=256,
            )
            engines[method] = stack.enter_context(llm)
        for task, (text, params) in TASKS.items():
            _measure(_Task(task, text, params), engines, recorder)
        if args.json_adapter:
            _measure(_schema_task(llm, args.json_adapter), engines, recorder)


def _schema_task(llm: "LLM", folder: str) -> _Task:
    adapter = LoRARequest("json", 1, folder)
    schema = StructuredOutputsParams(json=RECORD)
    params = SamplingParams(temperature=0, max_tokens=80, structured_outputs=schema)
    [output] = llm.chat([{"role": "user", "content": REQUEST}], params, False, adapter)
    return _Task("schema", output.prompt or "", params, adapter)


def _measure(task: _Task, engines: dict[str, "LLM"], recorder: Recorder) -> None:
    stats_before = {method: llm.llm_engine.stats for method, llm in engines.items()}
    seconds: dict[str, list[float]] = {method: [] for method in engines}
    answers = {}
    rounds = 0
    deadline = time.monotonic() + _SECONDS_PER_TASK
    while rounds < _FEWEST_ROUNDS or time.monotonic() < deadline:
        # No round may learn from an earlier one's answer.
        prompt = TextPrompt(prompt=task.prompt, cache_salt=str(rounds))
        for method, llm in engines.items():  # they alternate, so that all meet the same noise
            start = time.perf_counter()
            [output] = llm.generate(prompt, task.params, use_tqdm=False, lora_request=task.adapter)
            seconds[method].append(time.perf_counter() - start)
            answers[method] = output.outputs[0].token_ids
        rounds += 1

    for method, llm in engines.items():
        median = statistics.median(seconds[method])
        speedup = statistics.median(seconds["none"]) / median
        accepted = llm.llm_engine.stats.accepted - stats_before[method].accepted
        drafted = llm.llm_engine.stats.drafted - stats_before[method].drafted
        rate = len(answers[method]) / median
        is_same = answers[method] == answers["none"]
        recorder.add(
            {
                "task": task.name,
                "method": method,
                "tokens_per_second": rate,
                "speedup": speedup,
                "accepted": accepted,
                "drafted": drafted,
                "rounds": rounds,
                "same_answer": is_same,
            },
            f"{task.name}, {method}: {rate:.1f} tokens/s, {speedup:.3f} times; {accepted} "
            f"of {drafted} draft tokens accepted in {rounds} rounds; same answer: {is_same}",
        )
