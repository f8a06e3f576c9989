"""How the tenants file is read, and what an edit to it does."""

import asyncio
import threading

import pytest

from manylora.errors import ConfigError, RateLimitError
from manylora.tenancy import tenants
from manylora.tenancy.allowance import Allowance
from manylora.tenancy.tenants import TenantFile

TWO = "acme: {keys: [sk-acme, sk-old], weight: 2}\nbeta: {keys: sk-beta}\n"


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "Write {} for no tenants"),
        ("a: {adapters: x}", "missing required field `keys`"),
        ("a:\n  keys:\n", r"length >= 1.*keys"),
        ("a: {keys: k}\nb: {keys: k}", "also belongs to 'a'"),
        ("a: {keys: k}\na: {keys: l}", "line 2 repeats"),
        ("a: {keys: k, weight: 0}", "weight"),
        ("a: {keys: k, weight: nan}", "weight"),
        ("a:\n  keys: k\n  adapters: x, y", "as a list"),
        ("a: {keys: [k", "line 1"),
        ("a: {keys: k, requests_per_minute: 0}", "write 1 or more"),
        ("a: {keys: k, tokens_per_minute: 10.000}", "tokens_per_minute is '10.000'"),
        ("a: {keys: k, max_stored_bytes: lots}", "or unlimited"),
    ],
)
def test_a_mistake_in_the_file_is_named(tmp_path, text, cause):
    (file := tmp_path / "tenants.yaml").write_text(text)
    with pytest.raises(ConfigError, match=cause):
        TenantFile(str(file))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_file_is_read_as_it_was_typed(tmp_path, encoding):
    text = (
        "no:\r\n  keys: 0123\r\n  adapters: ['1.10', 'a[1]?', 'é/*']\r\n  load: Yes\r\n  pin: "
        "True\r\n"
    )
    (file := tmp_path / "tenants.yaml").write_bytes(text.encode(encoding))
    tenant = TenantFile(str(file)).find("0123")
    assert (tenant.tenant, tenant.rights.pin) == ("no", True)
    assert (
        list(map(tenant.sees, ["1.10", "a[1]?", "é/x/y", "1x10", "a1x", "é"]))
        == [True] * 3 + [False] * 3
    )
    tenant.check_change("é/x", pinned=True)


def test_quotas_take_units_and_the_stored_ones_are_finite_by_default(tmp_path):
    file = tmp_path / "tenants.yaml"
    file.write_text(
        "a: {keys: a}\n"
        "b: {keys: b, tokens_per_minute: 50k, max_stored_bytes: 1.5 GiB, max_adapters: Unlimited}"
    )
    plain, limited = (TenantFile(str(file)).find(key) for key in "ab")
    assert (plain.rights.max_adapters, plain.rights.max_stored_bytes) == (1000, 20 * 2**30)
    assert plain.allowance is None
    assert (limited.rights.tokens_per_minute, limited.rights.max_adapters) == (50_000, None)
    assert limited.rights.max_stored_bytes == 3 * 2**29


@pytest.mark.parametrize(
    ("edit", "working"),
    [
        ("acme: {keys: sk-acme, wieght: 3}", ["sk-acme"]),
        ("acme: {kyes: sk-acme}\nnew: {keys: sk-new}", ["sk-acme", "sk-new"]),
        ("acme: {keys: [sk-acme\n# beta: {keys: sk-beta}\n", ["sk-acme"]),
        ("acme: {keys: [sk-acme, sk-old-2}  # sk-old has leaked\n", ["sk-acme"]),
        ("acme: {keys: 'sk-acme'}\nacme: {}\nbeta: {keys: sk-beta}", ["sk-acme", "sk-beta"]),
        ("acme: {keys: sk-acme, weight: 2}\nnew: {keys: sk-beta, oops: 1}", ["sk-acme"]),
        ("acme: {keys: sk-acme, revoked: [sk-old]}", ["sk-acme"]),
        ("acme: {keys: [sk-acme]#, sk-old]}", ["sk-acme"]),
        ("# no tenants\n", []),
        ("", []),
        (None, []),
    ],
)
async def test_a_key_that_has_left_the_file_stops_working_whatever_else_is_wrong(
    tmp_path, edit, working, caplog
):
    file = tmp_path / "tenants.yaml"
    file.write_text(TWO)
    known = TenantFile(str(file))
    if edit is None:
        file.unlink()
    else:
        file.write_text(edit)
    await known.refresh()
    assert [key for key in ("sk-acme", "sk-old", "sk-beta", "sk-new") if known.find(key)] == working
    assert not working or known.find("sk-acme").weight == 2
    assert "--tenants" in caplog.text
    file.write_text(TWO)
    await known.refresh()
    assert known.find("sk-old") and known.find("sk-beta")


async def test_the_loop_runs_during_a_reload_and_no_request_sees_an_older_file(
    tmp_path, monkeypatch
):
    file = tmp_path / "tenants.yaml"
    file.write_text(TWO)
    known = TenantFile(str(file))
    reading = threading.Event()
    proceed = threading.Event()
    read_tenant = tenants.read_tenant

    def slow_read(*entry):
        reading.set()
        assert proceed.wait(30), "the loop is blocked"
        return read_tenant(*entry)

    monkeypatch.setattr(tenants, "read_tenant", slow_read)
    file.write_text("acme: {keys: sk-second}")
    first = asyncio.create_task(known.refresh())
    await asyncio.to_thread(reading.wait, 30)
    file.write_text("acme: {keys: sk-third}")
    later = asyncio.create_task(known.refresh())
    await asyncio.sleep(0)
    assert not first.done()
    proceed.set()
    await later
    assert known.find("sk-third") and not known.find("sk-second")


async def test_an_edit_does_not_refill_the_minute(tmp_path):
    file = tmp_path / "tenants.yaml"
    file.write_text("a: {keys: one, tokens_per_minute: 10}")
    known = TenantFile(str(file))
    known.find("one").allowance.spend_tokens(1000)
    file.write_text("a: {keys: [one, two], tokens_per_minute: 20}")
    await known.refresh()
    with pytest.raises(RateLimitError, match="20 tokens"):
        known.find("two").allowance.spend_request()


@pytest.mark.parametrize(("requests", "tokens", "expected"), [(30, None, 30), (None, 600, 6)])
def test_a_caller_that_obeys_retry_after_gets_its_rate_and_no_more(requests, tokens, expected):
    now = 0
    allowance = Allowance(lambda: now)
    allowance.set_limits(requests, tokens)
    served = 0
    while now < 600:
        try:
            allowance.spend_request()
        except RateLimitError as refusal:
            now += refusal.retry_seconds
            allowance.spend_request()
        allowance.spend_tokens(100)
        served += 1
    assert served == pytest.approx(11 * expected, abs=2)  # a full minute's worth to start with
