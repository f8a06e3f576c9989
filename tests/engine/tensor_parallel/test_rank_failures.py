"""A rank that dies, hangs or refuses an adapter."""

import os
import subprocess
import sys

import psutil
import pytest
import torch

from manylora import LLM
from manylora.config.architectures import ModelRegistry
from manylora.errors import AdapterError, ConfigError, EngineDeadError
from manylora.protocol import LoadAdapter, Reply
from manylora.sources import identify
from tests.support.engine import Driver, random_prompt
from tests.support.tiny import reference_model

FAULTY = {"LlamaForCausalLM": "tests.support.faulty:FaultyLlama"}
WORK = [(random_prompt(9, 0), None)]


@pytest.fixture
def start(tiny_llama, forked_ranks, monkeypatch):
    def start(fault, ranks=2, **settings):
        monkeypatch.setenv("FAULT", fault)
        return Driver(
            tiny_llama, device="cpu", tensor_parallel_size=ranks, architectures=FAULTY, **settings
        )

    yield start
    assert not any(psutil.pid_exists(rank.pid) for rank in forked_ranks)
    assert not torch.distributed.is_initialized()


@pytest.mark.parametrize("when", ["start", "step"])
@pytest.mark.parametrize(
    ("how", "cause"),
    [
        ("SIGKILL", "was killed by SIGKILL"),
        ("raise", "failed with MemoryError: no room on this rank"),
    ],
)
def test_a_failed_rank_is_named(start, when, how, cause):
    with (
        pytest.raises(EngineDeadError, match=f"rank 2 {cause}"),
        start(f"2 {when} {how}", ranks=3) as driver,
    ):
        driver.generate(WORK)


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("1 start SIGSTOP", "rank 1 has not responded for 3 s"),
        ("1 step SIGSTOP", "rank 1 has not responded for 3 s"),
        (
            "1 step hang",
            r"step has taken over 3 s: rank 0 is in all_reduce .*rank 1 is in _strike "
            r"\(.*faulty.py",
        ),
        pytest.param(
            "1 start hang",
            "start has taken over 18 s: .*rank 1 is in _strike",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_a_hung_rank_is_named(start, monkeypatch, fault, cause):
    monkeypatch.setenv("MANYLORA_RANK_TIMEOUT", "3")
    if "start hang" not in fault:  # a busy machine must not fail the start
        monkeypatch.setattr("manylora.engine.tensor_parallel.followers._START_TIMEOUTS", 100)
    with pytest.raises(EngineDeadError, match=cause), start(fault) as driver:
        driver.generate(WORK)


def test_a_death_is_noticed_while_idle(start, forked_ranks):
    with (
        start("0 never never") as driver,
        pytest.raises(EngineDeadError, match="rank 1 was killed"),
    ):
        forked_ranks[0].kill()
        driver._next()


def test_a_bad_timeout_is_refused(start, monkeypatch):
    monkeypatch.setenv("MANYLORA_RANK_TIMEOUT", "5m")
    with pytest.raises(ConfigError, match="MANYLORA_RANK_TIMEOUT is '5m'"):
        start("0 never never")


def test_one_rank_refuses_one_adapter(start, tiny_llama, tiny_adapters):
    with start("1 read raise") as driver:
        with pytest.raises(AdapterError, match=r"'b' could not be read.*no room on this rank"):
            driver.load(tiny_adapters["b"])
        [answer] = driver.generate([(random_prompt(9, 0), driver.load(tiny_adapters["a"]))])
    assert answer.largest_gap(reference_model(tiny_llama, tiny_adapters["a"])) < 1e-4


def test_an_upload_that_fails_on_one_rank_fails_its_own_requests(start, tiny_llama, tiny_adapters):
    with start("1 reread raise", host_adapter_memory=0) as driver:
        work = [(random_prompt(9, 0), driver.load(tiny_adapters[name])) for name in "ba"]
        failed, fine = driver.generate(work)
    assert isinstance(failed.last.error, AdapterError) and not failed.tokens
    assert fine.largest_gap(reference_model(tiny_llama, tiny_adapters["a"])) < 1e-4


def test_steps_go_on_while_one_rank_reads(start, tiny_adapters, monkeypatch):
    with start("1 read hang") as driver:
        seen, take = [], driver._next
        monkeypatch.setattr(driver, "_next", lambda: seen.append(take()) or seen[-1])
        driver.engine.send(LoadAdapter(0, identify("b", tiny_adapters["b"])))
        assert len(driver.generate(WORK, max_tokens=50)[0].tokens) == 50
        assert not any(isinstance(event, Reply) for event in seen)


@pytest.mark.slow
def test_a_hung_first_rank_fails_the_replica(tiny_llama, monkeypatch):
    monkeypatch.setenv("FAULT", "0 step hang")
    monkeypatch.setenv("MANYLORA_RANK_TIMEOUT", "10")
    monkeypatch.setattr(ModelRegistry, "_models", FAULTY)
    llm = LLM(tiny_llama, device="cpu", tensor_parallel_size=2)
    with llm, pytest.raises(EngineDeadError, match="rank 0 is in _strike"):
        llm.generate("a prompt")


@pytest.mark.slow
def test_ranks_end_with_a_killed_caller(tiny_llama):
    script = (
        f"import manylora; llm = manylora.LLM({str(tiny_llama)!r}, device='cpu', "
        "tensor_parallel_size=2); input('!')"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script], env=os.environ, **pipes) as caller:
        assert caller.stdout.read(1) == b"!"
        ranks = psutil.Process(caller.pid).children(recursive=True)
        caller.kill()
    assert len(ranks) == 2
    assert all(rank.status() == psutil.STATUS_ZOMBIE for rank in psutil.wait_procs(ranks, 30)[1])
