"""Random changes to real servers, with kill -9 at any moment, a full disk and the database away.

Every acknowledged change holds, no name answers with other weights, and the bill is the client's
own count. It runs in namespaces of its own, where it can mount a small disk.
"""

import contextlib
import os
import random
import shutil
import sqlite3
import subprocess
import threading
import time
from collections import Counter
from functools import partial

import httpx
import psutil
import pytest

from tests.support.postgres import Postgres, free_port
from tests.support.registry_model import PROMPT, Names, Trainer, mix_of, spell
from tests.support.s3 import s3, s3_server  # noqa: F401
from tests.support.server import serve, wait_until
from tests.support.tiny import largest_gap

ADAPTERS = ("a", "b", "team/c")
MIXES = ("mix-1", "mix-2")
ALIASES = ("prod", "beta")
LOAD = "/v1/load_lora_adapter"
LOST_SECONDS = 1
"""How much of the bill a kill may lose."""
SERVER_FLAGS = (
    "--device cpu --dtype float32 --allow-runtime-lora --kv-cache-memory-bytes 8MiB "
    "--adapter-memory 600KiB --host-adapter-memory 0"
)


class Process:
    """A server or a router, which comes back with the same command."""

    def __init__(self, command, arguments, disk):
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        env = {"XDG_STATE_HOME": f"{disk}/state", "MANYLORA_CACHE_DIR": f"{disk}/cache"}
        arguments = [*arguments, "--port", self.port]
        self._open = partial(
            serve, *arguments, env=env, wait=False, command=("-m", "manylora", command)
        )
        self._running = contextlib.ExitStack()
        self._logs = []
        self.start()

    def start(self):
        self._server = self._running.enter_context(self._open())

    def wait(self):
        assert self._server.url

    def kill(self):
        for process in [psutil.Process(self._server.process.pid), *self._server.descendants()]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()

    def stop(self):
        self._logs.append(self._server.log())
        self._running.close()
        return "".join(self._logs)


class Site:
    """The processes, and the ways in which they can be harmed."""

    def __init__(self, base, disk, num_replicas, registry_flags, postgres):
        self._disk, self._postgres = disk, postgres
        arguments = [base, *SERVER_FLAGS.split(), *registry_flags]
        self.replicas = [Process("serve", arguments, disk) for _ in range(num_replicas)]
        self.processes = list(self.replicas)
        if num_replicas > 1:
            urls = [flag for each in self.replicas for flag in ("--replica", each.url)]
            self.processes.append(Process("route", [*urls, *registry_flags], disk))
        self.http = httpx.Client(base_url=self.processes[-1].url, timeout=120, trust_env=False)

    def wait_until_up(self):
        for process in self.processes:
            process.wait()
        if len(self.replicas) > 1:
            wait_until(self._router_has_all)

    def _router_has_all(self):
        replicas = self.http.get("/v1/placement").json()["replicas"]
        return sum(replica["up"] for replica in replicas) == len(self.replicas)

    @contextlib.contextmanager
    def full_disk(self):
        stop = threading.Event()

        def keep_full():
            with open(self._disk / "filler", "ab", buffering=0) as filler:
                while not stop.wait(0.005):
                    with contextlib.suppress(OSError):
                        while True:
                            filler.write(bytes(2**20))

        filling = threading.Thread(target=keep_full)
        filling.start()
        try:
            wait_until(lambda: shutil.disk_usage(self._disk).free == 0)
            yield
        finally:
            stop.set()
            filling.join()
            (self._disk / "filler").unlink()

    @contextlib.contextmanager
    def database_away(self):
        with contextlib.ExitStack() as back:
            if self._postgres:
                self._postgres.crash()
                back.callback(self._postgres.start)
            for file in self._disk.rglob("registry.sqlite"):
                connection = back.enter_context(contextlib.closing(sqlite3.connect(file, 60)))
                connection.execute("BEGIN EXCLUSIVE")
            yield


