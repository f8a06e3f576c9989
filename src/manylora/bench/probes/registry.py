"""What many names cost a server: in its start, in its memory, and in each lookup.

It fills a registry with few names and another with many, each name with all five of its versions,
and starts a server with random weights on each.
"""

import argparse
import hashlib
import random
import statistics
import tempfile
import time
from pathlib import Path

from manylora.bench.flags import count
from manylora.bench.record import Recorder
from manylora.bench.subject import Subject, open_subject
from manylora.bench.systems.server import start_server
from manylora.registry.index import KEPT_VERSIONS
from manylora.registry.registry import Registry
from manylora.registry.settings import RegistrySettings
from manylora.sources.cache import DiskCache

SUMMARY = "what 100,000 names add to a restart and to a lookup"

_FEW = 100
_LOOKUPS = 100_000


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--names", type=count, default=100_000, help="default: %(default)s")
    add("--starts", type=count, default=3, help="of each server (default: %(default)s)")


def run(args: argparse.Namespace, scratch: Path, recorder: Recorder) -> None:
    subject = open_subject("tiny", scratch, "cpu", "auto")
    for num_names in _FEW, args.names:
        with tempfile.TemporaryDirectory(dir=scratch) as folder:
            _fill(_open(folder), num_names)
            starts = [_start(subject, folder, scratch) for _ in range(args.starts)]
            seconds, mebibytes = map(statistics.median, zip(*starts, strict=True))
            registry = _open(folder)
            assert registry.index.num_served == num_names
            # As many names are asked for in both, so that the processor's caches favour neither.
            busy = _time_lookups(registry, min(_FEW, num_names), num_names)
            spread = _time_lookups(registry, num_names, num_names)
        recorder.add(
            {
                "names": num_names,
                "start_seconds": seconds,
                "mebibytes": mebibytes,
                "lookup_microseconds": busy,
                "spread_lookup_microseconds": spread,
            },
            f"{num_names:,} names: a start takes {seconds:.2f} s and {mebibytes:.0f} MiB; a lookup "
            f"{busy:.2f} µs among {_FEW} busy names, and {spread:.2f} µs among all",
        )


def _open(folder: str) -> Registry:
    from manylora.registry.location import open_registry  # other benchmarks need no SQLAlchemy

    return open_registry(RegistrySettings(place=folder), None, "tiny", DiskCache(folder))


def _name(number: int) -> str:
    return f"tenant-{number % 1000}/adapter-{number}"


def _fill(registry: Registry, num_names: int) -> None:
    """Write the rows in one transaction, where a server would take one for each."""
    from manylora.registry import schema

    names = []
    versions = []
    for number in range(num_names):
        name = _name(number)
        common = {"name": name, "author": name.partition("/")[0]}
        for position in range(KEPT_VERSIONS):
            digest = hashlib.sha256(f"{name} {position}".encode()).hexdigest()
            files = {"source": "upload:", "location": "", "stored": True, "size": 2**26, "rank": 16}
            when = {"position": position, "created_at": time.time()}
            versions.append(common | files | when | {"digest": digest})
        state = {"digest": digest, "pinned": False, "origin": "runtime", "module": ""}
        names.append(common | state | {"updated_at": time.time(), "revision": number + 1})
    assert registry.database
    with registry.database.transaction(write=True) as connection:
        connection.execute(schema.names.insert(), names)
        connection.execute(schema.versions.insert(), versions)
        connection.execute(schema.head.update().values(revision=num_names))


def _start(subject: Subject, folder: str, scratch: Path) -> tuple[float, float]:
    """Return the seconds until a server listens, and its memory then."""
    flags = "--device cpu --load-format dummy --skip-tokenizer-init --kv-cache-memory-bytes 16MiB"
    arguments = ["serve", str(subject.folder), *flags.split(), "--registry", folder]
    started = time.perf_counter()
    with start_server(arguments, scratch) as server:
        return time.perf_counter() - started, server.resident_bytes() / 2**20


def _time_lookups(registry: Registry, num_busy: int, num_names: int) -> float:
    """Return the microseconds that it takes to resolve one of so many names."""
    rng = random.Random(0)
    busy = rng.sample(range(num_names), num_busy)
    models = [_name(number) for number in rng.choices(busy, k=_LOOKUPS)]
    started = time.perf_counter()
    for model in models:
        registry.resolve(model)
    return (time.perf_counter() - started) / _LOOKUPS * 1e6
