"""The routes that reinforcement-learning trainers call, as vLLM, prime-rl and SkyRL spell them."""

from typing import Literal

from fastapi import Request, Response
from pydantic import Field, model_validator

from manylora.config.engine import MAX_RANK
from manylora.errors import RequestError
from manylora.frontend.model_handle import ModelHandle
from manylora.frontend.outputs import CompletionOutput, Logprob, RequestOutput
from manylora.server.routes import adapters
from manylora.server.routes.generation import (
    ChoicesWriter,
    finite,
    prompt_logprobs,
    sampling_params,
)
from manylora.server.routes.inputs import tokenize_options, tokenize_with_images
from manylora.server.routes.route import json_response, resolve_model
from manylora.server.routes.schemas import (
    Addressed,
    Generation,
    Inference,
    LoadRequest,
    Object,
    StreamOptions,
    TokenIds,
)
from manylora.server.service import CallerOf, service_of

_NO_LIMIT = 2**31 - 1


class TokenSampling(Generation):
    logprobs: int | None = None


class GenerateRequest(Inference):
    lacking = {**Addressed.lacking, "kv_transfer_params": "each replica keeps its own KV cache"}

    token_ids: TokenIds
    content_parts: list[Object] = Field([], description="the image of each placeholder")
    features: Object | None = Field(
        None, description="images as vLLM's renderer has processed them"
    )
    sampling_params: TokenSampling = TokenSampling.model_validate({})
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()

    @model_validator(mode="after")
    def _refuse_misplaced_model(self) -> "GenerateRequest":
        if self.sampling_params.model:
            raise RequestError("Put `model` beside sampling_params, not inside it.", "model")
        return self


async def generate(body: GenerateRequest, request: Request, caller: CallerOf) -> Response:
    """Token ids in and out, with logprobs and, under --return-sampling-mask, the tokens that each
    was drawn among.
    """
    envelope = body.model_dump(include={"request_id", "priority", "cache_salt", "stream"})
    asked = body.sampling_params.model_copy(
        update=envelope | {"stream_options": body.stream_options}
    )
    with await resolve_model(request, caller, body) as model:
        # A trainer's ratios are right only if it knows all that shaped the distribution.
        neutral: Object = {"suppress_tokens": []}
        params = sampling_params(
            asked, model, defaults=neutral, max_tokens=asked.max_tokens, logprobs=asked.logprobs
        )
        params.detokenize = bool(params.stop)
        params.skip_sampling_mask = False
        prompt = await tokenize_with_images(
            model, body.token_ids, body.content_parts, body.features, tokenize_options(body)
        )
        return await _TokensWriter(request, asked, model).respond([prompt], params)


class _TokensWriter(ChoicesWriter):
    id_prefix = "generate"
    whole_object = chunk_object = "generate"

    def __init__(self, request: Request, body: TokenSampling, model: ModelHandle) -> None:
        super().__init__(request, body, model)
        self._body = body

    def about_prompt(self, output: RequestOutput) -> Object:
        wanted = self._body.prompt_logprobs is not None
        return {
            "request_id": self._body.request_id or output.request_id,
            "prompt_logprobs": prompt_logprobs(output) if wanted else None,
        }

    def deltas(self, output: RequestOutput, completion: CompletionOutput) -> list[Object]:
        return [self.choice(output, completion)]

    def choice(self, output: RequestOutput, completion: CompletionOutput) -> Object:
        content = []
        for token, position in zip(completion.token_ids, completion.logprobs or (), strict=False):
            entry = _entry(token, position[token])
            entry["top_logprobs"] = [_entry(*top) for top in position.items()]
            content.append(entry)
        mask = completion.sampling_mask
        return {
            "index": completion.index,
            "token_ids": completion.token_ids,
            "finish_reason": completion.finish_reason,
            "logprobs": None if completion.logprobs is None else {"content": content},
            "sampling_mask": mask.token_ids if mask else None,
        }


def _entry(token: int, logprob: Logprob) -> Object:
    """Clients of vLLM before 0.32 read `token`."""
    return {
        "token_id": token,
        "token": f"token_id:{token}",
        "logprob": finite(logprob),
        "rank": logprob.rank,
    }


async def server_info(request: Request) -> Response:
    """The settings that trainers check.

    They are listed one by one, so that no key, token or path gets in.
    """
    service = service_of(request)
    args = service.engine.args
    info = service.engine.info
    config = {
        "model_config": {
            "dtype": f"torch.{info.dtype}",
            "max_model_len": service.engine.max_model_len,
            "max_logprobs": args.max_logprobs,
            "logprobs_mode": args.logprobs_mode,
            "return_sampling_mask": args.return_sampling_mask,
        },
        "lora_config": {"max_lora_rank": MAX_RANK, "max_loras": _NO_LIMIT},
        # To a trainer, more than one means replicas that a load does not reach. Here it reaches
        # them all.
        "parallel_config": {
            "data_parallel_size": 1,
            "tensor_parallel_size": args.tensor_parallel_size,
        },
        "cache_config": {"enable_prefix_caching": args.enable_prefix_caching},
        "weight_transfer_config": None,
    }
    return json_response({"vllm_config": config, "replicas": args.data_parallel_size})


async def pause(
    request: Request,
    mode: Literal["abort", "wait", "keep"] = "abort",
    clear_cache: bool = True,
    wait_for_inflight_requests: bool = False,
) -> Response:
    """Hold new requests until /resume.

    Unfinished ones are aborted, waited for, or kept running on their versions.
    """
    engine = adapters.allowing_changes(request).engine
    await engine.pause_generation(
        mode="wait" if wait_for_inflight_requests else mode, clear_cache=clear_cache
    )
    return json_response({"status": "paused"})


async def resume(request: Request) -> Response:
    await adapters.allowing_changes(request).engine.resume_generation()
    return json_response({"status": "resumed"})


async def is_paused(request: Request) -> Response:
    return json_response({"is_paused": await service_of(request).engine.is_paused()})


async def reset_prefix_cache(request: Request) -> Response:
    """A swap does not need it: cached prefixes belong to a digest."""
    await adapters.allowing_changes(request).engine.reset_prefix_cache()
    return json_response({"status": "ok"})


async def load_in_place(body: LoadRequest, request: Request, caller: CallerOf) -> Response:
    """As /v1/load_lora_adapter with `load_inplace`."""
    return await adapters.load(body.model_copy(update={"load_inplace": True}), request, caller)


async def liveness(request: Request) -> Response:
    await service_of(request).engine.check_health()
    return json_response({"status": "ok"})
