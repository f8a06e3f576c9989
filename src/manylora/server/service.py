"""What the routes share."""

import uuid
from dataclasses import dataclass, field
from typing import Annotated

from fastapi import Depends, Request

from manylora.api.async_llm import AsyncLLM
from manylora.errors import OverloadedError
from manylora.http.access import caller_in
from manylora.registry.usage import UsageLog
from manylora.server.metrics.engine import Metrics
from manylora.tenancy.caller import Caller

RESERVED_SEQUENCES = 4096
"""A tenant may have this many even while others fill the queue."""


@dataclass(frozen=True, kw_only=True)
class Service:
    engine: AsyncLLM
    metrics: Metrics
    usage: UsageLog = field(default_factory=UsageLog)
    unlisted_base_name: str | None = None
    """The base's path, where tenants are shown another name for it. Requests may still give it."""
    allow_runtime_lora: bool = False
    trust_request_chat_template: bool = False
    return_tokens_as_token_ids: bool = False
    tool_format: str | None = None
    """None: read it from each model's chat template."""
    max_pending_sequences: int = 65_536
    """The guard counts requests, but one request can hold thousands of sequences."""

    @property
    def base_names(self) -> list[str]:
        return list(self.engine.args.served_model_name or ())

    def check_room(self, caller: Caller, sequences: int) -> None:
        if self.engine.unfinished + sequences <= self.max_pending_sequences:
            return
        tenant = caller.tenant
        if not tenant or self.engine.unfinished_of(tenant) + sequences > RESERVED_SEQUENCES:
            raise OverloadedError(
                f"The queue holds at most {self.max_pending_sequences} sequences, and is full. "
                "Retry."
            )


def service_of(request: Request) -> Service:
    return request.app.state.service


async def _caller_of(request: Request) -> Caller:
    return caller_in(request.scope)


CallerOf = Annotated[Caller, Depends(_caller_of)]
"""The type of the parameter in which a route gets its caller."""


def answer_id(prefix: str, request: Request, given: str) -> str:
    return f"{prefix}-{request.headers.get('x-request-id') or given or uuid.uuid4().hex}"
