"""The tokenizer's routes. Each uses the adapter's own tokenizer and template, if it has them."""

from fastapi import Request, Response

from manylora.errors import RequestError
from manylora.http.identity import format_identity
from manylora.server.routes.inputs import tokenize_either
from manylora.server.routes.route import json_response, resolve_model
from manylora.server.routes.schemas import MAX_DETOKENIZED, DetokenizeRequest, Name, TokenizeRequest
from manylora.server.service import CallerOf, service_of


async def tokenize(body: TokenizeRequest, request: Request, caller: CallerOf) -> Response:
    """The token ids of a prompt or a conversation."""
    with await resolve_model(request, caller, body, runs=False) as model:
        [prompt] = await tokenize_either(
            request, model, body, "prompt", body.messages, replying=True
        )
        ids = prompt.token_ids
        spell = model.tokenizer.hf.convert_ids_to_tokens
        content = {
            "count": len(ids),
            "max_model_len": model.max_model_len,
            "tokens": ids,
            "token_strs": await model.run(spell, ids) if body.return_token_strs else None,
        }
        return json_response(content, format_identity(model.name, model.digest))


async def detokenize(body: DetokenizeRequest, request: Request, caller: CallerOf) -> Response:
    """The text of token ids, special tokens included."""
    with await resolve_model(request, caller, body, runs=False) as model:
        limit = max(MAX_DETOKENIZED, model.max_model_len)
        if len(body.tokens) > limit:
            raise RequestError(
                f"tokens has {len(body.tokens):,} ids, and the limit is {limit:,}; split it.",
                "tokens",
            )
        model.check_token_ids(body.tokens, "tokens")
        text = await model.run(model.tokenizer.decode, body.tokens)
        return json_response({"prompt": text}, format_identity(model.name, model.digest))


async def tokenizer_info(request: Request, caller: CallerOf, model: Name = "") -> Response:
    """The special tokens and the chat template."""
    with await service_of(request).engine.resolve(model, caller, runs=False) as found:
        tokenizer = found.tokenizer
        content = {
            "bos_token": tokenizer.hf.bos_token,
            "eos_token": tokenizer.hf.eos_token,
            "pad_token": tokenizer.hf.pad_token,
            "unk_token": tokenizer.hf.unk_token,
            "tokenizer_class": type(tokenizer.hf).__name__,
            "model_max_length": found.max_model_len,
            "chat_template": tokenizer.chat_template,
        }
        return json_response(content, format_identity(found.name, found.digest))
