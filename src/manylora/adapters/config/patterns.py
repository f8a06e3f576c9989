"""An adapter's regular expressions, which are a stranger's code: their size and their time are
limited.
"""

import math
import re
import time
from collections.abc import Collection, Iterable

import regex

from manylora.adapters.diagnostics import Diagnostics

MAX_PATTERN_SECONDS = 2.0
MAX_PATTERN_LENGTH = 20_000
_MAX_UNROLLED_LENGTH = 200_000
_COUNTED_REPEAT = re.compile(r"\{\s*(\d[\d\s]*)")


class Patterns:
    """Runs one adapter's expressions under one budget of CPU time. Raises AdapterError."""

    def __init__(self, diagnostics: Diagnostics) -> None:
        self._findings = diagnostics
        self._seconds_left = MAX_PATTERN_SECONDS

    def search(
        self, field: str, pattern: str, names: Iterable[str], around: str = "(?:{})\\Z"
    ) -> dict[str, regex.Match]:
        """The names that `pattern`, placed in the expression `around`, matches from their start."""
        deadline = time.thread_time() + self._seconds_left
        try:
            if self._seconds_left <= 0:
                raise TimeoutError
            compiled = _compile(pattern, around)
            matches = {}
            for name in names:
                left = deadline - time.thread_time()
                if left <= 0:
                    raise TimeoutError
                match = compiled.match(name, timeout=left, concurrent=True)
                if match:
                    matches[name] = match
        except TimeoutError:
            problem = (
                "the adapter's regular expressions ran past their limit of "
                f"{MAX_PATTERN_SECONDS:g} seconds"
            )
        except (
            re.error,
            regex.error,
            ValueError,
            OverflowError,
            RecursionError,
            MemoryError,
        ) as error:
            problem = f"not a usable regular expression ({error})"
        else:
            self._seconds_left = deadline - time.thread_time()
            return matches
        self._findings.refuse(
            f"{field} {pattern!r}", f"{problem}. Simplify it, or list the modules by name."
        )
        raise self._findings.error()

    def first_keys(
        self, field: str, keys: Collection[str], names: Collection[str]
    ) -> dict[str, str]:
        """For each name, the first of `keys` that matches its tail, as in PEFT's rank_pattern."""
        if not keys:
            return {}
        # Some tools write one key for each module, so plain names are looked up, not tried on every
        # name.
        by_tail: dict[str, list[str]] = {}
        for name in names:
            for tail in tails(name):
                by_tail.setdefault(tail, []).append(name)
        first: dict[str, str] = {}
        for key in keys:
            for name in by_tail.get(key) or self.search(field, key, names, around="(.*\\.)?({})$"):
                first.setdefault(name, key)
        return first


def tails(name: str) -> list[str]:
    parts = name.split(".")
    return [".".join(parts[start:]) for start in range(len(parts))]


def _compile(pattern: str, around: str) -> regex.Pattern:
    if len(pattern) > MAX_PATTERN_LENGTH:
        raise ValueError(f"over the limit of {MAX_PATTERN_LENGTH} characters")
    # Compiling has no timeout, and unrolls counted repeats.
    counts = [max(1, int("".join(count.split()))) for count in _COUNTED_REPEAT.findall(pattern)]
    if len(pattern) * math.prod(counts) > _MAX_UNROLLED_LENGTH:
        raise ValueError("its counted repeats are too large")
    re.compile(pattern)  # PEFT's dialect is the narrower one
    return regex.compile(around.format(pattern), cache_pattern=False)
