import json

import pytest
import torch

from manylora.layers import Head
from manylora.models import Bert, FastPath, Gemma4, Qwen3, XLMRoberta
from manylora.protocol import Pooling
from tests.support.engine import Driver
from tests.support.families import FAMILIES


class Renamed(Bert):
    tasks = ("classify",)


class OwnForward:
    def forward(self, batch):
        return super().forward(batch).flip(0)


class Changed(OwnForward, Bert):
    pass


class Promised(Changed):
    fast_paths = FastPath.MIXED_HEADS


@pytest.mark.parametrize(
    ("family", "expected"),
    [
        (XLMRoberta, ~FastPath.LAST_TOKENS),
        (Qwen3, ~FastPath.FIRST_TOKENS),
        (Gemma4, FastPath.FUSED_PRODUCT | FastPath.MIXED_HEADS),
        (Renamed, ~FastPath.LAST_TOKENS),
        (Changed, FastPath(0)),
        (Promised, FastPath.MIXED_HEADS),
    ],
)
def test_a_class_has_the_fast_paths_that_its_code_was_promised_for(family, expected):
    assert {path for path in FastPath if family.allows(path)} == set(expected)


@pytest.mark.parametrize("name", FAMILIES)
def test_no_family_changes_a_layers_output_in_place(name, tmp_path):
    """`FUSED_PRODUCT` reads a linear layer's input only when its output is needed."""
    family = FAMILIES[name]
    (tmp_path / "config.json").write_text(
        json.dumps({"model_type": family.model_type, **family.settings})
    )
    runner = "generate" if "generate" in family.tasks else "pooling"
    outputs = []

    def record(module, args, output):
        if isinstance(output, torch.Tensor):
            outputs.append((output, output.clone()))

    with Driver(
        tmp_path, device="cpu", load_format="dummy", runner=runner, kv_cache_memory_bytes=2**22
    ) as driver:
        for layer in driver.engine._runner._model.modules():
            if not isinstance(layer, Head):
                layer.register_forward_hook(record)
        if runner == "generate":
            driver.generate([([5, 6, 7], None)], max_tokens=1)
        else:
            driver.pool([([5, 6, 7], None, Pooling())])
    assert outputs and all(torch.equal(output, before) for output, before in outputs)
