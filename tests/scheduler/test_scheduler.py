"""The engine's loop over a fake device, whose tokens depend on all that a real one would read."""

import random
import zlib
from concurrent.futures import Future
from types import SimpleNamespace

import pytest

from manylora.config.engine import PAGE_TOKENS, EngineConfig
from manylora.engine.engine import Engine
from manylora.errors import AdapterError, RequestError
from manylora.protocol import (
    Abort,
    Adapter,
    AdapterRef,
    Logprobs,
    Progress,
    Request,
    Sampling,
    Submit,
)
from manylora.scheduler.plan import LAST_SAMPLED, ArenaUpload, Evict, Limits, Move, Pool, Result
from manylora.scheduler.prefetch import PATIENCE
from manylora.scheduler.scheduler import Scheduler

VOCABULARY = 20


def adapter(name, nbytes):
    return Adapter(
        ref=AdapterRef(name, name, name), nbytes=nbytes, rank=1, targets=(), vocab_size=VOCABULARY
    )


def next_token(digest, tokens):
    return zlib.crc32(repr((digest, tokens)).encode()) % VOCABULARY


def expected_tokens(request):
    tokens, digest = list(request.token_ids), request.adapter and request.adapter.ref.digest
    for _ in range(request.params.max_tokens):
        tokens.append(next_token(digest, tokens))
        if tokens[-1] in request.params.stop_token_ids:
            break
    return tokens[len(request.token_ids) :]


class FakeRunner:
    """Gives the engine a fake device in place of a model."""

    def __init__(self, device):
        self.limits = device.limits
        self.info = SimpleNamespace(vocab_size=VOCABULARY)
        self.arena = SimpleNamespace(has_host_copy=lambda digest: False)
        self.backend = SimpleNamespace(wait_until_nearly_done=device.wait_until_nearly_done)
        self._device = device

    def check(self, request):
        pass

    def apply(self, transfer):
        return self._device.apply(transfer)

    def forward(self, plan):
        return self._device.forward(plan)

    def finish(self, result, sampling):
        return lambda: result


