"""How long a trainer's update takes to go live while streams run, and whether memory or disk grow.

It starts a server on random weights. Every update has new values, and replaces the adapter that the
streams use. "Live" is the time from the start of the call until a new request has its first token
from the new digest.
"""

import argparse
import contextlib
import gc
import http.client
import io
import itertools
import json
import os
import shutil
import tarfile
import tempfile
import threading
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np

from manylora.bench.flags import count
from manylora.bench.processes import SystemFailedError
from manylora.bench.record import Recorder
from manylora.bench.report import distribution_text
from manylora.bench.subject import Subject, open_subject, resolve_device, write_adapters
from manylora.bench.summary import distribution
from manylora.bench.systems.server import ServerProcess, start_server
from manylora.bench.workloads import AdapterId
from manylora.http.identity import ADAPTER_HEADER
from manylora.http.routes import LOAD_PATH, UPLOAD_PREFIX

SUMMARY = "how soon a trainer's update is live, by path and by upload"

_NAME = "policy"
_REGISTRY = "registry"
_WEIGHTS = "adapter_model.safetensors"


class _HttpCall(NamedTuple):
    method: str
    path: str
    body: bytes


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", help="a built-in shape, such as llama-3.1-8b or tiny")
    add("--device", default="cuda", help="default: %(default)s")
    add("--rank", type=count, default=16, help="default: %(default)s")
    add("--streams", type=int, default=32, help="default: %(default)s")
    add("--updates", type=count, default=12, help="of each kind (default: %(default)s)")


def run(args: argparse.Namespace, scratch: Path, recorder: Recorder) -> None:
    subject = open_subject(args.model, scratch, resolve_device(args.device), "auto")
    adapter = AdapterId(args.rank, 0)
    write_adapters(subject, [adapter])
    with tempfile.TemporaryDirectory(dir=scratch) as name:
        work = Path(name)
        # A copy, since it changes, and other runs may share the scratch folder's adapters.
        folder = shutil.copytree(subject.adapter_folder(adapter), work / _NAME)
        size = (folder / _WEIGHTS).stat().st_size
        print(f"Rank {args.rank}, {subject.dtype}: {size / 2**20:.1f} MiB", flush=True)
        recorder.update(adapter_bytes=size, dtype=subject.dtype)
        with start_server(_arguments(subject, folder), scratch) as server:
            _measure(server, folder, args, recorder)


def _arguments(subject: Subject, folder: Path) -> list[str]:
    flags = (
        f"--device {subject.device} --dtype {subject.dtype} --load-format dummy "
        "--skip-tokenizer-init --max-model-len 1024 --max-num-batched-tokens 1024 "
        "--max-num-seqs 64 --allow-runtime-lora"
    )
    if subject.device == "cpu":
        flags += " --kv-cache-memory-bytes 16MiB"
    else:
        flags += " --kv-cache-memory-bytes 8GiB --adapter-memory 2GiB"
    paths = ["--download-dir", str(folder.parent), "--lora-modules", f"{_NAME}={folder}"]
    paths += ["--registry", str(folder.with_name(_REGISTRY))]
    return ["serve", str(subject.folder), *flags.split(), *paths]


def _measure(
    server: ServerProcess, folder: Path, args: argparse.Namespace, recorder: Recorder
) -> None:
    gc.freeze()  # a full collection in this client would count as the server's delay
    stop = threading.Event()
    gaps: list[float] = []
    streams = [
        threading.Thread(target=_stream, args=[server, stop, gaps]) for _ in range(args.streams)
    ]
    for thread in streams:
        thread.start()
    try:
        steps = itertools.count()
        for way, prepare in (("by path", _by_path), ("by upload", _by_upload)):
            times = []
            sizes = []
            for step in itertools.islice(steps, args.updates):
                _train(folder, step)
                times.append(_update(server, prepare(folder, step)))
                stored = _disk_bytes(folder.with_name(_REGISTRY))
                sizes.append((server.resident_bytes() >> 20, stored >> 10))
            _report(way, times, sizes, recorder)
    finally:
        stop.set()
        for thread in streams:
            thread.join()
    if gaps:
        gap_ms = distribution(1000 * np.array(gaps))
        recorder.add({"gap_ms": gap_ms}, f"Token gap: {distribution_text(gap_ms)}")


