"""One stream's speed with and without speculation, where drafts are right, absent and wrong."""

import argparse
import contextlib
import random
import statistics
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any

from manylora.api.inputs import TextPrompt
from manylora.bench.record import Recorder
from manylora.frontend.params import SamplingParams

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
TASKS: dict[str, tuple[str, dict[str, Any]]] = {
    "copying": (
        f"Original text:\n{PASSAGE}\n\nThe same text again, word for word:\nThe harbour",
        {"temperature": 0},
    ),
    "inventing": ("Here is a list of unusual words:", {"temperature": 1.5, "seed": 0}),
    "misleading": (f"Random digits: {DIGITS}", {"top_k": 10, "seed": 0}),
}
METHODS: dict[str, Any] = {
    "none": None,
    "ngram": {"method": "ngram", "prompt_lookup_min": 2},
    "suffix": {"method": "suffix"},
}

_TOKENS = 80
_FEWEST_ROUNDS = 7
_SECONDS_PER_TASK = 4


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "model",
        nargs="?",
        default="HuggingFaceTB/SmolLM2-135M-Instruct",
        help="a folder or Hub id (default: %(default)s)",
    )
    add("device", nargs="?", default="auto", help="auto, cpu, cuda or cuda:N")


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
                adapter_memory=2**20,
                max_num_seqs=32,
                max_num_batched_tokens=256,
            )
            engines[method] = stack.enter_context(llm)
        for task in TASKS:
            _measure(task, engines, recorder)


def _measure(task: str, engines: dict[str, "LLM"], recorder: Recorder) -> None:
    text, sampling = TASKS[task]
    params = SamplingParams(max_tokens=_TOKENS, ignore_eos=True, **sampling)
    stats_before = {method: llm.llm_engine.stats for method, llm in engines.items()}
    seconds: dict[str, list[float]] = {method: [] for method in engines}
    answers = {}
    rounds = 0
    deadline = time.monotonic() + _SECONDS_PER_TASK
    while rounds < _FEWEST_ROUNDS or time.monotonic() < deadline:
        # No round may learn from an earlier one's answer.
        prompt = TextPrompt(prompt=text, cache_salt=str(rounds))
        for method, llm in engines.items():  # they alternate, so that all meet the same noise
            start = time.perf_counter()
            [output] = llm.generate(prompt, params, use_tqdm=False)
            seconds[method].append(time.perf_counter() - start)
            answers[method] = output.outputs[0].token_ids
        rounds += 1

    for method, llm in engines.items():
        median = statistics.median(seconds[method])
        speedup = statistics.median(seconds["none"]) / median
        accepted = llm.llm_engine.stats.accepted - stats_before[method].accepted
        drafted = llm.llm_engine.stats.drafted - stats_before[method].drafted
        is_same = answers[method] == answers["none"]
        recorder.add(
            {
                "task": task,
                "method": method,
                "tokens_per_second": _TOKENS / median,
                "speedup": speedup,
                "accepted": accepted,
                "drafted": drafted,
                "rounds": rounds,
                "same_answer": is_same,
            },
            f"{task}, {method}: {_TOKENS / median:.1f} tokens/s, {speedup:.3f} times; {accepted} "
            f"of {drafted} draft tokens accepted in {rounds} rounds; same answer: {is_same}",
        )
