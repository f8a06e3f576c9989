"""Whether every token of an adapter's tokenizer has an embedding.

tokenizer.json is searched, not parsed: it has megabytes, and the parser would hold the GIL beside
the step loop.
"""

import json
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from manylora.adapters.diagnostics import Diagnostics
from manylora.adapters.documents import read_document
from manylora.adapters.vocabulary.rows import SAVE_EMBEDDINGS

_ADDED_TOKENS = re.compile(rb'"added_tokens"\s*:\s*(\[.*?\])\s*,\s*"\w+"\s*:', re.DOTALL)
_MERGES = re.compile(rb'"merges"\s*:\s*\[')
_LAST_ID = re.compile(rb'"\s*:\s*(\d{1,10})\s*\}[\s},]*\Z')
_NEVER_IN_TEXT = "<image_soft_token>"
"""Gemma 3's own tokenizer has it without a row."""
_USUAL_PAD = re.compile(r"[<\[]\|?pad\|?[>\]]", re.IGNORECASE)

Files = Callable[[str], bytes | None]


def declared_pad(files: Files) -> str | None:
    for name in "tokenizer_config.json", "special_tokens_map.json":
        token = _object(files(name)).get("pad_token")
        if isinstance(token, dict):
            token = token.get("content")
        if isinstance(token, str):
            return token
    return None


def find_token(files: Files, text: str) -> int | None:
    """The id of an added token."""
    listed = _object(files("tokenizer_config.json")).get("added_tokens_decoder")
    for index, token in listed.items() if isinstance(listed, dict) else ():
        if isinstance(token, dict) and token.get("content") == text and index.isdecimal():
            return int(index)
    found = {
        name: data for name in ("tokenizer.json", "added_tokens.json") if (data := files(name))
    }
    ids = (index for _, token, index in _highest_tokens(found, Diagnostics("")) if token == text)
    return next((index for index in ids if isinstance(index, int)), None)


def _object(data: bytes | None) -> dict[str, Any]:
    """Empty for a damaged file, which is refused where the tokenizer is opened."""
    try:
        value = json.loads(data or b"{}")
    except (ValueError, RecursionError):
        return {}
    return value if isinstance(value, dict) else {}


def check_tokenizer(files: Mapping[str, bytes], size: int, diagnostics: Diagnostics) -> None:
    """A pad token often has no row, being masked in training.

    Its spelling counts only if none is declared.
    """
    pad = declared_pad(files.get)
    for file, token, index in _highest_tokens(files, diagnostics):
        if not (isinstance(index, int) and index >= size > 0):
            continue
        subject = f"{token} (id {index} in {file})"
        if token in (pad, _NEVER_IN_TEXT) or (pad is None and _USUAL_PAD.fullmatch(token)):
            diagnostics.warn(subject, "has no embedding, so a prompt that holds it is refused.")
        else:
            diagnostics.refuse(
                subject,
                f"the adapter's tokenizer has tokens past its {size} embeddings. "
                f"{SAVE_EMBEDDINGS} If the tokens were never used, remove the tokenizer's files.",
            )


def _highest_tokens(
    files: Mapping[str, bytes], diagnostics: Diagnostics
) -> Iterator[tuple[str, str, object]]:
    """The file, the text and the id of each added token, and of the last of the others."""
    data = files.get("tokenizer.json")
    if data is None:
        for token, index in (read_document(files, "added_tokens.json", diagnostics) or {}).items():
            yield "added_tokens.json", token, index
        return
    found = _ADDED_TOKENS.match(data, max(data.find(b'"added_tokens"'), 0))
    if found:
        try:
            yield from [
                ("tokenizer.json", str(token["content"]), token["id"])
                for token in json.loads(found[1])
            ]
        except (ValueError, LookupError, TypeError, RecursionError):
            diagnostics.refuse(
                "tokenizer.json", "its added_tokens are damaged. Save the tokenizer again."
            )
    # The vocabulary is written in the order of its ids, just before the merges or the end of the
    # file.
    merges = _MERGES.search(data)
    end = merges.start() if merges else len(data)
    last = _LAST_ID.search(data[max(end - 100, 0) : end])
    if last:
        yield "tokenizer.json", "the vocabulary's last token", int(last[1])
