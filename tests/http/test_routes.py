"""The table of routes, and its agreement with those that read it."""

import pytest

from manylora.batch.lines import URLS
from manylora.http.routes import (
    ROUTES,
    Access,
    Dialect,
    access_of,
    dialect_of,
    find_route,
    is_upload,
)
from manylora.server.app import ENDPOINTS, create_app


def test_the_app_has_the_routes_of_the_table_and_no_others():
    served = [
        (method, route.path)
        for route in create_app(service=None).routes
        for method in route.methods - {"HEAD"}
    ]
    listed = [(route.method, route.path) for route in ROUTES if not route.router_only]
    assert sorted(served) == sorted(set(listed))
    assert set(ENDPOINTS) <= {route.name for route in ROUTES}


def test_each_route_is_found_by_a_call_to_it():
    for route in ROUTES:
        path = route.path.replace("{name:path}", "acme/sql")
        assert find_route(route.method, path) is route
        assert access_of(route.method, path) is route.access
        assert dialect_of(path) is route.dialect


def test_only_reads_are_open():
    assert {route.method for route in ROUTES if route.access is Access.OPEN} == {"GET"}
    assert access_of("HEAD", "/health") is Access.OPEN


@pytest.mark.parametrize(
    "call",
    [
        "POST /pooling",
        "POST /unload_lora_adapter",
        "POST /skyrl/v1/unload_lora_adapter",
        "POST /health",
        "GET /metrics/",
        "DELETE /v1/models/sql",
        "PUT /v1/adapters/",
        "PUT /v1/adapters/sql\n",
        "GET /v1/models/sql\n",
    ],
)
def test_a_call_that_is_not_listed_is_the_operators_and_has_a_limited_body(call):
    assert access_of(*call.split(" ")) is Access.OPERATOR
    assert not is_upload(*call.split(" "))


def test_a_dialect_holds_below_its_path_but_not_beside_it():
    assert dialect_of("/v1/messages/batches") is Dialect.ANTHROPIC
    assert dialect_of("/v1/messages2") is Dialect.OPENAI


def test_a_batch_takes_only_routes_that_exist():
    assert all(find_route("POST", url) for url in URLS)
