"""Typed errors. Each message names the cause and the cure, and each error survives pickling."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Self


@dataclass(frozen=True)
class Name:
    """An adapter's name in a message, for the readers who may see that adapter."""

    text: str
    given_by: str | None = None
    """The tenant that typed the name, and so may read it back."""

    def __str__(self) -> str:
        return repr(self.text)


class Place:
    """A path, a bucket or a repository in a message, which only an operator may read."""

    def __init__(self, place: object) -> None:
        self._text = str(place)

    def __str__(self) -> str:
        return self._text


@dataclass(frozen=True)
class Detail:
    """A part of a message that only an operator gets, such as an address or a library's words."""

    text: str

    def __str__(self) -> str:
        return self.text


TextPart = str | Name | Place | Detail


class ErrorText(str):
    """Text that keeps its names and places as fields, so that it can be worded for each reader.

    As a string it is the whole text. Formatting it into another string loses the fields, so make
    it a part of another `ErrorText` instead.
    """

    parts: tuple[TextPart, ...]

    def __new__(cls, *parts: TextPart) -> Self:
        message = super().__new__(cls, "".join(map(str, parts)))
        message.parts = parts
        return message

    def __getnewargs__(self) -> tuple[Any, ...]:
        return self.parts

    @classmethod
    def joined(cls, separator: str, items: Iterable[TextPart]) -> Self:
        parts: list[TextPart] = []
        for item in items:
            parts += [separator, item]
        return cls(*parts[1:])


class ManyloraError(Exception):
    """The root of every error that manylora raises on purpose.

    If its text has a path, or a name that the caller did not give, that text is a `ErrorText`.
    """

    @property
    def message(self) -> str:
        """The text with its fields, which `str(error)` loses."""
        return self.args[0]


class ConfigError(ManyloraError, ValueError):
    """A setting or a base model that the engine cannot start with."""


class NoRoomError(ConfigError):
    """The device has too little memory."""


class NoRoomForTowerError(NoRoomError):
    """A tower that nobody asked for does not fit."""


class DraftHeadError(ConfigError):
    """The checkpoint's own draft head cannot be loaded."""


class SourceError(ManyloraError):
    """A folder, Hub repository or bucket that cannot be read."""


class UnavailableError(SourceError):
    """An outage, a rate limit or a full disk.

    The same request may succeed later, or on another replica.
    """


class UnauthorizedError(ManyloraError):
    """A missing or wrong API key."""


class ForbiddenError(ManyloraError):
    """Something that the caller's tenant is not allowed to do."""


class QuotaError(ForbiddenError):
    """A change that would give a tenant more adapters or stored bytes than it may have."""


class RateLimitError(ManyloraError):
    """A tenant has used its requests or tokens for the minute."""

    def __init__(self, message: str, retry_seconds: int = 1) -> None:
        super().__init__(message)
        self.retry_seconds = retry_seconds


class GoneError(ManyloraError):
    """A version whose weights are nowhere any more."""


class NotFoundError(ManyloraError, LookupError):
    """A model name, adapter name or path that does not exist."""


class RequestError(ManyloraError, ValueError):
    """A request that cannot be served as written. `param` names the field at fault."""

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.param = param


class ContextLengthError(RequestError):
    """A prompt that does not fit in the model's context."""


class AdapterError(ManyloraError, ValueError):
    """An adapter that cannot give the output it was trained to give, with every problem found."""

    def __init__(self, message: str, problems: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.problems = tuple(problems)

    @property
    def message(self) -> ErrorText:
        return ErrorText.joined("\n  - ", [self.args[0], *self.problems])

    def __str__(self) -> str:
        return str(self.message)


class FilesGoneError(AdapterError, UnavailableError):
    """An evicted adapter whose files have vanished or changed.

    Another replica may still hold it.
    """


class NumericalError(ManyloraError, ArithmeticError):
    """A request whose activations overflowed. Other requests are unaffected."""


class OverloadedError(ManyloraError):
    """The queue is full; the same request may succeed later."""


class EngineDeadError(ManyloraError, RuntimeError):
    """The engine has stopped. The message holds the cause."""
