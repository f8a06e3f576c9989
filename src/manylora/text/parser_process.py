"""Runs llguidance's parsers for one tokenizer, as `python -m manylora.text.parser_process FD`.

llguidance indexes a vocabulary without letting other threads run, which takes most of a second. In
the engine's process that would stop every stream.
"""

import contextlib
import json
import mmap
import os
import subprocess
import sys
import tempfile
import threading
import time
import weakref
from collections import deque
from multiprocessing.connection import Connection, Pipe
from multiprocessing.reduction import recv_handle, send_handle
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from manylora.concurrency.processes import start_module

# llguidance's defaults stop in mid-answer at 2,000 alternatives. These fit any list within the
# limits on a grammar.
_PARSER_LIMITS: Any = {
    "max_items_in_row": 100_000,
    "step_max_items": 2_000_000,
    "step_lexer_fuel": 2_000_000,
}
_MASK_THREADS = 4
_MASK_BYTES = 2**31
"""More than any step needs, at a bit for each logit. Only written pages take memory."""
_SEPARATORS = ('": "', '": ', '", "', '"}', ', "', '{"', ' "', "}")
"""What JSON usually has around keys and values. A grammar also allows other spacing."""


class ParserError(Exception):
    """The tokenizer or a grammar cannot be used, or the process has ended."""


class TokenTable(NamedTuple):
    """The bytes of every token, back to back."""

    data: bytes
    offsets: np.ndarray
    end_token: int
    """llguidance's own end token, which is never sampled: each request has its own stop tokens."""

    def decode(self, tokens: list[int]) -> bytes:
        offsets = self.offsets
        return b"".join(self.data[offsets[token] : offsets[token + 1]] for token in tokens)


class Advance(NamedTuple):
    """Feeds tokens to a parser. One that does not exist yet starts as a copy of `template`."""

    parser: int
    template: int
    tokens: list[int]
    draft: list[int]
    """Tokens that may follow, which the parser does not take."""


class _Follow(NamedTuple):
    advances: list[Advance]
    most: int


class ParserState(NamedTuple):
    is_accepting: bool
    error: str


class _Prepare(NamedTuple):
    template: int
    source: str
    parser: int
    tokens: list[int]


def _new_mask_file() -> IO[bytes]:
    """Return a file for both ends to map. A step's masks are megabytes, too many for a socket."""
    if hasattr(os, "memfd_create"):  # it needs no room on a disk
        return open(os.memfd_create("masks"), "r+b")
    return tempfile.TemporaryFile()


def _map_masks(file: IO[bytes]) -> np.ndarray:
    return np.frombuffer(mmap.mmap(file.fileno(), _MASK_BYTES), np.int32)


