"""How long a trainer's update takes to go live while streams run, and whether memory grows with
updates.

    python benchmarks/updates.py llama-3.1-8b --device cuda
    python benchmarks/updates.py tiny --device cpu --updates 2000 --streams 2

It starts a server on random weights. Every update has new values, and replaces the adapter that the
streams use. "Live" is the time from the start of the call until a new request has its first token
from the new digest.
"""

import argparse
import contextlib
import http.client
import io
import itertools
import json
import os
import shutil
import socket
import subprocess
import sys
import tarfile
import tempfile
import threading
import time
from pathlib import Path

import numpy as np
import psutil

from manylora.bench.subject import open_subject, write_adapters
from manylora.bench.workloads import AdapterId

WEIGHTS = "adapter_model.safetensors"


def call(port, method, path, body):
    connection = http.client.HTTPConnection("127.0.0.1", port)
    connection.request(
        method,
        path,
        json.dumps(body) if method == "POST" else body,
        {"content-type": "application/json"},
    )
    response = connection.getresponse()
    if response.status != 200:
        raise RuntimeError(f"{path}: {response.status} {response.read().decode()}")
    return response


def complete(port, tokens, **fields):
    body = {
        "model": "policy",
        "prompt": list(range(3, 35)),
        "max_tokens": tokens,
        "ignore_eos": True,
    }
    return call(port, "POST", "/v1/completions", body | fields)


def stream(port, stop, gaps):
    while not stop.is_set():
        with complete(port, 500, stream=True) as response:
            arrivals = [
                time.perf_counter()
                for line in itertools.takewhile(lambda _: not stop.is_set(), response)
                if line.strip()
            ]
        gaps += np.diff(arrivals[:-1]).tolist()


def train(folder, number):
    """Stands in for a training step: the last values change, and so the digest."""
    with open(folder / WEIGHTS, "r+b") as file:
        file.seek(-16, os.SEEK_END)
        file.write(b"".join(bytes([byte, 0x3C]) for byte in number.to_bytes(8, "little")))


def by_path(folder, scratch, number):
    shutil.rmtree(scratch / f"step-{number - 2}", ignore_errors=True)
    saved = shutil.copytree(folder, scratch / f"step-{number}")
    return (
        "POST",
        "/v1/load_lora_adapter",
        {"lora_name": "policy", "lora_path": str(saved), "load_inplace": True},
    )


def by_upload(folder, scratch, number):
    with tarfile.open(fileobj=(data := io.BytesIO()), mode="w") as archive:
        archive.add(folder, ".")
    return "PUT", "/v1/adapters/policy", data.getvalue()


def update(port, request):
    """The seconds until the call has returned, and until the update is live."""
    start = time.perf_counter()
    with call(port, *request) as loaded:
        returned = time.perf_counter()
    with complete(port, 1) as answer:
        assert answer.headers["x-manylora-adapter"] == loaded.headers["x-manylora-adapter"]
    return returned - start, time.perf_counter() - start


@contextlib.contextmanager
def serve(subject, folder, scratch):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    flags = (
        f"--port {port} --device {subject.device} --dtype {subject.dtype} --load-format dummy "
        "--skip-tokenizer-init"
    )
    flags += (
        " --max-model-len 1024 --max-num-batched-tokens 1024 --max-num-seqs 64 --allow-runtime-lora"
    )
    flags += (
        " --kv-cache-memory-bytes 16MiB"
        if subject.device == "cpu"
        else " --kv-cache-memory-bytes 8GiB --adapter-memory 2GiB"
    )
    command = [
        sys.executable,
        "-m",
        "manylora",
        "serve",
        subject.folder,
        *flags.split(),
        "--download-dir",
        scratch,
    ]
    with open(scratch / "log", "w") as log:
        server = psutil.Popen(
            [*command, "--lora-modules", f"policy={folder}"], stderr=log, stdout=subprocess.DEVNULL
        )
    try:
        while "Listening on" not in (scratch / "log").read_text():
            if server.poll() is not None:
                raise RuntimeError((scratch / "log").read_text())
            time.sleep(0.1)
        yield port, server
    finally:
        server.terminate()
        server.wait()


def mebibytes(server):
    return sum(each.memory_info().rss for each in [server, *server.children(recursive=True)]) >> 20


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model", help="a built-in shape, as for `manylora bench`")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("--streams", type=int, default=32)
    parser.add_argument("--updates", type=int, default=12, help="of each kind")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="manylora-updates-") as name:
        subject = open_subject(args.model, scratch := Path(name), args.device, "auto")
        write_adapters(subject, [adapter := AdapterId(args.rank, 0)])
        folder = subject.adapter_folder(adapter)
        print(
            f"Rank {args.rank}, {subject.dtype}: {(folder / WEIGHTS).stat().st_size / 2**20:.1f} "
            "MiB",
            flush=True,
        )
        with serve(subject, folder, scratch) as (port, server):
            stop, gaps, numbers = threading.Event(), [], itertools.count()
            streams = [
                threading.Thread(target=stream, args=[port, stop, gaps])
                for _ in range(args.streams)
            ]
            for thread in streams:
                thread.start()
            try:
                for prepare in by_path, by_upload:
                    times, memory = [], []
                    for number in itertools.islice(numbers, args.updates):
                        train(folder, number)
                        times.append(update(port, prepare(folder, scratch, number)))
                        memory.append(mebibytes(server))
                    returned, live = 1000 * np.array(times).T
                    print(
                        f"{prepare.__name__}: returned in {np.median(returned):.0f} ms; live in "
                        f"{np.median(live):.0f} ms, at most {live.max():.0f}; MiB in use after "
                        "each fifth: "
                        f"{[int(part[-1]) for part in np.array_split(memory, min(5, len(memory)))]}",
                        flush=True,
                    )
            finally:
                stop.set()
                for thread in streams:
                    thread.join()
            print(
                f"Token gap, ms: median {1000 * np.median(gaps):.1f}, p99 "
                f"{1000 * np.percentile(gaps, 99):.1f}"
            )


if __name__ == "__main__":
    main()
