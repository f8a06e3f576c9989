import pytest

from manylora.catalog import source_names
from tests.support.hub import hub
from tests.support.s3 import s3, s3_server

__all__ = ["hub", "s3", "s3_server"]


@pytest.fixture(autouse=True)
def quick_saves(monkeypatch):
    """Most tests ask for a folder as soon as they have written it."""
    monkeypatch.setattr(source_names, "QUIET_SECONDS", 0)
