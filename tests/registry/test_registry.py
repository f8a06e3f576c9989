"""The registry by itself, with no engine."""

import asyncio
import contextlib
import hashlib
import sqlite3
from collections import Counter

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from manylora.errors import ConfigError, NotFoundError, QuotaError, RequestError, UnavailableError
from manylora.registry import database, schema
from manylora.registry.aliases import parse_alias
from manylora.registry.location import open_registry
from manylora.registry.records import MixPart, VersionRecord
from manylora.registry.settings import RegistrySettings
from manylora.registry.uploads import receiving
from manylora.sources import DiskCache, identify
from manylora.tenancy.caller import OPERATOR, Caller, Names, Rights
from tests.support.folders import adapter_contents
from tests.support.replicas import eventually


def digest(number):
    return hashlib.sha256(str(number).encode()).hexdigest()


def version(number, **fields):
    return VersionRecord(digest(number), f"/runs/{number}", **fields)


def tenant(name, **limits):
    own = Names([f"{name}/*"])
    return Caller(tenant=name, rights=Rights(adapters=own, load=own, **limits))


def kept(registry, name):
    return [each.digest for each in registry.index.record(name).versions]


async def push(registry, name, weights, caller=OPERATOR):
    def fill(upload):
        for path, text in adapter_contents(weights).items():
            upload.add(path, len(text), [text.encode()])

    async with receiving(registry, caller, name, fill, 2**20) as received:
        await received.synced
        await registry.put(caller, name, received.version)
    return received.version


