"""One stream's speed with and without speculative decoding, where guesses are right, absent and
wrong.

Usage: python benchmarks/speculation.py [MODEL] [DEVICE]
"""

import random
import statistics
import sys
import time

from manylora import LLM, SamplingParams

PASSAGE = (
    "The harbour office opens at seven and closes at four. Boats longer than twelve metres must "
    "book a berth two days ahead, and pay on arrival. Fresh water is free at the north quay, "
    "while electricity is metered. Fuel is sold on weekdays only. Visitors who stay for more "
    "than a week get a tenth off, and may leave a dinghy in the shed behind the chandlery. The "
    "showers take tokens, which the office and the bakery both sell."
)
DIGITS = "".join(random.Random(0).choices("0123456789", k=200))
TASKS = {
    "copying": (
        f"Original text:\n{PASSAGE}\n\nThe same text again, word for word:\nThe harbour",
        {"temperature": 0},
    ),
    "inventing": ("Here is a list of unusual words:", {"temperature": 1.5, "seed": 0}),
    "misleading": (f"Random digits: {DIGITS}", {"top_k": 10, "seed": 0}),
}
METHODS = {
    "none": None,
    "ngram": {"method": "ngram", "prompt_lookup_min": 2},
    "suffix": {"method": "suffix"},
}
TOKENS, FEWEST_ROUNDS, SECONDS = 80, 7, 4


def main(model="HuggingFaceTB/SmolLM2-135M-Instruct", device="auto"):
    sizes = {
        "kv_cache_memory_bytes": 2**28,
        "adapter_memory": 2**20,
        "max_num_seqs": 32,
        "max_num_batched_tokens": 256,
    }
    engines = {
        name: LLM(model, device=device, speculative_config=how, **sizes)
        for name, how in METHODS.items()
    }
    for task, (prompt, settings) in TASKS.items():
        params = SamplingParams(max_tokens=TOKENS, ignore_eos=True, **settings)
        seconds, answers = {name: [] for name in engines}, {}
        stop, before = (
            time.monotonic() + SECONDS,
            {name: llm.llm_engine.stats for name, llm in engines.items()},
        )
        while (turn := len(seconds["none"])) < FEWEST_ROUNDS or time.monotonic() < stop:
            for name, llm in engines.items():  # in turn, so that all meet the same noise
                # No round may learn from an earlier one's answer.
                fresh = {"prompt": prompt, "cache_salt": str(turn)}
                start = time.perf_counter()
                answers[name] = llm.generate(fresh, params, use_tqdm=False)[0].outputs[0].token_ids
                seconds[name].append(time.perf_counter() - start)
        plain = statistics.median(seconds["none"])
        for name, times in seconds.items():
            median, same = statistics.median(times), answers[name] == answers["none"]
            stats = engines[name].llm_engine.stats
            right, guessed = (
                stats.accepted - before[name].accepted,
                stats.guessed - before[name].guessed,
            )
            print(
                f"{task}, {name}: {TOKENS / median:.1f} tokens/s, {plain / median:.3f} times; "
                f"{right} of {guessed} guesses right in {turn} rounds; same answer: {same}"
            )


if __name__ == "__main__":
    main(*sys.argv[1:])
