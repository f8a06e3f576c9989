"""The console's files."""

import pytest

from manylora.http import page


def test_a_route_that_needs_no_key_does_not_read_the_disk_each_time(monkeypatch):
    first = page.page_response({"path": "/"})
    monkeypatch.delattr(page, "_FOLDER")
    assert page.page_response({"path": "/"}).body == first.body != b""


@pytest.mark.parametrize("name", ["absent.js", "../page.py", "/etc/passwd"])
def test_only_the_consoles_own_files_are_served(name):
    assert page.page_response({"path": f"/console/{name}"}).status_code == 404
