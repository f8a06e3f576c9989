"""Measures work without a clock."""

import sys


def count_lines(work):
    """Return how many lines and calls of Python `work()` runs on this thread."""
    count = 0

    def trace(*_):
        nonlocal count
        count += 1
        return trace

    sys.settrace(trace)
    try:
        work()
    finally:
        sys.settrace(None)
    return count
