"""The JSON files of an adapter's folder."""

import codecs
import json
from collections.abc import Mapping
from typing import Any

from manylora.adapters.diagnostics import Diagnostics

MAX_DOCUMENT_BYTES = 16 * 2**20


def read_document(
    files: Mapping[str, bytes], name: str, diagnostics: Diagnostics
) -> dict[str, Any] | None:
    """A file's JSON object. None if the file is absent or refused."""
    data = files.get(name)
    if data is None:
        return None
    if len(data) > MAX_DOCUMENT_BYTES:
        diagnostics.refuse(
            name,
            f"over the limit of {MAX_DOCUMENT_BYTES >> 20} MiB. Is it the file that was saved?",
        )
        return None
    try:
        document = json.loads(data)
    except (ValueError, RecursionError) as error:
        diagnostics.refuse(name, f"not valid JSON ({error}). Mend it, or copy it again.")
        return None
    if not isinstance(document, dict):
        diagnostics.refuse(name, "not a JSON object. Mend it, or copy it again.")
        return None
    if data.startswith((codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        diagnostics.warn(name, "repaired: skipped a byte order mark.")
    return document
