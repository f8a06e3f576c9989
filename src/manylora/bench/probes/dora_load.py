"""The time to load a DoRA adapter beside a plain one's, and what a stream feels of each."""

import argparse
from pathlib import Path

from manylora.bench.probes.expert_load import time_loads
from manylora.bench.record import Recorder
from manylora.bench.workloads import AdapterId

SUMMARY = "how long a DoRA adapter takes to load, beside a plain one"

_LOADS = 6


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model", nargs="?", default="qwen3-8b", help="a shape, such as tiny (default: %(default)s)"
    )
    parser.add_argument("--rank", type=int, default=16, help="default: %(default)s")


def run(args: argparse.Namespace, scratch: Path, recorder: Recorder) -> None:
    adapters = [AdapterId(args.rank, number, dora=number % 2 == 1) for number in range(_LOADS)]
    time_loads(args.model, adapters, scratch, recorder)
