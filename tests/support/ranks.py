"""Tensor-parallel ranks that are forked from one warm process, since importing torch takes longer
than most tests.
"""

import multiprocessing
import os

import pytest

_CONTEXT = multiprocessing.get_context("forkserver")
_PRELOADED = [
    "manylora.engine.tensor_parallel.leader",
    "transformers.models.llama.configuration_llama",
    "transformers.models.auto.configuration_auto",
    "transformers.modeling_rope_utils",
    __name__,
]


def _follow(connection, environment):
    from manylora.engine.tensor_parallel import rank

    os.environ.update(environment)
    rank.main(connection)


class _Forked:
    """As much of Popen as the first rank uses."""

    def __init__(self, process):
        self._process, self.pid, self.kill = process, process.pid, process.kill

    def wait(self):
        self._process.join()
        return self._process.exitcode


@pytest.fixture
def forked_ranks(monkeypatch):
    """The processes of the ranks after the first, as engines start them."""
    started = []

    def start_module(module):
        assert module == "manylora.engine.tensor_parallel.rank"
        ours, theirs = multiprocessing.Pipe()
        with theirs:
            process = _CONTEXT.Process(target=_follow, args=[theirs, dict(os.environ)], daemon=True)
            process.start()
        started.append(_Forked(process))
        return started[-1], ours

    _CONTEXT.set_forkserver_preload(_PRELOADED)
    monkeypatch.setattr("manylora.engine.tensor_parallel.followers.start_module", start_module)
    return started
