from pathlib import Path

import pytest

from tests.support.isolation import has_namespaces, run_isolated


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_ten_minutes_of_faults_behind_the_router():
    if not has_namespaces():
        pytest.skip("needs user namespaces, to mount a small disk")
    assert run_isolated(Path(__file__).parent / "isolated/chaos.py", "-s").returncode == 0
