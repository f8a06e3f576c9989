"""Experts with no gate, in a Nemotron."""

import pytest
import torch

from manylora.errors import AdapterError
from tests.adapters.experts.test_forms import compare
from tests.support import expert_forms
from tests.support.adapter_kinds import edit_config, edit_tensors, load, survey
from tests.support.engine import Driver
from tests.support.expert_forms import FORMS
from tests.support.mixtures import moe  # noqa: F401

OF_GATES = ("numbered-last", "halves", "verl", "down-alone")


@pytest.fixture(scope="module")
def base(moe):
    return moe("nemotron")


def _swap_and_reverse(folder, count):
    expert_forms.swap(folder, count)
    expert_forms.nest_in_reverse(folder, count)


def _swap_unmarked(folder, count):
    expert_forms.swap(folder, count)
    edit_config(folder, peft_version=None)


def test_forms_match(base, tmp_path):
    """Up's shape is down's transpose, so either may be taken for the other."""
    adapters = [FORMS[form](base, tmp_path / form) for form in FORMS if form not in OF_GATES]
    for alter in _swap_and_reverse, _swap_unmarked:
        adapters.append(expert_forms.packed(base, tmp_path / alter.__name__, alter=alter))
    down = {"target_parameters": ["experts.down_proj"]}
    adapters.append(expert_forms.packed(base, tmp_path / "down", **down))
    with Driver(base, device="cpu") as driver:
        compare(driver, base, adapters, length=8, max_tokens=2)


def test_a_gate_is_refused(base, tmp_path):
    folder = expert_forms.tinker(base, tmp_path / "tinker").folder
    edit_tensors(
        folder,
        lambda tensors: {
            key: tensor if tensor.numel() else torch.ones(1, 3, 64)
            for key, tensor in tensors.items()
        },
    )
    with pytest.raises(AdapterError, match="experts have no gate"):
        load(folder, survey(base))