class ParserProcess:
    """The engine's end. Parsers and templates are numbers that the caller chooses."""

    def __init__(self, folder: str, vocab_size: int) -> None:
        with _new_mask_file() as file:
            try:
                file.truncate(_MASK_BYTES)
                self._masks = _map_masks(file)
            except OSError as error:
                cure = "Raise the server's `ulimit -f` and `ulimit -v`"
                raise ParserError(f"its masks need a 2 GiB mapping ({error}). {cure}") from None
            self._process, self._connection = start_module(__name__)
            with contextlib.suppress(OSError):  # if it has ended, `token_table` reports that
                self._connection.send((folder, vocab_size))
                send_handle(self._connection, file.fileno(), self._process.pid)
        self._lock = threading.Lock()
        self._table: TokenTable | str | None = None
        self._freed: deque[int] = deque()
        self.close = weakref.finalize(self, _stop, self._process, self._connection)

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def token_table(self) -> TokenTable:
        """Wait until the vocabulary has been indexed. Call this before any other method."""
        with self._lock:
            if self._table is None:
                self._table = self._next_reply()
        if not isinstance(self._table, TokenTable):
            raise ParserError(self._table)
        return self._table

    def prepare(self, template: int, source: str, parser: int, tokens: list[int]) -> float:
        """Compile a template if it is new, copy it to a parser, and feed that the tokens.

        Returns the seconds to copy. The reply comes over a connection of its own, so that masks do
        not wait for it.
        """
        ours, theirs = Pipe()
        with ours:
            with theirs, self._lock:
                self._send(_Prepare(template, source, parser, tokens), theirs)
            reply = _receive(ours)
        if reply is _ENDED:
            self.follow([], 0)  # this reaps the process, unless only one of its threads has failed
        if isinstance(reply, str):
            raise ParserError(reply)
        return reply

    def advance(self, advances: list[Advance], masks: np.ndarray) -> list[ParserState]:
        """Advance each parser, and write the masks of its next token and after each draft token.

        Returns the state at each row of `masks`.
        """
        with self._lock:
            self._send([tuple(each) for each in advances])
            reply = self._next_reply()
            if isinstance(reply, str):
                return [ParserState(False, reply)] * len(masks)
            masks[:] = self._masks[: masks.size].reshape(masks.shape)
        return [ParserState(*state) for state in reply]

    def follow(self, advances: list[Advance], most: int) -> list[tuple[list[int], frozenset[int]]]:
        """Advance each parser. Return a draft that it allows, and the indices that it forces."""
        with self._lock:
            self._send(_Follow(advances, most))
            reply = self._next_reply()
        if isinstance(reply, str):  # the next mask reports it
            return [([], frozenset())] * len(advances)
        return reply

    def free_with(self, owner: object, number: int) -> None:
        """Drop a parser or a template once its owner has been collected."""
        weakref.finalize(owner, self._freed.append, number)

    def _next_reply(self) -> Any:
        reply = _receive(self._connection)
        if reply is _ENDED:
            self._reap()
        return reply

    def _reap(self) -> None:
        """A dying process closes its connection before it exits, and a retry must not find it."""
        self._process.kill()
        self._process.wait()

    def _send(
        self, message: _Prepare | _Follow | list[tuple], reply_to: Connection | None = None
    ) -> None:
        freed = [self._freed.popleft() for _ in range(len(self._freed))]
        try:
            self._connection.send((message, freed))
            if reply_to:
                send_handle(self._connection, reply_to.fileno(), self._process.pid)
        except OSError:
            pass  # the process has ended, which the wait for its reply reports


_ENDED = "its parser's process has ended, perhaps for lack of memory. Retry"


def _receive(connection: Connection) -> Any:
    """Return the next reply. A string is an error."""
    try:
        return connection.recv()
    except (EOFError, OSError):
        return _ENDED


def _stop(process: subprocess.Popen[bytes], connection: Connection) -> None:
    process.kill()
    process.wait()
    connection.close()


