"""Holds answers to /openapi.json, which must also have every field that they have."""

import copy

import jsonschema


def check_answer(document, route, answer, content=None):
    """`route` is the path as the document has it. `content` is one chunk of a stream."""
    components = copy.deepcopy(document["components"])
    for name, schema in components["schemas"].items():
        if name != "ResponsesAnswer":  # it repeats the request
            schema.setdefault("additionalProperties", False)
    status = "200" if answer.is_success else f"{answer.status_code // 100}XX"
    described = document["paths"][route][answer.request.method.lower()]["responses"][status]
    media_type = answer.headers.get("content-type", "").partition(";")[0]
    assert not media_type or media_type in described["content"], (route, media_type)
    if content or media_type == "application/json":
        schema = described["content"][media_type]["schema"] | {"components": components}
        jsonschema.Draft202012Validator(schema).validate(content or answer.json())
