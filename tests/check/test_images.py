"""`manylora check` on adapters that change a vision tower."""

import shutil

import pytest

from manylora.check import run
from tests.support.adapter_kinds import edit_tensors
from tests.support.check import check
from tests.support.marks import quick
from tests.support.pictures import picture
from tests.support.vision import VISION_FAMILIES, save_vision_adapter, save_vision_model


@pytest.mark.parametrize("name", quick(VISION_FAMILIES, "gemma3"))
def test_a_towers_adapter_is_shown_a_picture(name, tmp_path):
    base = save_vision_model(name, tmp_path / "base")
    report = check(base, save_vision_adapter(base, tmp_path / "adapter"))
    assert report["verdict"] == "ok", report
    assert report["image_gaps"]["peft"] < 1e-4
    assert report["image_gaps"]["without_tower"] > 0.01


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save_vision_model("smolvlm", tmp_path_factory.mktemp("base"))


def test_an_adapter_on_the_tower_alone_is_judged_by_the_picture(base, tmp_path):
    adapter = save_vision_adapter(base, tmp_path / "adapter", target_modules=["fc1"])
    picture().save(tmp_path / "own.jpg")
    report = check(base, adapter, "--image", tmp_path / "own.jpg", "--prompt", "What is it?")
    assert report["verdict"] == "ok", report
    assert report["gaps"]["base"] < 1e-4 < 0.01 < report["image_gaps"]["base"]


def test_an_engine_that_drops_the_towers_part_is_found_out(base, tmp_path, monkeypatch):
    adapter = save_vision_adapter(base, tmp_path / "adapter")
    dropped = shutil.copytree(adapter, tmp_path / "dropped")
    edit_tensors(
        dropped,
        lambda tensors: {
            key: tensor if "text_model" in key else 0 * tensor for key, tensor in tensors.items()
        },
    )
    ask_engine = run.ask_engine

    def ask_without_tower(case, probes):
        return ask_engine(run.replace(case, ref=run.identify("dropped", dropped)), probes)

    monkeypatch.setattr(run, "ask_engine", ask_without_tower)
    report = check(base, adapter, "--tolerance", "10")
    assert report["verdict"] == "ignored" and "vision tower" in report["summary"]
    assert report["gaps"]["peft"] < 1e-4