@pytest.fixture
async def opened(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    registries = []

    async def opened(place=None, files=None, address="127.0.0.1:8000", base="org/base"):
        settings = RegistrySettings(place=place and str(place), files=files)
        cache = DiskCache(tmp_path / f"cache-{len(registries)}")
        registries.append(open_registry(settings, address, base, cache, [base]))
        await registries[-1].start()
        return registries[-1]

    yield opened
    for registry in registries:
        await registry.close()


async def test_the_default_is_made_at_the_first_write_for_one_base_and_address(opened, tmp_path):
    first, unaware = await opened(), await opened()
    assert not (tmp_path / "state").exists()
    await first.put(OPERATOR, "sql", version(1), pinned=True)
    with pytest.raises(UnavailableError, match="Another process uses"):
        await unaware.put(OPERATOR, "sql", version(2))
    with pytest.raises(ConfigError, match="Another process uses"):
        await opened()
    for other in await opened(address="127.0.0.1:8001"), await opened(base="other/base"):
        assert other.get("sql") is None
    await first.close()
    assert (await opened()).get("sql") == first.get("sql")


@pytest.mark.parametrize("options", [{"place": "none"}, {"address": None}])
async def test_none_and_a_free_port_keep_nothing(opened, tmp_path, options):
    registry = await opened(**options)
    await push(registry, "sql", "one")
    assert len(await registry.audit(OPERATOR, limit=9)) == 1
    await registry.close()
    assert not list(tmp_path.rglob("*.safetensors")) and not (tmp_path / "state").exists()


async def test_another_bases_registry_and_a_later_releases_are_refused(opened, tmp_path):
    await (await opened(tmp_path / "r")).close()
    with pytest.raises(ConfigError, match="another base, org/base"):
        await opened(tmp_path / "r", base="org/other")
    with contextlib.closing(sqlite3.connect(tmp_path / "r/registry.sqlite")) as connection:
        connection.executescript("UPDATE manylora_schema SET version_num = '9999'")
    with pytest.raises(ConfigError, match="later release"):
        await opened(tmp_path / "r")


@pytest.mark.parametrize(
    ("place", "files", "cause"),
    [
        ("mysql://host/db", None, "cannot be a mysql"),
        ("s3://bucket/registry", None, "--registry-files"),
        ("postgresql://host/db", None, "needs --registry-files"),
        ("folder", "gs://bucket", "a folder or s3"),
        (None, "s3://bucket/files", "needs --registry"),
        ("", None, "is empty"),
    ],
)
def test_mistakes_in_the_flags_are_named(place, files, cause):
    with pytest.raises(ConfigError, match=cause):
        RegistrySettings(place=place, files=files)


async def test_the_migrations_make_the_schema(opened, tmp_path):
    with (await opened(tmp_path / "r")).database.transaction() as connection:
        context = MigrationContext.configure(
            connection, opts={"version_table": database.VERSION_TABLE}
        )
        assert compare_metadata(context, schema.metadata) == []
        assert context.get_current_revision() == schema.REVISION


async def test_five_versions_are_kept_and_those_that_an_alias_or_a_mix_needs(opened, tmp_path):
    registry, follower = await opened(tmp_path / "r"), await opened(tmp_path / "r")
    for number in range(2):
        await registry.put(OPERATOR, "sql", version(number))
    await registry.put(OPERATOR, "blend", version("mix", parts=(MixPart("sql", digest(0), 0.5),)))
    shares = {f"sql@{digest(1)[:12]}": 1, f"blend@{digest('mix')}": 1}
    await registry.alias(OPERATOR, "prod", parse_alias(shares))
    for number in range(2, 9):
        await registry.put(OPERATOR, "sql", version(number))
    await registry.remove(OPERATOR, "blend")
    assert kept(registry, "sql") == [digest(number) for number in (0, 1, 4, 5, 6, 7, 8)]
    assert registry.resolve(f"sql@{digest(1)[:12].upper()}").version.digest == digest(1)
    assert registry.resolve(f"prod@{digest(1)}").name == "sql"
    assert registry.resolve(f"sql@{digest(2)}") is registry.resolve(f"prod@{digest(8)}") is None

    await follower.catch_up()
    await registry.alias(OPERATOR, "prod", parse_alias({"sql": 1}))
    await eventually(lambda: follower.revision == registry.revision)
    for each in registry, follower, await opened(tmp_path / "r"):
        assert kept(each, "sql") == [digest(number) for number in range(4, 9)]
        assert {record.name for record in each.index} == {"sql", "prod"}
        assert each.resolve("prod").version.digest == digest(8)


async def test_an_alias_splits_by_weight_and_a_session_stays(opened):
    registry = await opened("none")
    for name in "ab":
        await registry.put(OPERATOR, name, version(name))
    on_canary = []
    for shares in {"a": 9, "b": 1}, {"b": 1, "a": 1}:
        await registry.alias(OPERATOR, "prod", parse_alias(shares))
        sessions = [f"user-{number}" for number in range(2000)]
        on_canary.append({each for each in sessions if registry.resolve("prod", each).name == "b"})
    assert 160 < len(on_canary[0]) < 240 and 920 < len(on_canary[1]) < 1080
    assert on_canary[0] < on_canary[1]
    assert min(Counter(registry.resolve("prod").name for _ in range(1000)).values()) > 350
    await registry.alias(OPERATOR, "prod", parse_alias({"a": 0, "b": 1}))
    assert {registry.resolve("prod", each).name for each in ["", *sessions]} == {"b"}


async def test_aliases_that_cannot_work_are_refused(opened):
    registry = await opened("none")
    await registry.put(OPERATOR, "a", version(1))
    await registry.alias(OPERATOR, "prod", parse_alias({"a": 1}))
    for name, shares, inplace, error, cause in [
        ("a", {"prod": 1}, True, RequestError, "follow itself"),
        ("a", {"other": 1}, False, RequestError, "load_inplace"),
        ("prod", {f"a@{digest(2)}": 1}, False, NotFoundError, "no version"),
        (f"a@{digest(1)}", {"prod": 1}, False, RequestError, "asks for a version"),
    ]:
        with pytest.raises(error, match=cause):
            await registry.alias(OPERATOR, name, parse_alias(shares), inplace=inplace)
    for shares in {}, [], {"a": -1}, {"a": 0}, {"a": "1"}, {"a": True}, {"a": float("nan")}:
        with pytest.raises(RequestError):
            parse_alias(shares)
    assert registry.revision == 2


async def test_two_writers_lose_no_change_and_the_audit_has_each(opened, tmp_path):
    writers = [await opened(tmp_path / "r") for _ in range(2)]
    acme = tenant("acme")
    await asyncio.gather(*(writers[n % 2].put(acme, "acme/sql", version(n)) for n in range(20)))
    await writers[0].put(OPERATOR, "secret", version(0))
    entries = await writers[1].audit(acme, limit=100)
    assert [entry.revision for entry in entries] == list(range(20, 0, -1))
    assert [entry.before for entry in entries] == [*(entry.after for entry in entries[1:]), None]
    assert {entry.after for entry in entries} == set(map(digest, range(20)))
    assert await writers[1].audit(OPERATOR, name="acme/sql", before=3, limit=1) == [entries[-2]]


async def test_while_the_database_is_away_names_resolve_and_changes_fail(
    opened, tmp_path, monkeypatch
):
    monkeypatch.setattr(database, "_WAIT_SECONDS", 0.1)
    registry = await opened(tmp_path / "r")
    first = await push(registry, "sql", "one")
    with contextlib.closing(sqlite3.connect(tmp_path / "r/registry.sqlite")) as other:
        await asyncio.sleep(0)
        other.execute("BEGIN EXCLUSIVE")
        pushes = [push(registry, "sql", f"try {number}") for number in range(3)]
        errors = await asyncio.gather(*pushes, return_exceptions=True)
        assert {type(error) for error in errors} == {UnavailableError}
        assert registry.resolve("sql").version.digest == first.digest
    await eventually(lambda: not registry.is_away)
    second = await push(registry, "sql", "two")
    assert kept(registry, "sql") == [first.digest, second.digest]


@pytest.mark.parametrize("in_s3", [False, True])
async def test_files_last_as_long_as_a_version_names_them(opened, tmp_path, s3, in_s3):
    place = tmp_path / "r", s3.url("files") if in_s3 else None
    registry = await opened(*place)
    twin = await push(registry, "twin", "weights 0")
    pushed = [await push(registry, "sql", f"weights {number}") for number in range(8)]
    wanted = {each.digest for each in [twin, *pushed[3:]]}
    await eventually(lambda: set(registry.files.digests()) == wanted)
    folder = (await opened(*place)).files.fetch(twin.digest, twin.size)
    assert identify("", folder).digest == twin.digest
    await registry.remove(OPERATOR, "sql")
    await eventually(lambda: registry.files.digests() == [twin.digest])
    with pytest.raises(NotFoundError):
        (await opened(*place)).files.fetch(pushed[-1].digest, pushed[-1].size)


async def test_a_start_deletes_files_that_a_crash_left_without_a_row(opened):
    registry = await opened()
    stored = await push(registry, "sql", "one")
    await registry.close()
    (registry.local_folder / "files" / digest("orphan")).mkdir()
    (draft := registry.local_folder / "drafts/v1/users/dead/scratch/upload").mkdir(parents=True)
    (draft.parents[1] / "lock").touch()
    registry = await opened()
    await eventually(lambda: registry.files.digests() == [stored.digest])
    assert not draft.exists()


async def test_quotas_bound_a_tenants_names_and_bytes_but_not_its_swaps(opened):
    registry = await opened()
    acme = tenant("acme", max_adapters=2, max_stored_bytes=600)
    await push(registry, "acme/a", "a" * 98, acme)
    for number in range(9):
        await push(registry, "acme/b", str(number) * 98, acme)
    with pytest.raises(QuotaError, match="2 adapters"):
        await push(registry, "acme/c", "c", acme)
    with pytest.raises(QuotaError, match="600 bytes"):
        await push(registry, "acme/a", "more", acme)
    await push(registry, "beta/a", "b" * 700, tenant("beta"))
    await registry.remove(acme, "acme/b")
    await push(registry, "acme/c", "c" * 498, acme)