def _disk_bytes(folder: Path) -> int:
    total = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            with contextlib.suppress(FileNotFoundError):  # an old version is being deleted
                total += os.path.getsize(os.path.join(parent, name))
    return total


def _report(
    way: str, times: list[tuple[float, float]], sizes: list[tuple[int, int]], recorder: Recorder
) -> None:
    returned, live = (distribution(column) for column in 1000 * np.array(times).T)
    fifths = np.array([part[-1] for part in np.array_split(sizes, min(5, len(sizes)))])
    memory, disk = fifths.T.tolist()
    recorder.add(
        {
            "way": way,
            "returned_ms": returned,
            "live_ms": live,
            "mebibytes": memory,
            "registry_kibibytes": disk,
        },
        f"{way}: returned in {returned['p50']:.0f} ms; live in {live['p50']:.0f} ms, at most "
        f"{live['max']:.0f}; after each fifth, MiB in use: {memory}; KiB in the registry: {disk}",
    )


def _send(server: ServerProcess, call: _HttpCall) -> http.client.HTTPResponse:
    connection = http.client.HTTPConnection(server.url.removeprefix("http://"))
    connection.request(call.method, call.path, call.body, {"content-type": "application/json"})
    response = connection.getresponse()
    if response.status != 200:
        raise SystemFailedError(f"{call.path}: {response.status} {response.read().decode()}")
    return response


def _completion(tokens: int, stream: bool = False) -> _HttpCall:
    body = {
        "model": _NAME,
        "prompt": list(range(3, 35)),
        "max_tokens": tokens,
        "ignore_eos": True,
        "stream": stream,
    }
    return _HttpCall("POST", "/v1/completions", json.dumps(body).encode())


def _stream(server: ServerProcess, stop: threading.Event, gaps: list[float]) -> None:
    while not stop.is_set():
        arrivals = []
        with _send(server, _completion(500, stream=True)) as response:
            for line in response:
                if stop.is_set():
                    break
                if line.strip():
                    arrivals.append(time.perf_counter())
        gaps += np.diff(arrivals[:-1]).tolist()  # the last event is no token


def _train(folder: Path, step: int) -> None:
    """Stand in for a training step: the last values change, and so the digest."""
    with open(folder / _WEIGHTS, "r+b") as file:
        file.seek(-16, os.SEEK_END)
        file.write(b"".join(bytes([byte, 0x3C]) for byte in step.to_bytes(8, "little")))


def _by_path(folder: Path, step: int) -> _HttpCall:
    shutil.rmtree(folder.with_name(f"step-{step - 2}"), ignore_errors=True)
    saved = shutil.copytree(folder, folder.with_name(f"step-{step}"))
    body = {"lora_name": _NAME, "lora_path": str(saved), "load_inplace": True}
    return _HttpCall("POST", LOAD_PATH, json.dumps(body).encode())


def _by_upload(folder: Path, step: int) -> _HttpCall:
    data = io.BytesIO()
    with tarfile.open(fileobj=data, mode="w") as archive:
        archive.add(folder, ".")
    return _HttpCall("PUT", UPLOAD_PREFIX + _NAME, data.getvalue())


def _update(server: ServerProcess, call: _HttpCall) -> tuple[float, float]:
    """Return the seconds until the call has returned, and until the update is live."""
    start = time.perf_counter()
    with _send(server, call) as loaded:
        returned = time.perf_counter()
    with _send(server, _completion(1)) as answer:
        if answer.headers[ADAPTER_HEADER] != loaded.headers[ADAPTER_HEADER]:
            raise SystemFailedError("A request after an update was answered by another version.")
    return returned - start, time.perf_counter() - start
