"""Embeddings, classes, scores and rankings."""

import base64
import math
import time
from collections.abc import Sequence
from typing import Any

import msgspec
import numpy as np
from fastapi import Request, Response

from manylora.chat.conversation import read_scored
from manylora.concurrency.lockstep import Lockstep
from manylora.errors import RequestError
from manylora.frontend.chunks import chunk_documents
from manylora.frontend.input_processor import Scored
from manylora.frontend.model_handle import ModelHandle
from manylora.frontend.outputs import PoolingRequestOutput
from manylora.frontend.params import PoolingParams
from manylora.server.routes.inputs import tokenize_either, tokenize_options
from manylora.server.routes.large import LargeJsonResponse
from manylora.server.routes.route import identity_of, json_response, resolve_model
from manylora.server.routes.schemas import (
    ClassifyRequest,
    Document,
    EmbeddingRequest,
    Object,
    Parts,
    RerankRequest,
    ScoreRequest,
    Scoring,
)
from manylora.server.service import CallerOf, answer_id, service_of
from manylora.tenancy.caller import Caller
from manylora.text.chat import ChatOptions
from manylora.text.prompts import TokenizeOptions

_COHERE_TOKENS_PER_DOC = 4096
_INLINE_NUMBERS = 2**17
"""A response with more is written off the event loop."""


async def embed(body: EmbeddingRequest, request: Request, caller: CallerOf) -> Response:
    """One vector for each input."""
    params = PoolingParams(
        task="embed", use_activation=body.use_activation, dimensions=body.dimensions
    )
    request_id = answer_id("embd", request, body.request_id)
    outputs = await _pool(request, caller, body, params, request_id)

    is_large = len(outputs) * outputs[0].outputs.data.size > _INLINE_NUMBERS
    lockstep = Lockstep()

    def write() -> Response:
        data = []
        for index, output in enumerate(outputs):
            vector = _encoded(output.outputs.data, body)
            item = {"index": index, "object": "embedding", "embedding": vector}
            data.append(msgspec.Raw(msgspec.json.encode(item)))
            lockstep.give_way()
        content = _head(request, request_id, outputs) | {"object": "list", "data": data}
        if is_large:
            return LargeJsonResponse(content, identity_of(outputs[0]), lockstep)
        return json_response(content, identity_of(outputs[0]))

    if is_large:
        base = await service_of(request).engine.resolve(None, caller, runs=False)
        return await base.run(write)
    return write()


async def classify(body: ClassifyRequest, request: Request, caller: CallerOf) -> Response:
    """Each input's class probabilities, from the adapter's own head and labels if it has them."""
    params = PoolingParams(task="classify", use_activation=body.use_activation)
    request_id = answer_id("classify", request, body.request_id)
    outputs = await _pool(request, caller, body, params, request_id)
    results = [output.outputs for output in outputs]
    data = [
        {"label": result.label, "probs": result.probs, "num_classes": result.num_classes}
        for result in results
    ]
    return _listing(request, request_id, outputs, data)


async def score(body: ScoreRequest, request: Request, caller: CallerOf) -> Response:
    """Score one text against one or many, or many in pairs."""
    request_id = answer_id("score", request, body.request_id)
    queries = _read_items(body.text_1, "query")
    documents = _read_items(body.text_2, "document")
    with await resolve_model(request, caller, body) as model:
        outputs = await _score(
            request, body, model, queries, documents, tokenize_options(body), request_id
        )
    data = [{"object": "score", "score": output.outputs.score} for output in outputs]
    return _listing(request, request_id, outputs, data)


async def rerank(body: RerankRequest, request: Request, caller: CallerOf) -> Response:
    """Order documents by their score against a query, best first."""
    return await _rerank(body, request, caller, in_chunks=False)


async def rerank_as_cohere(body: RerankRequest, request: Request, caller: CallerOf) -> Response:
    """As /rerank, but a document that is too long is scored in chunks, by the best of them."""
    if "max_tokens_per_doc" not in body.model_fields_set:
        body = body.model_copy(update={"max_tokens_per_doc": _COHERE_TOKENS_PER_DOC})
    return await _rerank(body, request, caller, in_chunks=body.truncate_prompt_tokens is None)


