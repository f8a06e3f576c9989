"""What reading and constraining a tool's arguments need to know of its JSON schema."""

from collections.abc import Mapping
from typing import Any

_MAX_REFERENCES = 8
_TYPE_NAMES = {
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    list: "array",
    dict: "object",
}


def type_name(value: Any) -> str:
    return _TYPE_NAMES.get(type(value), "null")


def resolved(schema: Any, root: Any) -> Mapping[str, Any]:
    """A schema, or the part of `root` that it refers to. Empty where that is unknown."""
    for _ in range(_MAX_REFERENCES):
        if not isinstance(schema, Mapping):
            break
        reference = schema.get("$ref")
        if not isinstance(reference, str):
            return schema
        schema = root
        for part in reference.split("/")[1:]:
            schema = schema.get(part) if isinstance(schema, Mapping) else None
    return {}


def member_schema(schema: Any, key: str, root: Any) -> Any:
    """The schema of one member of an object, or None."""
    properties = resolved(schema, root).get("properties")
    return properties.get(key) if isinstance(properties, Mapping) else None


def types_of(schema: Any, root: Any) -> set[str]:
    """The JSON types that a schema allows. Empty if it does not say."""
    types: set[str] = set()
    pending = [schema]
    seen = set()
    while pending:
        schema = resolved(pending.pop(), root)
        if not schema or id(schema) in seen:
            continue
        seen.add(id(schema))
        types.update(map(str, _listed(schema.get("type"))))
        types.update(
            map(type_name, [schema["const"]] if "const" in schema else _listed(schema.get("enum")))
        )
        if schema.get("nullable"):
            types.add("null")
        for keyword in "anyOf", "oneOf", "allOf":
            pending += _listed(schema.get(keyword))
    return types


def _listed(value: Any) -> list[Any]:
    if value is None:
        return []
    return value if isinstance(value, list) else [value]


def rebased(schema: Any, key: str) -> Any:
    """Keep a schema's references to itself true once it lies under $defs/key."""
    if isinstance(schema, list):
        return [rebased(item, key) for item in schema]
    if not isinstance(schema, Mapping):
        return schema
    moved = {name: rebased(value, key) for name, value in schema.items()}
    target = moved.get("$ref")
    if isinstance(target, str) and target.startswith("#"):
        moved["$ref"] = f"#/$defs/{key}{target[1:]}"
    return moved
