"""URLs, against a web server on loopback and folders of the test's own."""

import asyncio
import base64
import gzip
import os
from urllib.parse import quote

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from manylora.errors import ConfigError, RequestError
from manylora.images.budget import ImageBudget
from manylora.images.urls import ImageUrls

DATA = bytes(range(250, 256)) * 20 + b"!"
LIMIT = 1000
SIGNED = "/%70icture?key=a%2Fb%3A%28c%29&sig=%7e%2b"


def urls(hosts=(), folder=None, timeout=60):
    return ImageUrls(hosts, folder and str(folder), LIMIT, timeout)


def download(reader, url, budget=None):
    return reader.download(str(url), budget or ImageBudget(LIMIT, 1))


async def start_host():
    async def answer(request):
        server.paths.append(request.path)
        server.last = request.raw_path
        match request.match_info["name"]:
            case "picture":
                return web.Response(body=DATA)
            case "go":
                raise web.HTTPFound(request.query.get("to", "/go"))
            case "signed":
                return web.Response(status=302, headers={"Location": SIGNED})
            case "packed":
                body = gzip.compress(bytes(10**5))
                return web.Response(body=body, headers={"Content-Encoding": "gzip"})
            case "endless" | "dripping" as name:
                response = web.StreamResponse()
                await response.prepare(request)
                while True:
                    await response.write(DATA if name == "endless" else b".")
                    await asyncio.sleep(0.01)
        return web.Response(status=403, text="a secret")

    app = web.Application()
    app.router.add_get("/{name}", answer)
    server = TestServer(app, host="127.0.0.1")
    server.paths = []
    await server.start_server()
    return server


@pytest.fixture
async def host():
    server = await start_host()
    yield server
    await server.close()


def test_data_urls_are_read_as_browsers_read_them():
    plain = base64.b64encode(DATA).decode()
    forms = [
        plain,
        plain.rstrip("="),
        quote(plain),
        quote(base64.encodebytes(DATA), safe="").replace("%2F", "%2f"),
        base64.encodebytes(DATA).decode(),
        base64.urlsafe_b64encode(DATA).decode(),
    ]
    for form in forms:
        assert urls().read(f"data:image/jpeg;base64,{form}") == DATA
    assert urls().read(f"DATA:;charset=utf-8;BASE64,{plain}") == DATA


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("data:image/png;base64,b'QUJD'", "base64 is damaged"),
        ("data:image/png;base64,QUJDé", "base64 is damaged"),
        ("data:image/png;base64,%41%41%41%41", "base64 is damaged"),
        ("data:image/png,QUJD", "not in base64"),
        ("data:video/mp4;base64,QUJD", "audio or video"),
        ("data:image/png;base64," + "QUJD" * LIMIT, "--max-image-bytes"),
        ("QUJD", "must begin with data:"),
        (__file__, "must begin with data:"),
        (f"file://{__file__}", "only if --allowed-local-media-path"),
    ],
    ids=range(9),
)
def test_other_urls_are_refused(url, cause):
    with pytest.raises(RequestError, match=cause):
        urls().read(url)


def test_only_files_inside_the_named_folder_are_read(tmp_path):
    folder = tmp_path / "open"
    beside = tmp_path / "open-not"
    for place in (folder, beside):
        place.mkdir()
        (place / "a b.png").write_bytes(DATA)
    (folder / "link.png").symlink_to(beside / "a b.png")
    (folder / "large.png").write_bytes(bytes(LIMIT + 1))
    os.mkfifo(folder / "pipe")
    reader = urls(folder=folder)
    assert reader.read((folder / "a b.png").as_uri()) == DATA
    refusals = set()
    for name in ["../open-not/a b.png", "%2e%2e/open-not/a b.png", "link.png", "no", "pipe", "%00"]:
        with pytest.raises(RequestError, match="not a readable file") as refusal:
            reader.read(f"{folder.as_uri()}/{name}")
        refusals.add(str(refusal.value))
    assert len(refusals) == 1
    with pytest.raises(RequestError, match="--max-image-bytes"):
        reader.read((folder / "large.png").as_uri())


async def test_a_host_is_reached_only_if_it_is_named(host):
    other = await start_host()
    named = urls([f"127.0.0.1:{host.port}"])
    refused = [
        (urls(), host.make_url("/picture")),
        (urls(["localhost"]), host.make_url("/picture")),
        (named, other.make_url("/picture")),
        (named, f"http://127.0.0.1:{host.port}@127.0.0.1:{other.port}/picture"),
        (named, host.make_url("/go").with_query(to=str(other.make_url("/picture")))),
        (named, host.make_url("/go").with_query(to=f"file://{__file__}")),
    ]
    for reader, url in refused:
        with pytest.raises(RequestError, match="--allowed-media-domains does not name"):
            await download(reader, url)
    assert (host.paths, other.paths) == (["/go", "/go"], [])
    assert await download(named, host.make_url("/go?to=picture")) == DATA
    assert await download(urls(["127.0.0.1"]), other.make_url("/picture")) == DATA
    await other.close()


async def test_a_signed_url_is_sent_as_it_was_written(host):
    for path, sent in [
        (SIGNED, SIGNED),
        ("/signed", SIGNED),
        ("/picture?é b#c", "/picture?%C3%A9%20b"),
    ]:
        assert await download(urls(["127.0.0.1"]), f"HTTP://127.0.0.1:{host.port}{path}") == DATA
        assert host.last == sent


async def test_a_download_is_bounded(host):
    reader = urls(["127.0.0.1"])
    for path, cause in [("go", "more than 3 times"), ("endless", "over 1,000 bytes")]:
        with pytest.raises(RequestError, match=cause):
            await download(reader, host.make_url(f"/{path}"))
    with pytest.raises(RequestError, match=r"within 0\.2 s"):
        await download(urls(["127.0.0.1"], timeout=0.2), host.make_url("/dripping"))
    with pytest.raises(RequestError, match=r"^Its host answered 403\. Check its URL\.$"):
        await download(reader, host.make_url("/private"))
    assert len(await download(reader, host.make_url("/packed"))) < LIMIT
    budget = ImageBudget(len(DATA), 1)
    with pytest.raises(RequestError, match="bytes in all"):
        for _ in range(5):
            await download(reader, host.make_url("/picture"), budget)


def test_settings_that_name_nothing_are_refused(tmp_path):
    for entry in ["*", "https://cdn.example.com", "a.example,b.example", "", "a.example:x"]:
        with pytest.raises(ConfigError, match="name each host by itself"):
            urls([entry])
    with pytest.raises(ConfigError, match="not a folder"):
        urls(folder=tmp_path / "missing")
