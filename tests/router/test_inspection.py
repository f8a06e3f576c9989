"""What the router takes for a shared prefix, when requests have images."""

import base64
import json

import pytest

from manylora.router.inspection import inspect_body
from manylora.tenancy.caller import OPERATOR

SYSTEM = {"role": "system", "content": "Be brief. " * 30}


def marks(**body):
    return inspect_body(OPERATOR, json.dumps(body).encode())[1]


def num_shared(first, second):
    return sum(one == other for one, other in zip(first, second, strict=False))


def file(last):
    """Files that differ only at their end, beyond the longest prefix."""
    return base64.b64encode(bytes(200_000) + last).decode()


@pytest.mark.parametrize(
    "part",
    [
        lambda data: {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{data}"}},
        lambda data: {"type": "image", "source": {"type": "base64", "data": data}},
    ],
)
def test_chats_share_a_prefix_only_up_to_an_image_that_differs(part):
    def chat(last, *later):
        return marks(messages=[SYSTEM, {"role": "user", "content": [part(file(last))]}, *later])

    assert num_shared(chat(b"a"), chat(b"b")) == 1
    assert num_shared(chat(b"a"), chat(b"a", {"role": "user", "content": "More."})) == 10


@pytest.mark.parametrize("field", ["content_parts", "features"])
def test_equal_placeholders_are_no_shared_prefix(field):
    def prompt(images):
        return marks(token_ids=[151655] * 768, **{field: images})

    assert num_shared(prompt([file(b"a")]), prompt([file(b"b")])) == 0
    assert prompt([file(b"a")]) == prompt([file(b"a")]) != []
    assert prompt(None) == marks(token_ids=[151655] * 768)
