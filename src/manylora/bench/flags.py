"""The types of the benchmarks' numeric flags."""

import argparse
import math


def count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of 1 or more")
    return int(text)


def number(text: str, *, zero: bool = False, infinite: bool = False) -> float:
    try:
        value = math.inf if text == "unlimited" else float(text)
    except ValueError:
        value = math.nan
    if 0 < value < math.inf or (zero and value == 0) or (infinite and value == math.inf):
        return value
    wanted = "of 0 or more" if zero else "above 0"
    raise argparse.ArgumentTypeError(f"{text!r} is not a number {wanted}")
