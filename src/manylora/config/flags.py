"""How values and flags are written on the command line, by vLLM's conventions."""

import argparse
import json
import re
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

from manylora.errors import ConfigError

MAX_IMAGES = 999
"""In one prompt, unless a limit is given. It is vLLM's default."""
OTLP_HELP = "send OpenTelemetry traces to grpc://HOST:4317 or http://HOST:4318/v1/traces"

_SIZE = re.compile(r"(\d{1,20}(?:\.\d+)?) ?([kmgt]?)(ib?|b|)", re.IGNORECASE)
_EXPONENTS = MappingProxyType({"": 0, "k": 1, "m": 2, "g": 3, "t": 4})


def parse_size(text: str | int) -> int:
    """Read a count or a size. As in vLLM, 4k is 4,000, 4K is 4,096, and 2GB is decimal."""
    if isinstance(text, int) and not isinstance(text, bool):
        return text
    match = _SIZE.fullmatch(str(text).strip())
    if not match:
        raise ConfigError(
            f"{text!r} is not a size; write a number, with a unit if you like, such as 512MiB or "
            "2GiB."
        )
    number, unit, suffix = match.groups()
    is_binary = suffix.lower().startswith("i") or (unit.isupper() and not suffix)
    base = 1024 if is_binary else 1000
    return int(float(number) * base ** _EXPONENTS[unit.lower()])


def parse_object(text: str | Mapping[str, Any]) -> dict[str, Any]:
    try:
        value = json.loads(text) if isinstance(text, str) else text
    except ValueError as error:
        raise ConfigError(f"{text!r} is not valid JSON: {error}.") from None
    if not isinstance(value, Mapping):
        raise ConfigError(f"{text!r} is not a JSON object or a dict.")
    return dict(value)


def parse_media_limits(text: str | Mapping[str, Any]) -> dict[str, int]:
    """Read vLLM's counts by kind: {"image": 4}, {"image": {"count": 4}}, or image=4,video=0."""
    given: Mapping[str, Any]
    if isinstance(text, str) and "=" in text:
        given = dict(item.strip().partition("=")[::2] for item in text.split(","))
    else:
        given = parse_object(text)
    limits = {}
    for kind, count in given.items():
        if isinstance(count, Mapping):  # its other members size vLLM's trial run
            count = count.get("count", MAX_IMAGES)
        if kind not in ("image", "video", "audio") or not str(count).isdecimal():
            raise ConfigError(f'{text!r} is not a limit; write one such as {{"image": 4}}.')
        limits[kind] = int(count)
    return limits


def add_flag(parser: Any, name: str, *aliases: str, **options: Any) -> None:
    """Add --some-name to a parser or a group, and --some_name unlisted.

    A `bool` flag also gets its --no- forms.
    """
    if options.get("type") is bool:
        del options["type"]
        options["action"] = argparse.BooleanOptionalAction
    parser.add_argument(f"--{name.replace('_', '-')}", *aliases, dest=name, **options)
    if "_" in name:
        options["help"] = argparse.SUPPRESS
        parser.add_argument(f"--{name}", dest=name, **options)
