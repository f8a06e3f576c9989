"""Each file under isolated/, in a test run of its own.

To see one in detail: python tests/support/isolation.py FILE
"""

import subprocess
from pathlib import Path

import pytest
import torch

from tests.support.isolation import has_namespaces, run_isolated

slow = pytest.mark.slow
listens_widely = pytest.mark.skipif(
    not has_namespaces(), reason="Ray Serve listens on every interface"
)

mounts = pytest.mark.skipif(not has_namespaces(), reason="it mounts a small disk")


@pytest.mark.parametrize(
    ("name", "marks"),
    [
        pytest.param("two_nodes", "", marks=slow),
        ("evaluation", "not slow"),
        pytest.param("evaluation", "slow", marks=slow),
        pytest.param("durability", "not slow", marks=mounts),
        pytest.param("durability", "slow", marks=[slow, mounts]),
        pytest.param("local_ray", "", marks=slow),
        pytest.param("ray_data", "", marks=slow),
        pytest.param("ray_serve", "", marks=[slow, listens_widely]),
    ],
)
@pytest.mark.timeout(1800)
def test_isolated(name, marks):
    check(name, "-m", marks)


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs several GPUs")
def test_replicas_on_several_gpus():
    check("gpu_replicas", gpus=True)


def check(name, *flags, **options):
    file = Path(__file__).with_name("isolated") / f"{name}.py"
    run = run_isolated(
        file, *flags, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **options
    )
    assert run.returncode == 0, run.stdout