class _Parsers:
    """The process's end."""

    def __init__(self, folder: str, vocab_size: int, masks: np.ndarray) -> None:
        from llguidance import LLExecutor, LLTokenizer

        spec = json.loads(Path(folder, "tokenizer.json").read_bytes())
        added_ends = [token["id"] + 1 for token in spec["added_tokens"]]
        end = max([len(spec["model"]["vocab"]), *added_ends])
        switches = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
        end_token = {"id": end, "content": "<|end of grammar|>", "special": True, **switches}
        spec["added_tokens"].append(end_token)
        size = max(vocab_size, end + 1)
        self._tokenizer = LLTokenizer(json.dumps(spec), n_vocab=size, eos_token=end)
        self._separators = [self._tokenizer.tokenize_str(text) for text in _SEPARATORS]
        self._executor = LLExecutor(min(_MASK_THREADS, os.cpu_count() or 1))
        self._masks = masks
        self._parsers: dict[int, Any] = {}
        self._copying = threading.Lock()

    def token_table(self) -> TokenTable:
        tokenizer = self._tokenizer
        tokens = [tokenizer.decode_bytes([token]) for token in range(tokenizer.vocab_size)]
        offsets = np.cumsum([0, *map(len, tokens)])
        return TokenTable(b"".join(tokens), offsets, tokenizer.eos_token)

    def serve(self, connection: Connection) -> None:
        while True:
            message, freed = connection.recv()
            for number in freed:
                self._parsers.pop(number, None)
            if isinstance(message, _Prepare):
                reply_to = Connection(recv_handle(connection))
                threading.Thread(target=self._prepare, args=[message, reply_to]).start()
            elif isinstance(message, _Follow):
                connection.send([self._follow(each, message.most) for each in message.advances])
            else:
                connection.send(self._advance(message))

    def _prepare(self, message: _Prepare, reply_to: Connection) -> None:
        from llguidance import LLMatcher, LLParserLimits

        with reply_to:
            if message.template not in self._parsers:
                limits = LLParserLimits(**_PARSER_LIMITS)
                template = LLMatcher(self._tokenizer, message.source, log_level=0, limits=limits)
                if template.is_error():
                    reply_to.send(template.get_error())
                    return
                template.compute_bitmask()  # the costliest, which each copy then has ready
                self._parsers[message.template] = template
            started = time.thread_time()
            self._copy(message.template, message.parser)
            seconds = time.thread_time() - started
            parser = self._parsers[message.parser]
            for token in message.tokens:  # singly, so that masks get their turns
                parser.consume_token(token)
            reply_to.send(parser.get_error() or seconds)

    def _copy(self, template: int, parser: int) -> None:
        with self._copying:
            self._parsers[parser] = self._parsers[template].deep_copy()

    def _fed(self, number: int, template: int, tokens: list[int]) -> Any:
        if number not in self._parsers:
            self._copy(template, number)
        parser = self._parsers[number]
        for token in tokens:
            parser.consume_token(token)
        return parser

    def _follow(self, advance: Advance, most: int) -> tuple[list[int], frozenset[int]]:
        """Take what the grammar forces, and else what it allows of the guess, or a separator."""
        parser = self._fed(advance.parser, advance.template, advance.tokens).deep_copy()
        guess = advance.draft
        draft: list[int] = []
        forced: set[int] = set()
        has_separator = False
        while len(draft) < most and not parser.is_stopped():
            tokens = parser.compute_ff_tokens()
            if tokens:
                forced.update(range(len(draft), len(draft) + len(tokens)))
                has_separator = False
            elif guess and parser.validate_tokens(guess[:1]):
                tokens = guess[:1]
            elif not has_separator:
                tokens = self._separator(parser)
                has_separator = True
                forced.update(range(len(draft) + 1, len(draft) + len(tokens)))  # as good as forced
            if not tokens or parser.try_consume_tokens(tokens) < len(tokens):
                break
            draft += tokens
            guess = guess[len(tokens) :] if guess[: len(tokens)] == tokens else []
        return draft[:most], frozenset(forced)

    def _separator(self, parser: Any) -> list[int]:
        for tokens in self._separators:
            if parser.validate_tokens(tokens) == len(tokens):
                return tokens
        return []

    def _advance(self, advances: list[tuple]) -> list[tuple[bool, str]]:
        from llguidance.numpy import fill_next_token_bitmask_par, get_bitmask_shape

        parsers = []
        for number, template, tokens, draft in advances:
            parser = self._fed(number, template, tokens)
            parsers.append(parser)
            for token in draft:
                # Copies, since not every grammar can roll back. Past a token that the grammar
                # rules out, no mask is used.
                parser = parser.deep_copy()
                parser.try_consume_tokens([token])
                parsers.append(parser)
        count, words = get_bitmask_shape(len(parsers), self._tokenizer.vocab_size)
        masks = self._masks[: count * words].reshape(count, words)
        rows = [(parser, row) for row, parser in enumerate(parsers)]
        fill_next_token_bitmask_par(self._executor, rows, masks)
        return [(parser.is_accepting(), parser.get_error()) for parser in parsers]


def main() -> None:
    connection = Connection(int(sys.argv[1]))
    sys.setswitchinterval(1e-4)  # a thread that compiles must not keep masks waiting
    try:
        folder, vocab_size = connection.recv()
        with open(recv_handle(connection), "r+b") as file:
            masks = _map_masks(file)
        try:
            parsers = _Parsers(folder, vocab_size, masks)
        except (OSError, ValueError) as error:
            connection.send(str(error))
            return
        connection.send(parsers.token_table())
        parsers.serve(connection)
    except (EOFError, OSError):
        os._exit(0)  # the engine has gone, so no thread's work is wanted


if __name__ == "__main__":
    # Through the module's own name, so that both ends pickle the same classes.
    from manylora.text import parser_process

    parser_process.main()