class FakeEngine:
    """The real engine, stepped by hand, over a fake device whose uploads take their time."""

    def __init__(self, limits, rng, overlap=True, broken=(), fair=True, speculation=None):
        self.limits, self.rng, self.broken = limits, rng, broken
        self.arena, self.extents, self.uploading = [None] * limits.adapter_bytes, {}, {}
        self.page_table, self.cache, self.states, self.last_sampled = {}, {}, {}, {}
        self.moves, self.slow, self.kept = 0, set(), {}
        self.tokens, self.scored, self.finished = {}, {}, {}
        config = EngineConfig(model="fake", online=fair, overlap=overlap, speculation=speculation)
        self.engine = Engine(config, self.receive, FakeRunner(self))
        self.scheduler = self.engine._scheduler

    @property
    def in_flight(self):
        return self.engine._in_flight

    def wait_until_nearly_done(self):
        self.is_nearly_done = True

    def turn(self):
        self.is_nearly_done = False
        for digest in list(self.uploading):
            if self.rng.random() < 0.4 and digest not in self.slow:
                self.end_upload(digest)
        self.engine.read_inbox(timeout=0)
        return self.engine.step()

    def receive(self, event):
        for update in event.updates if isinstance(event, Progress) else ():
            assert update.request_id not in self.finished
            self.tokens.setdefault(update.request_id, []).extend(update.token_ids)
            self.scored.setdefault(update.request_id, []).extend(update.prompt_logprobs or [])
            if update.finish_reason:
                self.finished[update.request_id] = update

    def end_upload(self, digest):
        upload = self.uploading.pop(digest)
        if digest in self.broken:
            upload.set_exception(AdapterError("gone"))
            return
        offset, size = self.extents[digest]
        self.arena[offset : offset + size] = [(digest, index) for index in range(size)]
        upload.set_result(None)

    def apply(self, transfer):
        match transfer:
            case ArenaUpload(new, offset):
                assert offset + new.nbytes <= len(self.arena)
                self.arena[offset : offset + new.nbytes] = [None] * new.nbytes
                self.extents[new.ref.digest] = offset, new.nbytes
                self.uploading[new.ref.digest] = Future()
                return self.uploading[new.ref.digest]
            case Move(digest, offset):
                assert digest not in self.uploading
                old, size = self.extents[digest]
                self.arena[offset : offset + size] = self.arena[old : old + size]
                self.extents[digest] = offset, size
                self.moves += 1
            case Evict(digest, _):
                assert digest not in self.uploading
                self.extents.pop(digest, None)
        return None

    def forward(self, plan):
        assert len(plan.token_ids) <= self.limits.step_tokens
        assert len(set(plan.rows)) == len(plan.rows) <= self.limits.rows
        self.page_table |= plan.cache.pages
        for row, start, count, first in plan.cache.replays:
            page = self.page_table[len(self.limits.pools) - 1, row, 0]
            assert len(self.states[page]) == start + 1
            self.states[page] += tuple(self.kept[first + n] for n in range(count))
        for source, target in plan.cache.copies:
            self.states[target] = self.states[source]
        digests = []
        for digest, stop in plan.groups:
            digests += [digest] * (stop - len(digests))
            if digest:
                offset, size = self.extents[digest]
                assert self.arena[offset : offset + size] == [
                    (digest, index) for index in range(size)
                ]

        places = [
            (span, start + n)
            for span, start in enumerate(plan.starts)
            for n in range(plan.counts[span])
        ]
        ids = [
            self.last_sampled[plan.rows[span]] if token == LAST_SAMPLED else token
            for (span, _), token in zip(places, plan.token_ids.tolist(), strict=True)
        ]
        histories = [
            self.layer(table, plan, digests, places, ids) for table in range(len(self.limits.pools))
        ]
        if plan.verifies:
            self.kept.update(enumerate(ids, plan.first_kept))
            return Result(tokens=list(self.verify(plan, histories)))
        wanted = places if plan.logit_indices is None else [places[i] for i in plan.logit_indices]
        assert len(wanted) == len(plan.ending) + sum(len(each.targets) for each in plan.scorings)
        tokens = []
        for index, span in enumerate(plan.ending):
            assert wanted[index] == (span, plan.starts[span] + plan.counts[span] - 1)
            assert len({seen[span] for seen in histories}) == 1
            digest, *context = histories[0][span]
            assert digest == digests[span]
            tokens.append([next_token(digest, context)])
            self.last_sampled[plan.rows[span]] = tokens[-1][0]
        scored = [
            [
                Logprobs(0.0, wanted[scoring.first + n][1], [target], [])
                for n, target in enumerate(scoring.targets)
            ]
            for scoring in plan.scorings
        ]
        return Result(tokens=tokens, prompt_logprobs=scored)

    def verify(self, plan, histories):
        for span, start in enumerate(plan.starts):
            [(digest, *context)] = {seen[span] for seen in histories}
            self.last_sampled[plan.rows[span]] = next_token(digest, context)
            stood = [next_token(digest, context[: start + 1])]
            while context[start + len(stood) :][:1] == stood[-1:]:
                stood.append(next_token(digest, context[: start + 1 + len(stood)]))
            yield stood

    def layer(self, table, plan, digests, places, ids):
        """Each span's adapter and tokens, as one pool tells them.

        An entry stands for everything up to its token.
        """
        pool, histories = self.limits.pools[table], {}

        def slot(span, position):
            page = self.page_table[table, plan.rows[span], position // PAGE_TOKENS]
            assert 0 <= page < pool.pages
            return table, page, position % PAGE_TOKENS

        for (span, position), token in zip(places, ids, strict=True):
            if pool.recurrent:
                memory, before, after = self.states, *[slot(span, 0)[1]] * 2
            else:
                memory, before, after = (
                    self.cache,
                    position and slot(span, position - 1),
                    slot(span, position),
                )
            histories[span] = memory[after] = (
                *(memory[before] if position else [digests[span]]),
                token,
            )
            assert len(histories[span]) == position + 2
        for span, history in () if pool.recurrent else histories.items():
            start = plan.starts[span]
            for at in range(max(start - (pool.window or start), 0), len(history) - 1):
                assert self.cache[slot(span, at)] == history[: at + 2]
        return histories


POOLS = {
    "full": lambda rng: [Pool(rng.choice([6, 10, 40]))],
    "windowed": lambda rng: [Pool(rng.choice([6, 10, 40]), rng.choice([3, 16, 37]))],
    "both": lambda rng: [
        Pool(rng.choice([10, 40])),
        Pool(rng.choice([5, 9, 40]), rng.choice([3, 16, 30])),
    ],
    "recurrent": lambda rng: [
        Pool(rng.choice([8, 12, 60])),
        Pool(rng.choice([2, 4, 20]), recurrent=True),
    ],
}


def random_run(seed, kind, speculation=None):
    rng = random.Random(seed)
    limits = Limits(
        rows=rng.choice([1, 3, 8]) * (4 if speculation else 1),
        step_tokens=rng.choice([5, 24, 200]),
        pools=tuple(POOLS[kind](rng)),
        adapter_bytes=24,
        max_speculative_batch=32,
    )
    engine = FakeEngine(
        limits, rng, overlap=seed % 3 > 0, broken={"a0"}, fair=seed % 4 > 0, speculation=speculation
    )
    scheduler, residency = engine.scheduler, engine.scheduler.residency
    adapters = [adapter(f"a{index}", rng.randint(1, 12)) for index in range(10)]
    stems = [rng.choices(range(VOCABULARY), k=40) for _ in range(2)]
    requests, aborted = {}, set()
    for _ in range(20_000):
        if len(requests) < 40 and rng.random() < 0.5:
            prompt = rng.choice(stems)[: rng.randint(0, 40)] + rng.choices(
                range(VOCABULARY), k=rng.randint(1, 10)
            )
            sampling = Sampling(
                max_tokens=rng.randint(1, 40),
                stop_token_ids=frozenset([0] * rng.randint(0, 1)),
                prompt_logprobs=rng.choice([None, None, 0]),
            )
            chosen = rng.choice([None, *adapters])
            options = {"stream": rng.random() < 0.5, "priority": rng.choice([0, 0, -1])}
            if seed % 2:
                options |= rng.choice([{"tenant": "big"}] * 4 + [{"tenant": "small", "weight": 2}])
            request = Request(
                id=str(len(requests)), token_ids=prompt, params=sampling, adapter=chosen, **options
            )
            requests[request.id] = request
            engine.engine.send(Submit([request]))
        if requests and rng.random() < 0.02:
            aborted.add(victim := rng.choice(list(requests)))
            engine.engine.send(Abort([victim]))
        if rng.random() < 0.1:
            rng.choice([residency.drop, residency.unpin])(rng.choice(adapters).ref.digest)
        if rng.random() < 0.02:
            rng.choice([residency.offer, residency.pin])(rng.choice(adapters[1:3]))
        if rng.random() < 0.01:
            scheduler.cache.forget()
        engine.turn()
        if len(engine.finished) == 40:
            break

    assert engine.finished.keys() == requests.keys()
    for request in requests.values():
        last, expected = engine.finished[request.id], expected_tokens(request)
        assert engine.tokens[request.id] == expected[: len(engine.tokens[request.id])]
        if last.finish_reason == "abort":
            assert request.id in aborted
        elif last.finish_reason == "error":
            assert last.digest == "a0" or "pinned" in str(last.error)
        else:
            assert engine.tokens[request.id] == expected
            if request.params.prompt_logprobs is not None:
                scored = [(entry.rank, *entry.top_ids) for entry in engine.scored[request.id]]
                assert scored == list(enumerate(request.token_ids[1:]))
    for each in adapters:
        residency.drop(each.ref.digest)
    for _ in range(50):
        engine.turn()
    stats = scheduler.stats()
    assert (stats.running, stats.waiting, stats.kv_usage, stats.adapter_bytes) == (0, 0, 0, 0)
    assert not engine.extents
    return stats.preemptions, stats.prefix_hits, stats.accepted if speculation else engine.moves


@pytest.mark.parametrize(
    "seeds", [range(24), pytest.param(range(24, 120), marks=pytest.mark.slow)], ids=["few", "more"]
)
@pytest.mark.parametrize("kind", POOLS)
def test_random_runs_finish_correctly_and_leak_nothing(kind, seeds, monkeypatch):
    monkeypatch.setattr("manylora.scheduler.cache.recurrent._SNAPSHOT_PAGES", 1)
    runs = [random_run(seed, kind) for seed in seeds]
    preemptions, prefix_hits, moves = map(sum, zip(*runs, strict=True))
    assert min(preemptions, prefix_hits, moves) > 25


def test_a_busy_adapter_cannot_starve_a_cold_one():
    engine = FakeEngine(
        Limits(rows=8, step_tokens=64, pools=(Pool(64),), adapter_bytes=10), random.Random(0)
    )
    busy, cold = adapter("busy", 6), adapter("cold", 6)
    for turn in range(PATIENCE + 40):
        name, chosen = ("cold", cold) if turn == 10 else (str(turn), busy)
        submit(engine, name, chosen)
        engine.turn()
    assert engine.finished["cold"].finish_reason == "length"
    assert list(engine.finished).index("cold") > 20  # until then, resident work went ahead


def test_a_step_is_committed_only_after_the_inputs_that_were_announced_are_launched():
    engine = FakeEngine(Limits(rows=8, step_tokens=64, pools=(Pool(64),)), random.Random(0))
    first, second = (
        Request(id=name, token_ids=[1], params=Sampling(max_tokens=1), adapter=None)
        for name in "ab"
    )
    engine.engine.send(Submit([first], more=True))
    assert engine.turn() == 0
    assert engine.turn() > 0 and not engine.finished
    engine.engine.send(Submit([second]))
    engine.turn()
    assert list(engine.finished) == ["a"] and engine.in_flight
    engine.turn()
    assert list(engine.finished) == ["a", "b"]
    assert engine.turn() is None


def test_pins_cannot_exceed_the_arena():
    residency = Scheduler(
        Limits(rows=1, step_tokens=1, pools=(Pool(1),), adapter_bytes=10)
    ).residency
    residency.pin(adapter("first", 6))
    with pytest.raises(AdapterError, match="--adapter-memory"):
        residency.pin(adapter("second", 6))


def submit(engine, name, chosen, max_tokens=5):
    engine.scheduler.add(
        Request(id=name, token_ids=[1], params=Sampling(max_tokens=max_tokens), adapter=chosen)
    )


def turns(engine, count):
    for _ in range(count):
        engine.turn()


def test_a_pinned_adapter_does_not_wait_behind_a_cold_one():
    engine = FakeEngine(
        Limits(rows=8, step_tokens=64, pools=(Pool(64),), adapter_bytes=12), random.Random(0)
    )
    engine.scheduler.residency.pin(pinned := adapter("pinned", 2))
    submit(engine, "long", adapter("busy", 6), max_tokens=4 * PATIENCE)
    submit(engine, "cold", adapter("cold", 6))
    turns(engine, 2 * PATIENCE)
    submit(engine, "pinned", pinned)
    turns(engine, 10)
    assert list(engine.finished) == ["pinned"]
    turns(engine, 3 * PATIENCE)
    assert list(engine.finished) == ["pinned", "long", "cold"]


def test_a_slow_upload_holds_up_only_its_own_requests():
    engine = FakeEngine(
        Limits(rows=4, step_tokens=64, pools=(Pool(64),), adapter_bytes=10), random.Random(0)
    )
    engine.scheduler.residency.offer(ready := adapter("ready", 4))
    turns(engine, 30)
    engine.slow = {"slow"}
    for index in range(40):
        submit(engine, f"slow-{index}", adapter("slow", 4))
    submit(engine, "ready", ready)
    submit(engine, "base", None)
    turns(engine, 10)
    assert engine.finished.keys() == {"ready", "base"}
    engine.slow = set()
    turns(engine, 200)
    assert list(engine.finished)[2:] == [f"slow-{index}" for index in range(40)]


def test_a_pin_outlasts_a_failed_upload():
    engine = FakeEngine(
        Limits(rows=8, step_tokens=64, pools=(Pool(64),), adapter_bytes=10),
        random.Random(0),
        broken={"pinned"},
    )
    engine.scheduler.residency.pin(pinned := adapter("pinned", 4))
    submit(engine, "failed", pinned)
    turns(engine, 30)
    assert engine.finished["failed"].finish_reason == "error"
    assert not engine.extents  # it is not tried again until it is asked for
    engine.broken = ()
    for chosen in pinned, adapter("second", 6), adapter("third", 6):
        submit(engine, chosen.ref.name, chosen)
        turns(engine, 30)
        assert engine.finished[chosen.ref.name].finish_reason == "length"
    assert engine.extents.keys() == {"pinned", "third"}


@pytest.mark.parametrize(
    "params", [Sampling(max_tokens=1), Sampling(max_tokens=9, stop_token_ids=frozenset(range(20)))]
)
def test_a_last_token_that_no_grammar_constrained_is_an_error(params):
    def accept(token):
        raise RequestError("a dead end")

    engine = FakeEngine(Limits(rows=1, step_tokens=8, pools=(Pool(4),)), random.Random(0))
    request = Request(id="a", token_ids=[1], params=params, adapter=None)
    engine.scheduler.add(request, SimpleNamespace(accept=accept))
    turns(engine, 3)
    assert engine.finished["a"].finish_reason == "error"
