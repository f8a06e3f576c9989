"""Refuses text that is not Unicode, which Python's strings can hold and tokenizers cannot take."""

from collections.abc import Mapping
from typing import Any

from manylora.errors import RequestError


def check_unicode(value: Any, param: str) -> None:
    """Refuse a lone surrogate in a text, or in the texts within lists and mappings."""
    if isinstance(value, str):
        if not value.isascii():
            _check_text(value, param)
    elif isinstance(value, Mapping):
        check_unicode(list(value.items()), param)
    elif isinstance(value, list | tuple | set | frozenset):
        for item in value:
            check_unicode(item, param)


def _check_text(text: str, param: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError:
        message = f"A text in {param} holds half of a surrogate pair; send valid Unicode."
        raise RequestError(message, param) from None
