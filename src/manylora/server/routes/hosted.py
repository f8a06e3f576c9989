"""Tools that an API's own servers would run, such as a web search. This server runs none."""

import functools
import logging

from manylora.errors import RequestError

logger = logging.getLogger(__name__)

_HOSTED = (
    *("web_search", "web_fetch", "file_search", "tool_search", "image_generation"),
    *("code_interpreter", "code_execution", "mcp", "advisor"),
)
"""How their types begin. Many end in a date."""


def leave_out(kind: str) -> None:
    """Pass over a hosted tool that is merely offered, and refuse any other that has no schema."""
    family = _family(kind)
    if family is None:
        raise RequestError(
            f"The tool {kind[:50]!r} is not supported: it has no schema to show the model. Give "
            "it as a function.",
            "tools",
        )
    _log_once(family)


def is_hosted(kind: str) -> bool:
    return _family(kind) is not None


def cannot_force(kind: str) -> RequestError:
    return RequestError(
        f"tool_choice forces the hosted tool {kind[:50]!r}, but the server runs no tools. "
        "Give it as a function, and run it in the client.",
        "tool_choice",
    )


def _family(kind: str) -> str | None:
    return next((family for family in _HOSTED if kind.startswith(family)), None)


@functools.cache
def _log_once(family: str) -> None:
    logger.warning("Requests offer the hosted tool %s, which is left out of their prompts.", family)
