"""Runs the CPU's kernels as they are compiled for processors with narrower vectors."""

import pytest

from manylora.kernels.native import compiler
from manylora.kernels.native.launch import load
from manylora.kernels.native.processor import Processor


class ShapedAsArm(Processor):
    """Its tiles are Arm's, in instructions that every x86 has."""

    accumulators = 24


@pytest.fixture(params=[16, 8, 4], ids="{} lanes".format)
def processor(request, monkeypatch):
    own = compiler.host()
    if request.param > own.lanes:
        pytest.skip("this processor's vectors are narrower")
    if request.param == own.lanes:
        yield own
        return
    if request.param == 8:
        narrower = own._replace(name="haswell", features="+avx2,+fma,+f16c")
    else:
        narrower = ShapedAsArm(own.triple, "x86-64", "")
    monkeypatch.setattr(compiler, "host", lambda: narrower)
    load.cache_clear()
    yield narrower
    load.cache_clear()
