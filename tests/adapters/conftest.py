import pytest

from tests.support.adapter_kinds import save_base


@pytest.fixture(scope="session")
def untied(tmp_path_factory):
    return save_base(tmp_path_factory.mktemp("untied"), tied=False)


@pytest.fixture(scope="session")
def tied(tmp_path_factory):
    return save_base(tmp_path_factory.mktemp("tied"), tied=True)
