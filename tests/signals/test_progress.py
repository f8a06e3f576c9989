import logging
import threading

import pytest

from manylora.signals import progress
from manylora.sources import DiskCache, fetch_model
from manylora.sources.s3 import S3Tree
from tests.support.hub import Handler, hub  # noqa: F401
from tests.support.s3 import s3, s3_server  # noqa: F401
from tests.support.server import wait_until

# Equal files would be one download, under the name of whichever came first.
FILES = {"config.json": b"{}", "tokenizer.json": b"t" * 10**6, "model.safetensors": b"w" * 10**6}


@pytest.fixture(autouse=True)
def quick_lines(monkeypatch, caplog):
    monkeypatch.setattr(progress, "_INTERVAL_SECONDS", 0.01)
    caplog.set_level(logging.INFO, "manylora")


def test_work_that_is_stuck_is_reported_until_it_ends(caplog):
    with progress.ProgressLog("Loading", 8) as loading:
        loading.advance(2)
        wait_until(lambda: "Loading: 25% after" in caplog.text)
    wait_until(lambda: "manylora-progress" not in [each.name for each in threading.enumerate()])
    assert caplog.messages[0] == "Loading"


def test_a_download_from_the_hub_is_counted_and_a_cached_one_is_silent(hub, caplog, monkeypatch):
    def get_weights_last(handler):
        if handler.path.endswith("model.safetensors"):
            wait_until(lambda: "Downloading org/base: 50% of 2.0 MB" in caplog.text)
        Handler.do_HEAD(handler)

    monkeypatch.setattr(Handler, "do_GET", get_weights_last)
    monkeypatch.setattr("huggingface_hub.utils.are_progress_bars_disabled", lambda: True)
    hub.push("org/base", FILES)
    for _ in range(2):
        fetch_model("org/base")
    assert "50% of" in caplog.text
    assert caplog.messages.count("Downloading org/base (2.0 MB)") == 1


def test_a_download_from_s3_is_counted(s3, caplog, monkeypatch, tmp_path):
    download_part = S3Tree._download_part

    def get_weights_last(tree, path, *arguments):
        if path == "model.safetensors":
            wait_until(lambda: "50% of 2.0 MB" in caplog.text)
        download_part(tree, path, *arguments)

    monkeypatch.setattr(S3Tree, "_download_part", get_weights_last)
    for name, data in FILES.items():
        s3.put(f"base/{name}", data)
    fetch_model(s3.url("base"), cache=DiskCache(tmp_path))
    assert f"Downloading {s3.url('base')} (2.0 MB)" in caplog.messages
