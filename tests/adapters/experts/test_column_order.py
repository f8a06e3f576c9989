"""A packed B shows the order of its experts, once it has been trained."""

import shutil

import pytest
import torch
from peft import LoraConfig, get_peft_model

from manylora.adapters.experts.column_order import contradicts
from manylora.errors import AdapterError
from tests.support.adapter_kinds import edit_config, load, survey
from tests.support.expert_forms import BOTH, group
from tests.support.families import open_base
from tests.support.mixtures import moe  # noqa: F401

EXPERTS = 6
SITE = "model.layers.1.mlp.experts.down_proj"


def train(base, folder, optimizer_class, steps):
    torch.manual_seed(0)
    config = LoraConfig(r=8, target_modules=[], target_parameters=BOTH)
    model = get_peft_model(open_base(base), config)
    optimizer = optimizer_class([each for each in model.parameters() if each.requires_grad], 0.003)
    for _ in range(steps):
        rows = (torch.randint(96, (4, 1)) + 3 * torch.arange(16)) % 96
        model(rows, labels=rows).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(folder)
    return folder


@pytest.mark.parametrize(
    ("optimizer_class", "steps"), [(torch.optim.AdamW, 10), (torch.optim.SGD, 1)]
)
def test_the_other_order_is_refused_until_the_config_states_it(
    moe, tmp_path, optimizer_class, steps
):
    base = survey(moe("qwen3-moe"))
    folder = train(moe("qwen3-moe"), tmp_path / "peft", optimizer_class, steps)
    right = load(folder, base)
    assert not right.warnings

    unmarked = shutil.copytree(folder, tmp_path / "unsloth")
    group(unmarked, EXPERTS, lora_B_layout=None)
    with pytest.raises(AdapterError, match='"lora_B_layout": "grouped_by_expert"'):
        load(unmarked, base)

    edit_config(unmarked, lora_B_layout="grouped_by_expert")
    stated = load(unmarked, base)
    assert torch.equal(stated.changes[SITE].b, right.changes[SITE].b)
    assert not stated.warnings

    edit_config(unmarked, lora_B_layout="rank_major")
    assert "suggest the other order" in load(unmarked, base).warnings[0]


FACTORS = {
    "untrained": lambda rank: torch.zeros(EXPERTS, 64, rank),
    "random": lambda rank: torch.randn(EXPERTS, 64, rank),
    "shared by all experts": lambda rank: torch.randn(1, 64, rank).repeat(EXPERTS, 1, 1),
    "shared by some": lambda rank: torch.randn(2, 64, rank).repeat_interleave(EXPERTS // 2, 0),
    "orthogonal within each expert": lambda rank: torch.linalg.qr(torch.randn(EXPERTS, 64, rank)).Q,
}


@pytest.mark.parametrize("name", FACTORS)
def test_a_b_that_shows_no_order_contradicts_neither(name):
    torch.manual_seed(0)
    for rank in 1, 2, 4, 6, 16:
        stacks = [FACTORS[name](rank) for _ in range(8)]
        assert not contradicts(
            [b.permute(1, 2, 0).flatten(1) for b in stacks], EXPERTS, rank_major=True
        )
        assert not contradicts(
            [b.permute(1, 0, 2).flatten(1) for b in stacks], EXPERTS, rank_major=False
        )
