"""What the routes share."""

import uuid
from dataclasses import dataclass

from fastapi import Request

from manylora.api.async_llm import AsyncLLM
from manylora.errors import OverloadedError
from manylora.server.metrics.engine import Metrics
from manylora.tenancy.caller import current_caller

RESERVED_SEQUENCES = 4096
"""A tenant may have this many even while others fill the queue."""


@dataclass(frozen=True, kw_only=True)
class Service:
    engine: AsyncLLM
    metrics: Metrics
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

    def check_room(self, sequences: int) -> None:
        if self.engine.unfinished + sequences <= self.max_pending_sequences:
            return
        tenant = current_caller().tenant
        if not tenant or self.engine.unfinished_of(tenant) + sequences > RESERVED_SEQUENCES:
            raise OverloadedError(
                f"The queue holds at most {self.max_pending_sequences} sequences, and is full. "
                "Retry."
            )


def service_of(request: Request) -> Service:
    return request.app.state.service


def answer_id(prefix: str, request: Request, given: str) -> str:
    return f"{prefix}-{request.headers.get('x-request-id') or given or uuid.uuid4().hex}"
