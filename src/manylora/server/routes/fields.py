"""What happens to a field that a request's body does not declare.

One that would change the answer elsewhere is applied or refused, a slip of the keys is refused with
the right name, and any other is ignored.
"""

from collections.abc import Collection, Mapping
from typing import Any, ClassVar

from pydantic import AliasChoices, BaseModel, model_validator

from manylora.errors import RequestError

MAX_UNKNOWN_FIELDS = 256
_SHORTEST_MISSPELT = 4
"""A shorter name is one letter from too many words."""

_SCALES = ("lora_scale", "lora_weight", "lora_strength", "adapter_scale", "adapter_weight")
_MIXES = (
    "adapters",
    "loras",
    "lora_adapters",
    "lora_weights",
    "merged_adapters",
    "adapter_weights",
    "mix",
)
_MODEL_NAMES = ("model_name", "model_id")
_ADAPTER_NAMES = (
    *("lora", "lora_request", "lora_name", "lora_path", "lora_id", "lora_int_id", "lora_adapter"),
    *("adapter", "adapter_id", "adapter_name", "adapter_path", "adapter_source", "peft_model"),
)
ADAPTER_FIELDS = {
    **dict.fromkeys((*_ADAPTER_NAMES, *_MODEL_NAMES), "put the adapter's name in `model`"),
    **dict.fromkeys(
        (*_SCALES, *_MIXES),
        'load a mix, such as {"lora_name": "blend", "mix": {"sql": 0.7}} at /v1/load_lora_adapter, '
        "and put it in `model`",
    ),
    "extra_body": "it is an argument of the SDK, so put its members in the body itself",
}

_ZERO_COUNTS: Mapping[str, tuple[Any, ...]] = {
    **dict.fromkeys(_SCALES, (1,)),
    **dict.fromkeys(("normalize", "softmax", "activation", "enable_thinking", "think"), ()),
}
"""Fields that do something when they are zero or false, with the values at which they do not."""


class Body(BaseModel):
    """A null field counts as absent."""

    lacking: ClassVar[Mapping[str, str]] = {}
    """Fields that are refused when set, with what to do instead."""
    neutral: ClassVar[Mapping[str, Any]] = {}
    """The value at which such a field does nothing, where that is not empty, zero or false."""
    synonyms: ClassVar[Mapping[str, str]] = {}
    """Other servers' names for fields of ours."""
    checks_spelling: ClassVar[bool] = True

    @model_validator(mode="before")
    @classmethod
    def _screen(cls, body: Any) -> Any:
        if not isinstance(body, dict):
            return body
        known = cls._known_names()
        if len(body) > len(known) + MAX_UNKNOWN_FIELDS:
            raise RequestError(
                f"An object has over {MAX_UNKNOWN_FIELDS} unknown fields; leave them out."
            )
        given = {name: value for name, value in body.items() if value is not None}
        for name in [name for name in given if name not in known]:
            if name in cls.synonyms:
                _apply_synonym(given, name, cls.synonyms[name])
            elif name in cls.lacking:
                if cls._is_set(name, given):
                    raise RequestError(f"{name} is not supported; {cls.lacking[name]}.", name)
            elif cls.checks_spelling:
                cls._refuse_if_misspelt(name, known)
        return given

    @classmethod
    def _known_names(cls) -> set[str]:
        names: set[str] = set()
        for name, field in cls.model_fields.items():
            alias = field.validation_alias or name
            names.update(map(str, alias.choices if isinstance(alias, AliasChoices) else [alias]))
        return names

    @classmethod
    def _is_set(cls, name: str, given: Mapping[str, Any]) -> bool:
        value = given[name]
        if name in _ZERO_COUNTS:
            return value not in _ZERO_COUNTS[name]
        if name in _MODEL_NAMES and value == given.get("model"):
            return False
        return bool(value) and value != cls.neutral.get(name)

    @classmethod
    def _refuse_if_misspelt(cls, name: str, known: Collection[str]) -> None:
        meant = _nearest(name, [*sorted(known), *cls.synonyms])
        if meant:
            meant = meant if meant in known else cls.synonyms[meant]
            raise RequestError(f"There is no field {name!r}; did you mean `{meant}`?", name)
        meant = _nearest(name, sorted(ADAPTER_FIELDS.keys() & cls.lacking.keys()))
        if meant:
            raise RequestError(f"{name} is not supported; {cls.lacking[meant]}.", name)


def _apply_synonym(given: dict[str, Any], synonym: str, name: str) -> None:
    value = given.pop(synonym)
    if given.setdefault(name, value) != value:
        raise RequestError(
            f"{synonym} is another name for `{name}`, and they differ; keep one.", synonym
        )


def _nearest(name: str, candidates: Collection[str]) -> str | None:
    """The candidate that the name misses by one letter, or only by its case and separators."""
    if len(name) > 64:
        return None
    plain = _plain(name)
    for candidate in candidates:
        if plain == _plain(candidate):
            return candidate
    for candidate in candidates:
        if len(candidate) >= _SHORTEST_MISSPELT and _is_one_edit(name.lower(), candidate):
            return candidate
    return None


def _plain(name: str) -> str:
    return name.lower().strip().replace("_", "").replace("-", "")


def _is_one_edit(first: str, second: str) -> bool:
    """Whether one letter was added, dropped, changed, or swapped with the next."""
    if abs(len(first) - len(second)) > 1:
        return False
    while first and first[:1] == second[:1]:
        first = first[1:]
        second = second[1:]
    is_swap = first[:2] == second[:2][::-1] and first[2:] == second[2:]
    return is_swap or first[1:] in (second, second[1:]) or first == second[1:]
