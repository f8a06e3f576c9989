"""The shapes of the answers about adapters and the server, and of errors."""

from typing import Any, Literal, NotRequired, TypedDict

from manylora.protocol import Task, Tier
from manylora.registry.records import Action, Pointer
from manylora.registry.usage_records import UsageRow


class ErrorDetails(TypedDict):
    message: str
    type: str
    param: str | None
    code: int | Literal["context_length_exceeded"]


class ErrorAnswer(TypedDict):
    """Only Anthropic's routes add `type`."""

    type: NotRequired[Literal["error"]]
    error: ErrorDetails


class ListHead(TypedDict):
    object: Literal["list"]


class ModelEntry(TypedDict):
    """An adapter has the base as its `parent`."""

    id: str
    object: Literal["model"]
    created: int
    owned_by: str
    root: str
    parent: str | None
    max_model_len: int | None
    permission: list[Any]


class ModelsAnswer(ListHead):
    data: list[ModelEntry]


class AdapterEntry(TypedDict):
    """An alias, a refused name and a source's unused name have no `digest`."""

    id: str
    object: Literal["adapter"]
    origin: str | None
    source: str | None
    digest: str | None
    alias: dict[str, float] | None
    rank: int | None
    bytes: int | None
    tier: Tier | None
    targets: list[str]
    pinned: bool
    requests: int
    tokens: int
    warnings: list[str]
    last_error: str | None
    retryable: NotRequired[bool]


class AdaptersAnswer(ListHead):
    base_models: list[str]
    task: Task
    on_demand: bool
    runtime_loading: bool
    device_bytes: int
    device_budget: int
    tenants: bool
    tenant: str | None
    registry: str | None
    data: list[AdapterEntry]


class VersionEntry(TypedDict):
    digest: str
    created_at: float
    author: str | None
    source: str | None
    size: int
    stored: bool
    current: bool


class AdapterAnswer(AdapterEntry):
    author: str | None
    updated_at: float | None
    versions: list[VersionEntry]


class ChangeEntry(TypedDict):
    """`before` and `after` are a digest, an alias's shares by target, or null."""

    id: int
    time: float
    author: str | None
    action: Action
    name: str
    before: Pointer
    after: Pointer


class AuditAnswer(ListHead):
    data: list[ChangeEntry]


class UsageAnswer(ListHead):
    registry: str
    data: list[UsageRow]


class StatusAnswer(TypedDict):
    status: str


class PausedAnswer(TypedDict):
    is_paused: bool


class VersionAnswer(TypedDict):
    version: str
    manylora_version: str


class ServerAnswer(TypedDict):
    vllm_config: dict[str, Any]
    replicas: int
