"""The noisy tenant of the `noisy-neighbour` probe: the costliest requests that we know."""

import asyncio
import importlib.util
import json
import random
from collections import Counter
from collections.abc import Callable
from multiprocessing.synchronize import Event
from typing import Any, NamedTuple

import aiohttp

HAS_S3 = importlib.util.find_spec("boto3") is not None
LOOPING_ADAPTERS = tuple(f"noisy-loop-{number}" for number in range(4))
LOOPING_TEMPLATE = "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}"


class _Kind(NamedTuple):
    title: str
    make_body: Callable[[], bytes]
    path: str = "/v1/completions"
    leave_after: float | None = None
    """The seconds after which the client gives up."""


def random_tokens(rng: random.Random, count: int) -> list[int]:
    return [rng.randrange(1000, 40_000) for _ in range(count)]


def tenant_session(url: str, key: str) -> aiohttp.ClientSession:
    headers = {"authorization": f"Bearer {key}", "content-type": "application/json"}
    return aiohttp.ClientSession(url, headers=headers, timeout=aiohttp.ClientTimeout())


def make_noise(url: str, stop: Event) -> None:
    """Send each kind of request again a second after its last answer, until `stop` is set."""
    asyncio.run(_send_all(url, stop))


async def _send_all(url: str, stop: Event) -> None:
    outcomes: Counter[tuple[str, str]] = Counter()

    async def repeat(client: aiohttp.ClientSession, kind: _Kind) -> None:
        while True:
            try:
                async with (
                    asyncio.timeout(kind.leave_after),
                    client.post(kind.path, data=kind.make_body()) as response,
                ):
                    async for _ in response.content.iter_any():
                        pass
                    outcomes[kind.title, str(response.status)] += 1
            except TimeoutError:
                outcomes[kind.title, "left"] += 1
            await asyncio.sleep(1)

    async with tenant_session(url, "noisy") as client:
        tasks = [asyncio.create_task(repeat(client, kind)) for kind in _kinds(random.Random(0))]
        await asyncio.to_thread(stop.wait)
        for task in tasks:
            task.cancel()
    for (title, status), count in sorted(outcomes.items()):
        print(f"  the noisy tenant's {title}: {count} times {status}")


def _body(**fields: Any) -> bytes:
    return json.dumps({"model": "noisy"} | fields).encode()


def _fixed(**fields: Any) -> Callable[[], bytes]:
    body = _body(**fields)
    return lambda: body


def _huge(field: bytes, item: bytes, count: int) -> Callable[[], bytes]:
    body = b'{"model":"noisy","%b":[%b]}' % (field, ((item + b",") * count)[:-1])
    return lambda: body


def _kinds(rng: random.Random) -> list[_Kind]:
    def urgent() -> bytes:
        return _body(prompt=random_tokens(rng, 500), priority=-1)

    def echo(n: int) -> bytes:
        # It is urgent, or it would wait behind the tenant's 2,048 sequences until the end.
        prompt = random_tokens(rng, 2000)
        return _body(prompt=prompt, n=n, echo=True, logprobs=20, max_tokens=1, priority=-1)

    def enum() -> bytes:
        values = [f"{rng.getrandbits(28):x}" for _ in range(20_000)]
        return _body(prompt="Pick", n=64, guided_json={"enum": values})

    long_texts = [f"{number:2} " + "word " * 199_999 for number in range(31)]
    kinds = [
        _Kind("16 prompts, n 128", _fixed(prompt=list("abcdefghijklmnop"), n=128, max_tokens=64)),
        _Kind("priority -1", urgent),
        _Kind("echo with logprobs, n 128", lambda: echo(128)),
        _Kind("the same at n 64, within the limit", lambda: echo(64)),
        _Kind("11 million lists", _huge(b"ignored", b"[]", 11_000_000)),
        _Kind("10 million ids to detokenize", _huge(b"tokens", b"1", 10_000_000), "/detokenize"),
        _Kind("16 million ids", _huge(b"prompt", b"1", 16_000_000)),
        _Kind("31 long texts", _fixed(prompt=long_texts)),
        _Kind("20,000-value enum, then gone", enum, leave_after=1),
    ]
    for name in LOOPING_ADAPTERS:
        hello = _fixed(model=name, messages=[{"role": "user", "content": "Hello"}])
        kinds.append(_Kind("looping template", hello, "/v1/chat/completions"))
    if HAS_S3:
        for number in range(16):
            kinds.append(_Kind("cold name", _fixed(model=f"noisy-cold-{number}", prompt="Hi")))
    return kinds
