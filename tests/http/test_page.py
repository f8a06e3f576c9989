"""The files of the status pages."""

from manylora.http import page


def test_a_route_that_needs_no_key_does_not_read_the_disk_each_time(monkeypatch):
    first = page.page_response("/page.js")
    monkeypatch.delattr(page, "files")
    assert page.page_response("/page.js").body == first.body != b""
