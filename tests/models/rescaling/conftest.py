import pytest

from manylora.frontend import rescaling
from manylora.models.rescaling.recover import compare
from tests.support.rescaled import save_rescaled


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    """No test finds what another has kept."""
    monkeypatch.setenv("MANYLORA_CACHE_DIR", str(tmp_path / "kept"))


@pytest.fixture
def in_process(monkeypatch):
    """Saves the seconds in which a child imports PyTorch."""
    monkeypatch.setattr(rescaling, "_compare_in_child", compare)


@pytest.fixture(scope="session")
def rescaled_llama(tiny_llama, tmp_path_factory):
    return save_rescaled(tiny_llama, tmp_path_factory.mktemp("rescaled") / "smooth")
