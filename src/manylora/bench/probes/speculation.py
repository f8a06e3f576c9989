"""One stream's speed with and without speculation, where drafts are right, absent and wrong.

With --replay, a model with random weights writes the answers that a real one gave in an earlier
run. Every step is computed and sampled, and its tokens are then replaced.
"""

import argparse
import contextlib
import random
import statistics
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple
from unittest import mock

import numpy as np

from manylora.api.inputs import TokensPrompt
from manylora.bench.record import Recorder, load
from manylora.config.flags import parse_object
from manylora.errors import ConfigError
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
REQUESTS = (
    "Add up the invoices for Tom Berg in Oslo under $90.",
    "How many orders are there from Ana Costa?",
    "List the payments in Lima over $400.",
    "Show me the refunds for Mei Chen over $25.",
    "Count the invoices in Porto under $700.",
)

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

_ROUNDS = 7


class _Task(NamedTuple):
    name: str
    prompts: list[list[int]]
    answers: list[list[int]]
    params: SamplingParams
    adapter: LoRARequest | None = None


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "model",
        nargs="?",
        default="HuggingFaceTB/SmolLM2-135M-Instruct",
        help="a folder, a Hub id or, with --replay, a built-in shape (default: %(default)s)",
    )
    add("device", nargs="?", default="auto", help="auto, cpu, cuda or cuda:N")
    add("--json-adapter", metavar="FOLDER", help="also time examples/adapters/json under a schema")
    add("--replay", type=Path, metavar="JSON", help="the results of a run with real weights")
    add(
        "--speculative-config",
        type=parse_object,
        default={"method": "auto"},
        metavar="JSON",
        help="with the method mtp, a step that verifies the head's drafts is timed too",
    )


def run(args: argparse.Namespace, scratch: Path, recorder: Recorder) -> None:
    with _start(args, scratch, {"method": "none"}) as plain:
        tasks = _recorded_tasks(args) if args.replay else _real_tasks(plain, args)
        with _start(args, scratch, args.speculative_config) as drafting:
            for task in tasks:
                _measure(task, plain, drafting, recorder)
            if args.speculative_config.get("method") == "mtp":
                with _only_the_head():
                    _measure(tasks[0]._replace(name="head"), plain, drafting, recorder)


def _start(args: argparse.Namespace, scratch: Path, config: dict[str, Any]) -> "LLM":
    from manylora.api.llm import LLM
    from manylora.bench.shapes import SHAPES
    from manylora.bench.subject import write_config

    model = args.model
    if args.replay and model in SHAPES:
        model = str(write_config(scratch / model, SHAPES[model]))
    return LLM(
        model,
        device=args.device,
        load_format="dummy" if args.replay else "auto",
        skip_tokenizer_init=bool(args.replay and not args.json_adapter),
        speculative_config=config,
        kv_cache_memory_bytes=2**29,
        adapter_memory=2**24,
        max_model_len=512,
        max_num_seqs=4,
        max_num_batched_tokens=256,
    )


def _real_tasks(llm: "LLM", args: argparse.Namespace) -> list[_Task]:
    encode = llm.get_tokenizer().encode
    tasks = [_Task(name, [encode(text)], [], params) for name, (text, params) in TASKS.items()]
    if args.json_adapter:
        task = _schema_task(args.json_adapter)
        chats = [[{"role": "user", "content": text}] for text in REQUESTS]
        outputs = llm.chat(chats, task.params, False, task.adapter)
        tasks.append(task._replace(prompts=[list(each.prompt_token_ids) for each in outputs]))
    return tasks


def _recorded_tasks(args: argparse.Namespace) -> list[_Task]:
    known = {name: _Task(name, [], [], params) for name, (_, params) in TASKS.items()}
    if args.json_adapter:
        known["schema"] = _schema_task(args.json_adapter)
    tasks = [
        known[result["task"]]._replace(prompts=result["prompts"], answers=result["answers"])
        for result in load(args.replay).get("results", ())
        if "answers" in result and result["task"] in known
    ]
    if not tasks:
        raise ConfigError(f"{args.replay} has no answers. Run this probe without --replay first.")
    return tasks


def _schema_task(folder: str) -> _Task:
    schema = StructuredOutputsParams(json=RECORD)
    params = SamplingParams(temperature=0, max_tokens=80, structured_outputs=schema)
    return _Task("schema", [], [], params, LoRARequest("json", 1, folder))


def _only_the_head() -> contextlib.AbstractContextManager:
    """Verify all of the head's guesses and nothing else, though a random head is never right."""
    from manylora.scheduler.drafts.head import HEAD
    from manylora.scheduler.drafts.proposals import Acceptance

    return mock.patch.object(Acceptance, "rate", lambda *given: 0.9 * (given[-1] is HEAD))


@contextlib.contextmanager
def _writing(tokens: list[int]) -> Iterator[None]:
    """Make the engines of this process write these tokens, by their positions."""
    from manylora.runner.copies import upload
    from manylora.runner.tasks.generate.sampler import sample

    script = np.array(tokens, np.int32)

    def replay(logits: Any, inputs: Any, backend: Any) -> Any:
        _, wait_for_logprobs = sample(logits, inputs, backend)
        return upload(script.take(inputs.positions, mode="clip"), logits.device), wait_for_logprobs

    with mock.patch("manylora.runner.tasks.generate.task.sample", replay):
        yield


class _Pass(NamedTuple):
    seconds: float
    steps: int
    drafted: int
    accepted: int
    answers: list[list[int]]


def _time(task: _Task, llm: "LLM") -> _Pass:
    """Send the task's requests one by one. A new salt keeps them from learning of earlier ones."""
    salt = str(time.monotonic_ns())
    before = llm.llm_engine.stats
    seconds = 0.0
    answers = []
    for index, tokens in enumerate(task.prompts):
        prompt = TokensPrompt(prompt_token_ids=tokens, cache_salt=salt)
        with _writing(tokens + task.answers[index]) if task.answers else contextlib.nullcontext():
            start = time.perf_counter()
            [output] = llm.generate(prompt, task.params, use_tqdm=False, lora_request=task.adapter)
            seconds += time.perf_counter() - start
        answers.append(list(output.outputs[0].token_ids))
    after = llm.llm_engine.stats
    drafted = after.drafted - before.drafted
    accepted = after.accepted - before.accepted
    return _Pass(seconds, after.steps - before.steps, drafted, accepted, answers)


def _measure(task: _Task, plain: "LLM", drafting: "LLM", recorder: Recorder) -> None:
    # They alternate, so that both meet the same noise.
    rounds = [(_time(task, plain), _time(task, drafting)) for _ in range(_ROUNDS)]
    speedup = statistics.median(base.seconds / ours.seconds for base, ours in rounds)
    base, ours = rounds[-1]
    rate = sum(map(len, base.answers)) / statistics.median(each.seconds for each, _ in rounds)
    step_cost = base.steps / ours.steps / speedup
    result = {
        "task": task.name,
        "plain_tokens_per_second": rate,
        "speedup": speedup,
        "step_cost": step_cost,
        "accepted": ours.accepted,
        "drafted": ours.drafted,
        "same_answer": ours.answers == base.answers,
    }
    recorder.add(
        result | {"prompts": task.prompts, "answers": base.answers},
        f"{task.name}: {speedup:.3f} times {rate:.1f} tokens/s, in steps of {step_cost:.3f} times "
        f"a plain one; {ours.accepted} of {ours.drafted} draft tokens stood; "
        f"same answer: {result['same_answer']}",
    )
