import gc
import os
import uuid

# Set before torch and Triton load. Test processes run side by side, and tiny models gain nothing
# from threads.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")

import pytest
import torch

from tests.support.ranks import forked_ranks  # noqa: F401

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


@pytest.fixture(scope="module", autouse=True)
def frozen_imports():
    """An engine collects garbage when it closes, which would walk all of torch and transformers
    every time.
    """
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def cache_folder(tmp_path_factory):
    """Uploads go to the disk cache, which must not be the user's."""
    os.environ["MANYLORA_CACHE_DIR"] = str(folder := tmp_path_factory.mktemp("cache"))
    return folder


@pytest.fixture(scope="session", autouse=True)
def session_state_home(tmp_path_factory):
    """A server on a fixed port keeps a registry, which must not be the user's."""
    os.environ["XDG_STATE_HOME"] = str(tmp_path_factory.mktemp("state"))
    os.environ.pop("MANYLORA_REGISTRY", None)


@pytest.fixture(autouse=True)
def state_home(tmp_path_factory, monkeypatch):
    """Nor another test's, which may have had the same port. The folder is not made here."""
    folder = tmp_path_factory.getbasetemp() / f"state-{uuid.uuid4().hex}"
    monkeypatch.setenv("XDG_STATE_HOME", str(folder))
    return folder


@pytest.fixture(scope="session")
def tiny_llama(tmp_path_factory):
    """The folder of a random two-layer Llama with a byte-level tokenizer and a chat template."""
    from tests.support.tiny import save_llama

    return save_llama(tmp_path_factory.mktemp("tiny-llama"))


@pytest.fixture(scope="session")
def tiny_adapters(tiny_llama, tmp_path_factory):
    """Folders of three adapters for `tiny_llama`, of different ranks and targets, by name."""
    from tests.support.tiny import save_adapter

    root = tmp_path_factory.mktemp("tiny-adapters")
    return {
        "a": save_adapter(tiny_llama, root / "a", seed=1, r=8),
        "b": save_adapter(tiny_llama, root / "b", seed=2, r=3, target_modules=["q_proj", "v_proj"]),
        "c": save_adapter(
            tiny_llama, root / "c", seed=3, r=20, target_modules=["o_proj", "down_proj"]
        ),
    }
