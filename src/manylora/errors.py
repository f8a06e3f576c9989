"""Typed errors. Each message names the cause and the cure, and each error survives pickling."""

from collections.abc import Sequence


class ManyloraError(Exception):
    """The root of every error that manylora raises on purpose."""


class ConfigError(ManyloraError, ValueError):
    """A setting or a base model that the engine cannot start with."""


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

    def __str__(self) -> str:
        return "\n  - ".join([self.args[0], *self.problems])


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
