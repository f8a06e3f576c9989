"""Whether every token of an adapter's tokenizer has an embedding.

tokenizer.json is searched, not parsed: it has megabytes, and the parser would hold the GIL beside the step loop.
"""

import json
import re
from collections.abc import Iterator, Mapping

from manylora.adapters.documents import read_document
from manylora.adapters.findings import Findings
from manylora.adapters.vocabulary import SAVE_EMBEDDINGS

_ADDED_TOKENS = re.compile(rb'"added_tokens"\s*:\s*(\[.*?\])\s*,\s*"\w+"\s*:', re.DOTALL)
_MERGES = re.compile(rb'"merges"\s*:\s*\[')
_LAST_ID = re.compile(rb'"\s*:\s*(\d{1,10})\s*\}[\s},]*\Z')
# The base's own tokenizer often has these without a row: Gemma 3's image token, a pad token added to Llama 2.
_NEVER_IN_TEXT = re.compile(r"<image_soft_token>|[<\[]\|?pad\|?[>\]]", re.IGNORECASE)


def check_tokenizer(files: Mapping[str, bytes], size: int, findings: Findings) -> None:
    for file, token, index in _highest_tokens(files, findings):
        if not (isinstance(index, int) and index >= size > 0):
            continue
        subject = f"{token} (id {index} in {file})"
        if _NEVER_IN_TEXT.fullmatch(token):
            findings.warn(subject, "has no embedding, so a prompt that holds it is refused.")
        else:
            findings.refuse(
                subject,
                f"the adapter's tokenizer has tokens past its {size} embeddings. {SAVE_EMBEDDINGS} If the tokens "
                "were never used, remove the tokenizer's files.",
            )


def _highest_tokens(files: Mapping[str, bytes], findings: Findings) -> Iterator[tuple[str, str, object]]:
    """The file, the text and the id of each added token, and of the last of the others."""
    if (data := files.get("tokenizer.json")) is None:
        for token, index in (read_document(files, "added_tokens.json", findings) or {}).items():
            yield "added_tokens.json", token, index
        return
    if found := _ADDED_TOKENS.match(data, max(data.find(b'"added_tokens"'), 0)):
        try:
            yield from [("tokenizer.json", str(token["content"]), token["id"]) for token in json.loads(found[1])]
        except (ValueError, LookupError, TypeError, RecursionError):
            findings.refuse("tokenizer.json", "its added_tokens are damaged. Save the tokenizer again.")
    # The vocabulary is written in the order of its ids, just before the merges or the end of the file.
    end = merges.start() if (merges := _MERGES.search(data)) else len(data)
    if last := _LAST_ID.search(data[max(end - 100, 0) : end]):
        yield "tokenizer.json", "the vocabulary's last token", int(last[1])