async def _rerank(
    body: RerankRequest, request: Request, caller: Caller, in_chunks: bool
) -> Response:
    [query] = _read_items(body.query, "query")
    items = _read_items(body.documents, "document")
    texts = [item for item in items if isinstance(item, str)]
    request_id = answer_id("rerank", request, body.request_id)
    with await resolve_model(request, caller, body) as model:
        options = tokenize_options(body)
        queries: Sequence[Scored] = [query]
        pieces: Sequence[Scored] = items
        owners: Sequence[int] = range(len(items))
        is_text = isinstance(query, str) and len(texts) == len(items)
        if in_chunks and is_text and not model.generates:
            chunks = await chunk_documents(
                model, str(query), texts, options, _template(body, model)
            )
            options = chunks.options
            queries = chunks.queries
            pieces = chunks.texts
            owners = chunks.documents
        outputs = await _score(request, body, model, queries, pieces, options, request_id)
    labels = outputs[0].outputs.num_classes
    if labels != 1:
        raise RequestError(
            f"This model's head has {labels} labels, so no one score to rank by; use /score.",
            "model",
        )
    scores = [-math.inf] * len(items)
    for document, output in zip(owners, outputs, strict=True):
        scores[document] = max(scores[document], output.outputs.data.item())
    best_first = sorted(range(len(items)), key=lambda index: -scores[index])
    results = []
    for index in best_first[: body.top_n or None]:
        result: Object = {"index": index, "relevance_score": scores[index]}
        if body.return_documents:
            result["document"] = _as_returned(body.documents[index])
        results.append(result)
    return _response(request, request_id, outputs, {"results": results})


def _read_items(given: Any, kind: str) -> list[Scored]:
    """Read a field that has one query or document, or a list of them."""
    items: list[Scored] = []
    for index, item in enumerate(given if isinstance(given, list) else [given]):
        if isinstance(item, Parts):
            items.append(read_scored(item.content, f"{kind} {index}"))
        elif isinstance(item, Document):
            items.append(item.text)
        else:
            items.append(item)
    return items


def _as_returned(document: str | Document | Parts) -> Object:
    if isinstance(document, Parts):
        return {"text": None, "multi_modal": document.content}
    return {"text": document if isinstance(document, str) else document.text}


async def _pool(
    request: Request, caller: Caller, body: ClassifyRequest, params: PoolingParams, request_id: str
) -> list[Any]:
    engine = service_of(request).engine
    with await resolve_model(request, caller, body) as model:
        prompts = await tokenize_either(
            request, model, body, "input", body.messages, replying=False
        )
        service_of(request).check_room(model.caller, len(prompts))
        job = await engine.submit(
            model,
            prompts,
            params,
            request_id=request_id,
            priority=body.priority,
            cache_salt=body.cache_salt,
        )
        with job:
            return await job.results()


async def _score(
    request: Request,
    body: Scoring,
    model: ModelHandle,
    queries: Sequence[Scored],
    documents: Sequence[Scored],
    options: TokenizeOptions,
    request_id: str,
) -> list[PoolingRequestOutput]:
    service = service_of(request)
    service.check_room(model.caller, len(documents))
    return await service.engine.score(
        model,
        queries,
        documents,
        PoolingParams(use_activation=body.use_activation),
        options,
        template=_template(body, model),
        request_id=request_id,
        priority=body.priority,
        cache_salt=body.cache_salt,
    )


def _template(body: Scoring, model: ModelHandle) -> ChatOptions:
    variables = dict(body.chat_template_kwargs)
    if body.instruction:
        variables["instruction"] = body.instruction
    if variables and not (model.renders_pairs and model.info.task == "classify"):
        field = "instruction" if body.instruction else "chat_template_kwargs"
        message = f"{field} needs a cross-encoder with a template, its own or --chat-template."
        raise RequestError(f"{message} Or write it into the query.", field)
    return ChatOptions(add_generation_prompt=False, chat_template_kwargs=variables)


def _encoded(vector: np.ndarray, body: EmbeddingRequest) -> list[float] | str:
    if body.encoding_format == "float":
        return vector.tolist()
    dtype = np.dtype(body.embed_dtype).newbyteorder(body.endianness)
    return base64.b64encode(vector.astype(dtype).tobytes()).decode()


def _listing(
    request: Request, request_id: str, outputs: Sequence[PoolingRequestOutput], data: list[Any]
) -> Response:
    numbered = [{"index": index, **item} for index, item in enumerate(data)]
    return _response(request, request_id, outputs, {"object": "list", "data": numbered})


def _response(
    request: Request, request_id: str, outputs: Sequence[PoolingRequestOutput], content: Object
) -> Response:
    return json_response(_head(request, request_id, outputs) | content, identity_of(outputs[0]))


def _head(request: Request, request_id: str, outputs: Sequence[PoolingRequestOutput]) -> Object:
    tokens = sum(len(output.prompt_token_ids) for output in outputs)
    return {
        "id": request_id,
        "created": int(time.time()),
        "model": outputs[0].adapter_name or service_of(request).base_names[0],
        "system_fingerprint": identity_of(outputs[0]),
        "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
    }
