"""`manylora bench probe`, at small sizes. Two probes need a large GPU, and are not run here."""

import json

import psutil
import pytest

from manylora.bench.probes import router
from manylora.bench.probes.table import PROBES
from manylora.cli import main


@pytest.fixture
def probe(tmp_path):
    """Runs a probe, checks that it leaves no server behind, and returns its results."""

    def run(words):
        output = tmp_path / "probe.json"
        assert main(["bench", "probe", *words.split(), "-o", str(output)]) == 0
        children = psutil.Process().children(recursive=True)
        assert not [child for child in children if child not in before and "-P" in child.cmdline()]
        return json.loads(output.read_text())["results"]

    before = psutil.Process().children(recursive=True)
    return run


@pytest.mark.parametrize("name", PROBES)
def test_each_probe_has_help(name, capsys):
    with pytest.raises(SystemExit) as exit:
        main(["bench", "probe", name, "--help"])
    assert exit.value.code == 0
    assert "--output" in capsys.readouterr().out


def test_only_a_probe_that_passes_flags_on_takes_unknown_ones(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit):
        main(["bench", "probe", "router", "--dtype", "float32"])
    assert "unrecognized arguments: --dtype" in capsys.readouterr().err
    assert main(["bench", "probe", "noisy-neighbour", "--dtype", "float32"]) == 1
    assert "give --examples or --shape" in capsys.readouterr().err


@pytest.mark.slow
def test_the_router_is_timed_against_a_direct_call(probe, monkeypatch):
    for name, value in {"REPLICAS": 4, "DECISIONS": 200, "REQUESTS": 20}.items():
        monkeypatch.setattr(router, name, value)
    *timed, cost = probe("router")
    assert [each["ms"]["count"] for each in timed] == [60, 60, 20, 20]
    assert "cpu_ms" in cost


@pytest.mark.slow
def test_updates_go_live_by_path_and_by_upload(probe):
    by_path, by_upload, gaps = probe("updates tiny --device cpu --updates 3 --streams 1")
    assert by_path["live_ms"]["count"] == by_upload["live_ms"]["count"] == 3
    assert gaps["gap_ms"]["count"] > 0


@pytest.mark.slow
def test_dora_loads_are_timed_beside_plain_ones(probe):
    _, plain, dora, *_ = probe("dora-load tiny")
    assert (plain["adapter"], dora["adapter"]) == ("r16-0", "r16-1-dora")
    assert dora["load_seconds"] > 0


@pytest.mark.slow
def test_a_server_starts_on_a_registry_of_many_names(probe):
    few, many = probe("registry --names 500 --starts 1")
    assert (few["names"], many["names"]) == (100, 500) and many["lookup_microseconds"] > 0


@pytest.mark.slow
def test_the_front_end_streams_from_the_fake_engine(probe):
    [result] = probe("frontend --connections 4 --tokens 16 --seconds 1")
    assert result["tokens_per_second"] > 0


@pytest.mark.slow
def test_recorded_answers_are_replayed_on_a_shape(probe, tmp_path):
    passage = list(range(100, 180))
    result = {"task": "copying", "prompts": [passage + passage[:2]], "answers": [passage[2:] * 2]}
    path = tmp_path / "real.json"
    path.write_text(json.dumps({"format": 1, "kind": "probe", "results": [result]}))
    config = '{"method":"mtp"}'
    copying, head = probe(f"speculation tiny cpu --replay {path} --speculative-config {config}")
    assert copying["answers"] == [result["answers"][0][:80]] and copying["same_answer"]
    assert copying["accepted"] > 50 and head["drafted"] > 200 > 10 * head["accepted"]
