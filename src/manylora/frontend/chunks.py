"""Divides documents that are too long for a scoring model into chunks that fit beside the query."""

from dataclasses import dataclass, field, replace

from manylora.errors import RequestError
from manylora.frontend.model_handle import ModelHandle
from manylora.text.chat import ChatOptions
from manylora.text.prompts import TokenizeOptions
from manylora.text.tokenizer import Tokenizer

_MAX_CHARACTERS = 2**20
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
    target: ModelHandle,
    query: str,
    documents: list[str],
    options: TokenizeOptions,
    template: ChatOptions,
) -> Chunks:
    """A pair that fits stays whole. In any other, the query has at most half of the room."""
    options = replace(options, truncate_prompt_tokens=-1)
    [short_query], _ = await target.shorten(
        [query], [], replace(options, max_tokens_per_query=_most_query_tokens(target, options))
    )
    assert isinstance(short_query, str)
    room = await _room_beside(target, query, options, template)
    chunk_room = room
    if short_query != query:
        chunk_room = await _room_beside(target, short_query, options, template)
    size = max(chunk_room - _SLACK_TOKENS, 1)
    most = options.max_tokens_per_doc or None

    def divide(document: str) -> tuple[str, list[str]]:
        if most is None and len(document) > _MAX_CHARACTERS:
            raise RequestError(
                f"A document has {len(document):,} characters, and the limit is "
                f"{_MAX_CHARACTERS:,}; divide it, or set max_tokens_per_doc.",
                "documents",
            )
        places = _token_places(target.tokenizer, document[:_MAX_CHARACTERS])[:most]
        if len(places) <= room:
            return query, [document]
        return short_query, _overlapping(document, places, size)

    chunks = Chunks(options)
    for index, document in enumerate(documents):
        if len(document.encode()) < room:  # a token has at least one byte
            own_query, texts = query, [document]
        else:
            own_query, texts = await target.run(divide, document)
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


def _most_query_tokens(target: ModelHandle, options: TokenizeOptions) -> int:
    if target.info.task == "embed":  # it embeds the query by itself
        return options.max_tokens_per_query
    half = target.max_model_len // 2
    return min(options.max_tokens_per_query or half, half)


async def _room_beside(
    target: ModelHandle, query: str, options: TokenizeOptions, template: ChatOptions
) -> int:
    """How many tokens are left for a document."""
    if target.info.task == "embed":
        [prompt] = await target.tokenize([""], options)
    else:
        [prompt] = await target.tokenize_pairs([query], [""], options, template)
    length = target.text.sentences.lengths.get(options.prompt_name or "") or target.max_model_len
    return min(length, target.max_model_len) - len(prompt.token_ids)


def _token_places(tokenizer: Tokenizer, text: str) -> list[tuple[int, int]]:
    """Where each token starts and ends. The batch call lets other threads run meanwhile."""
    [encoding] = tokenizer.vocabulary.backend.encode_batch([text], add_special_tokens=False)
    return encoding.offsets


def _overlapping(text: str, places: list[tuple[int, int]], size: int) -> list[str]:
    overlap = min(_OVERLAP_TOKENS, size // 4)
    chunks = []
    for first in range(0, max(len(places) - overlap, 1), size - overlap):
        tokens = places[first : first + size]
        chunks.append(text[tokens[0][0] : tokens[-1][1]])
    return chunks
