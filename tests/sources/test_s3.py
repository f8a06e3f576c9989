import os
import sys

import pytest
from botocore import exceptions, response

from manylora import cli
from manylora.errors import AdapterError, NotFoundError, SourceError
from manylora.sources import DiskCache, fetch_adapter, fetch_model, identify
from manylora.sources import s3 as s3_module
from manylora.sources.fetch import Fetcher, download_adapter
from tests.support.folders import adapter_contents, files_in, write, write_adapter


def weights(folder):
    return (folder / "adapter_model.safetensors").read_text()


@pytest.fixture
def url(s3, tmp_path):
    return s3.upload(write_adapter(tmp_path / "local"), "team/a")


@pytest.fixture
def no_keys(url, monkeypatch):
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")


def test_an_adapter_has_the_same_digest_from_s3(s3, tmp_path):
    extras = {
        "modules.json": '[{"path": "1 Pool+ing"}]',
        "1 Pool+ing/config.json": "{}",
        "merges.txt": "",
    }
    local = write_adapter(tmp_path, extras=extras | {"optimizer.pt": "large"})
    s3.upload(local, "a/final")
    s3.put("a/final/", b"")
    s3.put("a/../adapter_config.json", b"{}")
    s3.put("ab/adapter_config.json", b"{}")
    folder = fetch_adapter(s3.url("a"))
    assert files_in(folder) == {*adapter_contents(), *extras}
    assert identify("a", folder).digest == identify("a", local).digest


def test_a_download_is_reused_until_an_object_changes(s3, url):
    first = fetch_adapter(url)
    inode = first.stat().st_ino
    assert fetch_adapter(url + "/").stat().st_ino == inode
    s3.put("team/a/adapter_model.safetensors", b"WEIGHTS")
    assert [weights(fetch_adapter(url)), weights(first)] == ["WEIGHTS", "weights"]


def test_an_upload_during_the_download_never_gives_a_mixture(s3, url, tmp_path):
    tree = Fetcher(DiskCache(tmp_path / "cache")).open(url)
    s3.put("team/a/adapter_model.safetensors", b"WEIGHTS")
    with pytest.raises(SourceError, match="changed during the download"):
        download_adapter(tree, "", 1000)
    assert not list((tmp_path / "cache").rglob("adapter_*"))


def test_a_large_object_comes_in_parts_and_a_broken_part_is_fetched_again(url, monkeypatch):
    chunks, failures = response.StreamingBody.iter_chunks, [None]

    def break_once(body, size):
        if failures and failures.pop() is None:
            yield b"?"
            raise exceptions.ResponseStreamingError(error="reset")
        yield from chunks(body, size)

    monkeypatch.setattr(response.StreamingBody, "iter_chunks", break_once)
    monkeypatch.setattr(s3_module, "_PART_BYTES", 3)
    monkeypatch.setattr(s3_module, "_STREAMS", 1)
    folder = fetch_adapter(url)
    assert [weights(folder), (folder / "adapter_config.json").read_text(), failures] == [
        "weights",
        "{}",
        [],
    ]


def test_failures_name_their_cause(s3, url, monkeypatch):
    with pytest.raises(NotFoundError, match="nothing under"):
        fetch_adapter(s3.url("team/b"))
    with pytest.raises(NotFoundError, match="bucket"):
        fetch_adapter("s3://no-such-bucket/a")
    with pytest.raises(SourceError, match="Check the address"):
        fetch_adapter("s3://")
    with pytest.raises(AdapterError, match="over the limit"):
        fetch_adapter(url, max_bytes=5)
    monkeypatch.setitem(sys.modules, "boto3", None)
    with pytest.raises(SourceError, match="pip install boto3"):
        fetch_adapter(url)


def test_credentials_from_a_profile_even_one_that_appears_later(
    url, no_keys, tmp_path, monkeypatch
):
    fetcher = Fetcher()
    with pytest.raises(SourceError, match="needs AWS credentials"):
        fetcher.adapter(url)
    write(
        tmp_path,
        {"credentials": "[team]\naws_access_key_id = testing\naws_secret_access_key = testing\n"},
    )
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "credentials"))
    monkeypatch.setenv("AWS_PROFILE", "team")
    assert weights(fetcher.adapter(url)) == "weights"


def test_credentials_from_a_web_identity_as_on_eks(url, no_keys, tmp_path, monkeypatch):
    monkeypatch.setenv("AWS_ROLE_ARN", "arn:aws:iam::123456789012:role/serving")
    monkeypatch.setenv("AWS_WEB_IDENTITY_TOKEN_FILE", str(tmp_path / "token"))
    with pytest.raises(SourceError, match="token"):
        fetch_adapter(url)
    write(tmp_path, {"token": "header.payload.signature"})
    assert weights(fetch_adapter(url)) == "weights"


def test_pull_fills_the_cache_that_serving_reads(s3, url, tmp_path, capsys):
    model = {"config.json": "{}", "model.safetensors": "base"}
    base = s3.upload(write(tmp_path / "base", model | {"pytorch_model.bin": "spare"}), "base")
    others = [
        s3.upload(write_adapter(tmp_path / name, name), f"fleet/{name}") for name in ("x", "y/z")
    ]
    flags = ["--download-dir", str(tmp_path / "cache")]
    assert cli.main(["pull", base, *flags, url, "--adapter-source", s3.url("fleet")]) == 0
    lines = [line.split("\t") for line in capsys.readouterr().out.splitlines()]
    assert [line[0] for line in lines] == [base, url, *others]
    assert lines[1][2] == identify("a", tmp_path / "local").digest
    assert files_in(lines[0][1]) == set(model)
    pulled = sorted(os.listdir(tmp_path / "cache/v1/entries"))
    cache = DiskCache(tmp_path / "cache")
    served = [
        fetch_model(base, cache=cache),
        *(fetch_adapter(each, cache=cache) for each in [url, *others]),
    ]
    assert sorted(folder.name for folder in served) == pulled


def test_pull_reports_each_failure_and_fetches_the_rest(s3, url, capsys):
    assert cli.main(["pull", s3.url("missing"), url]) == 1
    printed = capsys.readouterr()
    assert "missing" in printed.err
    assert printed.out.startswith(url)
