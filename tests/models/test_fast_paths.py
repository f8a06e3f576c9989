import pytest

from manylora.models import Bert, FastPath, Gemma4, Qwen3, XLMRoberta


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