class Client:
    """Makes changes and requests, and holds each answer against its own model of the names."""

    def __init__(self, site, trainer, seed):
        self.site, self.http, self.trainer = site, site.http, trainer
        self.rng = random.Random(seed)
        self.names = Names()
        self.acknowledged = Counter()
        self.deleted = set()
        """The digests of loads by path whose folders the trainer has deleted, and no alias has."""
        self.counted = []
        """When each request was answered, with its digest."""
        self.kills = []
        self.num_unanswered = 0

    def change(self, kind=None):
        """Make a random change. Return its name, the state that it leads to, and its status."""
        plain = [name for name in ADAPTERS if name in self.names.versions]
        kinds = ["upload"] * 3 + ["load"] * 2
        if plain:
            kinds += ["mix", "alias", "alias", "rollback", "unload"]
        kind = kind or self.rng.choice(kinds)
        name, after, send = getattr(self, f"_{kind}")(plain)
        try:
            response = send()
        except httpx.TransportError:
            return name, after, None
        print(kind, name, response.status_code, response.text[:300])
        if response.status_code == 200:
            self.names = after
            self.acknowledged[kind] += 1
        return name, after, response.status_code

    def _upload(self, plain):
        name, weights = self.rng.choice(ADAPTERS), self.trainer.save()
        archive = subprocess.check_output(["tar", "-ch", "-C", weights.ref.path, "."])
        shutil.rmtree(weights.ref.path)
        params = {"pinned": self.rng.random() < 0.5} if name == "a" else {}
        send = partial(self.http.put, f"/v1/adapters/{name}", content=archive, params=params)
        return name, self.names.pointing(name, weights), send

    def _load(self, plain):
        name, weights = self.rng.choice(ADAPTERS), self.trainer.save()
        older = self.names.versions.get(name, [])[-2:-1]
        for checkpoint in older:  # as save_total_limit does
            if os.path.isdir(checkpoint.ref.path):
                shutil.rmtree(checkpoint.ref.path)
                if not any((name, checkpoint) in each for each in self.names.aliases.values()):
                    self.deleted.add(checkpoint.digest)
        return (
            name,
            self.names.pointing(name, weights),
            self._post(name, lora_path=weights.ref.path),
        )

    def _mix(self, plain):
        name = self.rng.choice(MIXES)
        parts = self.rng.sample(plain, min(2, len(plain)))
        shares = {part: self.rng.choice([0.25, 0.5]) for part in parts}
        weights = mix_of([(self.names.versions[part][-1], shares[part]) for part in parts])
        return name, self.names.pointing(name, weights), self._post(name, mix=shares)

    def _alias(self, plain):
        name = self.rng.choice(ALIASES)
        choices = [(target, None) for target in plain]
        choices += [(target, each) for target in plain for each in self._usable(target)]
        targets = self.rng.sample(choices, self.rng.choice([1, 2]))
        shares = {spell(*target): 1 for target in targets}
        return name, self.names.aliasing(name, targets), self._post(name, alias=shares)

    def _rollback(self, plain):
        name = self.rng.choice(plain)
        weights = self.rng.choice(self._usable(name))
        send = self._post(name, alias={f"{name}@{weights.digest[:12]}": 1})
        return name, self.names.pointing(name, weights), send

    def _unload(self, plain):
        name = self.rng.choice([*self.names.versions, *self.names.aliases])
        return name, self.names.without(name), partial(self.http.delete, f"/v1/adapters/{name}")

    def _usable(self, name):
        return [each for each in self.names.versions[name] if each.digest not in self.deleted]

    def _post(self, name, **fields):
        body = {"lora_name": name, "load_inplace": True, **fields}
        return partial(self.http.post, LOAD, json=body)

    def settle(self, name, after):
        """Find out whether a change that got no 200 was made. Either is right, but nothing else."""
        response = self.http.get(f"/v1/adapters/{name}")
        assert response.status_code in (200, 404), response.text
        found = response.json()
        pointer = found.get("digest") or (found.get("alias") and set(found["alias"]))
        if pointer != self.names.pointer(name):
            assert pointer == after.pointer(name)
            self.names = after

    def ask(self, model, allowed, may_fail=False):
        body = {"model": model, "prompt": PROMPT, "max_tokens": 2, "ignore_eos": True}
        try:
            response = self.http.post("/v1/completions", json=body | {"echo": True, "logprobs": 0})
        except httpx.TransportError:
            response = None
        if response is None or response.status_code >= 500:
            assert may_fail, (model, response and response.text)
            self.num_unanswered += 1
        elif response.status_code == 404:
            assert None in allowed, (model, response.text)
        elif response.status_code == 410:
            assert self.deleted & {each.digest for each in allowed if each}, (model, response.text)
        else:
            assert response.status_code == 200, (model, response.text)
            self._check_answer(model, allowed, response)

    def _check_answer(self, model, allowed, response):
        digest = response.headers["x-manylora-adapter"].rpartition("@")[2]
        self.counted.append((time.monotonic(), digest))
        by_digest = {each.digest: each for each in allowed if each}
        assert digest in by_digest, f"{model} answered with other weights"
        ours = response.json()["choices"][0]["logprobs"]["token_logprobs"][1 : len(PROMPT)]
        assert largest_gap(ours, self.trainer.logprobs(by_digest[digest])) < 1e-3

    def check_names(self, names=ADAPTERS + MIXES + ALIASES, may_fail=False):
        for name in names:
            for _ in self.site.replicas:
                self.ask(name, self.names.answers(name), may_fail)

    def check_versions(self):
        for name, versions in self.names.versions.items():
            listed = self.http.get(f"/v1/adapters/{name}").json()["versions"]
            newest = [each["digest"] for each in listed[: len(versions)]]
            assert newest == [each.digest for each in reversed(versions)]
            for weights in versions:
                self.ask(f"{name}@{weights.digest[:12]}", [weights])

    def work(self, num_changes):
        for _ in range(num_changes):
            name, _, status = self.change()
            assert status == 200
            self.check_names([name, self.rng.choice(ALIASES + MIXES)])

    def work_until_killed(self):
        victim = self.rng.choice(self.site.processes)

        def kill():
            victim.kill()
            self.kills.append(time.monotonic())  # the change under way may end much later

        killer = threading.Timer(self.rng.uniform(0, 0.5), kill)
        killer.start()
        status = 200
        while status == 200 and killer.is_alive():
            name, after, status = self.change()
            if status == 200:
                self.check_names([name], may_fail=True)
        killer.join()
        assert status in (200, 502, 503, None)
        victim.stop()
        victim.start()
        self.site.wait_until_up()
        self.settle(name, after)

    def work_in_trouble(self, trouble):
        """Serving goes on, and a change is refused as one to try again."""
        with trouble:
            self.check_names(may_fail=len(self.site.replicas) > 1)
            name, after, status = self.change("upload")
            assert status == 503
            self.check_names([name], may_fail=len(self.site.replicas) > 1)
        self.settle(name, after)
        wait_until(lambda: self.change("upload")[2] == 200)

    def check_bill(self):
        def is_safe(answered_at):
            return not any(0 <= kill - answered_at <= LOST_SECONDS for kill in self.kills)

        most = Counter(digest for _, digest in self.counted)
        least = Counter(digest for answered_at, digest in self.counted if is_safe(answered_at))

        def whole_bill():
            billed = Counter()
            for row in self.http.get("/v1/usage").json().get("data", ()):
                assert row["prompt_tokens"] == len(PROMPT) * row["requests"]
                assert row["completion_tokens"] == 2 * row["requests"]
                billed[row["digest"]] += row["requests"]
            return billed >= least and billed

        billed = wait_until(whole_bill, 30)
        assert (billed - most).total() <= self.num_unanswered
        assert least.total() > most.total() / 4


