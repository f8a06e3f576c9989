"""Divides documents that are too long for a scoring model into chunks that fit beside the query."""

from dataclasses import dataclass, field, replace

from manylora.errors import RequestError
from manylora.frontend.model_handle import ModelHandle
from manylora.text.chat import ChatOptions
from manylora.text.prompts import TokenizeOptions
from manylora.text.tokenizer import Tokenizer

_MAX_CHARACTERS = 2**20
"""Bounds the time and memory that tokenizing one document takes."""
_MAX_CHUNKS = 2**16
"""No more would fit in the server's queue, however often the client tried."""
_OVERLAP_TOKENS = 64
"""A sentence that one chunk cuts is whole in the next."""
_SLACK_TOKENS = 4
"""A chunk may take a few more tokens alone than it took within its document."""


@dataclass
class Chunks:
    """Pairs of a query and a chunk, with the index of the document that each is from."""

    options: TokenizeOptions
    """What to tokenize the pairs with."""
    queries: list[str] = field(default_factory=list)
    texts: list[str] = field(default_factory=list)
    documents: list[int] = field(default_factory=list)


async def chunk_documents(
    model: ModelHandle,
    query: str,
    documents: list[str],
    options: TokenizeOptions,
    template: ChatOptions,
) -> Chunks:
    """Divide the documents.

    A pair that fits stays whole. In any other, the query has at most half of the room.
    """
    options = replace(options, truncate_prompt_tokens=-1)
    [short_query], _ = await model.shorten(
        [query], [], replace(options, max_tokens_per_query=_most_query_tokens(model, options))
    )
    assert isinstance(short_query, str)
    room = await _room_beside(model, query, options, template)
    chunk_room = room
    if short_query != query:
        chunk_room = await _room_beside(model, short_query, options, template)
    size = max(chunk_room - _SLACK_TOKENS, 1)
    max_document_tokens = options.max_tokens_per_doc or None

    def divide(document: str) -> tuple[str, list[str]]:
        if max_document_tokens is None and len(document) > _MAX_CHARACTERS:
            raise RequestError(
                f"A document has {len(document):,} characters, and the limit is "
                f"{_MAX_CHARACTERS:,}; divide it, or set max_tokens_per_doc.",
                "documents",
            )
        offsets = _token_offsets(model.tokenizer, document[:_MAX_CHARACTERS])[:max_document_tokens]
        if len(offsets) <= room:
            return query, [document]
        return short_query, _overlapping(document, offsets, size)

    chunks = Chunks(options)
    for index, document in enumerate(documents):
        if len(document.encode()) < room:  # a token has at least one byte
            own_query = query
            texts = [document]
        else:
            own_query, texts = await model.run(divide, document)
        chunks.queries += [own_query] * len(texts)
        chunks.texts += texts
        chunks.documents += [index] * len(texts)
        if len(chunks.texts) > _MAX_CHUNKS:
            raise RequestError(
                f"The documents make more than {_MAX_CHUNKS:,} chunks; send fewer, or lower "
                "max_tokens_per_doc.",
                "documents",
            )
    return chunks


def _most_query_tokens(model: ModelHandle, options: TokenizeOptions) -> int:
    if model.info.task == "embed":  # it embeds the query by itself
        return options.max_tokens_per_query
    half = model.max_model_len // 2
    return min(options.max_tokens_per_query or half, half)


async def _room_beside(
    model: ModelHandle, query: str, options: TokenizeOptions, template: ChatOptions
) -> int:
    """How many tokens are left for a document."""
    if model.info.task == "embed":
        [prompt] = await model.tokenize([""], options)
    else:
        [prompt] = await model.tokenize_pairs([query], [""], options, template)
    length = model.text.sentences.lengths.get(options.prompt_name or "") or model.max_model_len
    return min(length, model.max_model_len) - len(prompt.token_ids)


def _token_offsets(tokenizer: Tokenizer, text: str) -> list[tuple[int, int]]:
    """Where each token starts and ends. The batch call lets other threads run meanwhile."""
    [encoding] = tokenizer.vocabulary.backend.encode_batch([text], add_special_tokens=False)
    return encoding.offsets


def _overlapping(text: str, offsets: list[tuple[int, int]], size: int) -> list[str]:
    overlap = min(_OVERLAP_TOKENS, size // 4)
    chunks = []
    for first in range(0, max(len(offsets) - overlap, 1), size - overlap):
        tokens = offsets[first : first + size]
        chunks.append(text[tokens[0][0] : tokens[-1][1]])
    return chunks
