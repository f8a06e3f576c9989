import pytest

from tests.support.tenant_fleet import tenant_fleet


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("console")


@pytest.fixture(scope="module")
def fleet(tiny_llama, tiny_adapters, root):
    with tenant_fleet(tiny_llama, tiny_adapters, root, f"--registry={root}/registry") as servers:
        yield servers


@pytest.fixture
def router(fleet):
    return fleet[0]


@pytest.fixture
def server(fleet):
    return fleet[1]


@pytest.fixture(params=["router", pytest.param("server", marks=pytest.mark.slow)])
def front(request):
    """What the router shows comes from the server, so the quick suite goes through both."""
    return request.getfixturevalue(request.param)