@pytest.fixture
def disk(tmp_path):
    (disk := tmp_path / "disk").mkdir()
    subprocess.check_call(["mount", "-t", "tmpfs", "-o", "size=24m", "tmpfs", disk])
    yield disk
    subprocess.call(["umount", "--lazy", disk])


slow = pytest.mark.slow


@pytest.mark.parametrize(
    ("num_replicas", "registry", "num_kills", "seed"),
    [
        (1, "embedded", 1, 0),
        pytest.param(1, "embedded", 8, 1, marks=slow),
        pytest.param(2, "embedded", 6, 2, marks=slow),
        pytest.param(2, "folder", 6, 3, marks=slow),
        pytest.param(1, "postgres", 5, 4, marks=slow),
        pytest.param(2, "postgres", 6, 5, marks=slow),
    ],
)
def test_nothing_acknowledged_is_lost(
    tiny_llama, tiny_adapters, tmp_path, disk, request, num_replicas, registry, num_kills, seed
):
    flags, postgres = [], None
    if registry == "folder":
        flags = ["--registry", disk / "shared"]
    elif registry == "postgres":
        postgres = Postgres(tmp_path / "postgres")
        postgres.start()
        request.addfinalizer(postgres.crash)
        bucket = request.getfixturevalue("s3")
        flags = ["--registry", postgres.url, "--registry-files", bucket.url("files")]
    site = Site(tiny_llama, disk, num_replicas, flags, postgres)
    try:
        client = Client(site, Trainer(tiny_llama, tiny_adapters["a"], tmp_path), seed)
        site.wait_until_up()
        harms = [client.work_until_killed] * num_kills
        harms.append(lambda: client.work_in_trouble(site.full_disk()))
        harms.append(lambda: client.work_in_trouble(site.database_away()))
        client.rng.shuffle(harms)
        for harm in harms:
            client.work(12)
            harm()
            client.check_names()
            client.check_versions()
        client.check_bill()
        assert len(client.acknowledged) == 6
    finally:
        logs = [process.stop() for process in reversed(site.processes)]
        for log in logs:
            print(*[line for line in log.splitlines() if "Loaded adapter" not in line], sep="\n")
    assert not any("Traceback" in log for log in logs)
