"""Compiles requests' grammars off the engine's thread, so that no step waits for one."""

from collections.abc import Callable
from concurrent.futures import Future
from functools import partial

from manylora.concurrency.fair_executor import FairExecutor
from manylora.engine.inbox import Inbox
from manylora.errors import ManyloraError, RequestError
from manylora.protocol import Request, Sampling
from manylora.scheduler.sequence import TokenConstraint
from manylora.text.matchers import Matchers


class GrammarCompiler:
    """Holds each request that has a grammar until its matcher is ready.

    It then calls `on_ready` or `on_error`, on the engine's thread.
    """

    def __init__(
        self,
        inbox: Inbox,
        base_vocab_size: int,
        on_ready: Callable[[Request, TokenConstraint], None],
        on_error: Callable[[Request, ManyloraError], None],
    ) -> None:
        self._inbox = inbox
        self._base_vocab_size = base_vocab_size
        self._on_ready = on_ready
        self._on_error = on_error
        self._matchers = Matchers()
        self._executor = FairExecutor("manylora-grammars", threads=4, each=1)
        self._compiling: dict[str, tuple[Request, Future[TokenConstraint]]] = {}

    def add(self, request: Request) -> None:
        """Take a request. If its grammar was compiled lately, it is ready at once."""
        params = request.params
        assert isinstance(params, Sampling) and params.grammar
        vocab_size = self._vocab_size(request)
        if not request.generated and self._matchers.starts_at_once(params.grammar, vocab_size):
            matcher = self._matchers.start(params.grammar, vocab_size, params.stop_token_ids)
            self._on_ready(request, matcher)
            return
        future = self._executor.submit(
            _owner(request), _start_matcher, self._matchers, request, vocab_size
        )
        self._compiling[request.id] = (request, future)
        self._inbox.when_done(future, partial(self._on_compiled, request))

    def abort(self, request_id: str) -> Request | None:
        """Drop a request, and return it if it was waiting here."""
        if request_id not in self._compiling:
            return None
        request, future = self._compiling.pop(request_id)
        future.cancel()
        return request

    def close(self) -> None:
        for _, future in self._compiling.values():
            future.cancel()
        self._matchers.close()

    def _vocab_size(self, request: Request) -> int:
        return request.adapter.vocab_size if request.adapter else self._base_vocab_size

    def _on_compiled(self, request: Request, future: Future[TokenConstraint]) -> None:
        _, current = self._compiling.get(request.id, (None, None))
        if current is not future:
            return  # it was aborted, and its id may be another request's by now
        del self._compiling[request.id]
        error = future.exception()
        if error:
            self._on_error(request, RequestError(f"The output format cannot be enforced: {error}"))
        else:
            self._on_ready(request, future.result())


def _owner(request: Request) -> str | None:
    digest = request.adapter.ref.digest if request.adapter else None
    return request.tenant or request.fairness_id or digest


def _start_matcher(matchers: Matchers, request: Request, vocab_size: int) -> TokenConstraint:
    """Compile the request's grammar, and replay the tokens that a lost replica generated."""
    params = request.params
    assert isinstance(params, Sampling) and params.grammar
    num_prompt_tokens = len(request.token_ids) - request.generated
    generated = request.token_ids[num_prompt_tokens:]
    return matchers.start(params.grammar, vocab_size, params.stop_token_ids, generated)
