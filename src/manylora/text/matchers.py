"""Follows each sequence's grammar and thinking budget token by token, and gives its masks."""

import functools
import itertools
import math
import sys
import threading
import weakref
from collections import OrderedDict, deque
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from manylora.errors import RequestError
from manylora.protocol import Grammar
from manylora.text.grammar import brief
from manylora.text.parser_process import Advance, ParserError, ParserProcess, ParserState
from manylora.text.thinking import Thinking

_KEPT_TOKENIZERS = 8
_KEPT_GRAMMARS = 16
_QUICK_COPY_SECONDS = 1e-4
"""A grammar whose parser is copied this quickly is started within a step."""
_PARAM = "structured_outputs"
_DEAD_END = "it allows none of the tokens left to it"


class _Ends:
    """Corrections to llguidance's masks, which know neither a request's stop tokens nor the model's
    vocabulary.
    """

    def __init__(self, end_token: int, vocab_size: int, stop_token_ids: frozenset[int]) -> None:
        size = max(vocab_size, end_token + 1)
        self.valid = _bitmask(slice(vocab_size), size)
        stops = _bitmask([stop for stop in stop_token_ids if stop < vocab_size], size)
        text = _bitmask(slice(min(end_token, vocab_size)), size) & ~stops
        self._columns = np.flatnonzero(~text)  # a few words of thousands
        self._text = text[self._columns]
        self._stops = stops[self._columns]

    def correct(self, masks: np.ndarray, rows: list[int], may_end: list[bool]) -> None:
        places = np.array(rows)[:, None], self._columns
        masks[places] = masks[places] & self._text | np.outer(may_end, self._stops)


@dataclass(eq=False)
class _Template:
    """A compiled grammar, of which each sequence gets a copy."""

    process: ParserProcess
    number: int
    copy_seconds: float = math.inf


@dataclass(eq=False)
class _Parser:
    """A sequence's copy. It hears of accepted tokens only when its next mask is wanted."""

    template: _Template
    number: int
    unsent: list[int] = field(default_factory=list)
    states: deque[ParserState] = field(default_factory=deque)
    """What held at each of its last masks that no token has been accepted under."""

    def advance(self, draft: list[int]) -> Advance:
        """Return the message that tells it of the tokens since the last one."""
        tokens = self.unsent
        self.unsent = []
        return Advance(self.number, self.template.number, tokens, draft)


class Matcher:
    """One sequence's place in its grammar, in its thinking budget, or in both."""

    def __init__(self, parser: _Parser | None, thinking: Thinking | None, ends: _Ends) -> None:
        self._parser = parser
        self._thinking = thinking
        self._ends = ends
        self.words = len(ends.valid)
        """The length of its mask, in int32."""

    @property
    def needs_mask(self) -> bool:
        return self._parser is not None or self._forced_token is not None

    @property
    def num_free_tokens(self) -> int:
        """How many of the next tokens are sure not to be forced by the thinking budget."""
        return self._thinking.num_free_tokens if self._thinking else sys.maxsize

    @property
    def _forced_token(self) -> int | None:
        return self._thinking.forced_token if self._thinking else None

    def accept(self, token: int) -> None:
        """Advance by a token, or raise if the mask that it was drawn under was a dead end."""
        if self._thinking:
            self._thinking.accept(token)
        if self._parser is None:
            return
        states = self._parser.states
        error = states.popleft().error if states else ""
        if error:
            cause = brief(error).partition("\n")[0]
            raise RequestError(f"The structured output cannot continue: {cause}", _PARAM)
        self._parser.unsent.append(token)


def fill_masks(
    matchers: Sequence[Matcher], masks: np.ndarray, drafts: Sequence[list[int]] = ()
) -> None:
    """Set the bit of each token that may come next, in a row for each matcher and each draft token.

    They must have the same number of words. Some bit of a row is always set, and `accept` then
    reports a dead end.
    """
    drafts = drafts or [[]] * len(matchers)
    bounds = [0, *itertools.accumulate(1 + len(draft) for draft in drafts)]
    for process, indices in _by_process(matchers).items():
        rows = [row for index in indices for row in range(bounds[index], bounds[index + 1])]
        own = [(matchers[index], drafts[index]) for index in indices]
        if len(rows) == len(masks):  # the usual case, which needs no copy
            _fill_from_grammars(process, own, masks)
        else:
            own_masks = masks[rows]
            _fill_from_grammars(process, own, own_masks)
            masks[rows] = own_masks
    for matcher, (first, stop) in zip(matchers, itertools.pairwise(bounds), strict=True):
        if matcher._parser is None:
            masks[first:stop] = matcher._ends.valid
        forced = matcher._forced_token
        if forced is not None:
            _keep_only(forced, masks[first].view(np.uint8))


def follow_grammars(
    matchers: list[Matcher], guesses: list[list[int]], most: int
) -> list[tuple[list[int], frozenset[int]]]:
    """Return for each matcher a draft that its grammar allows, and the indices that it forces."""
    followed: dict[int, tuple[list[int], frozenset[int]]] = {}
    for process, indices in _by_process(matchers).items():
        advances = [_parser_of(matchers[index]).advance(guesses[index]) for index in indices]
        followed.update(zip(indices, process.follow(advances, most), strict=True))
    return [followed[index] for index in range(len(matchers))]


def _parser_of(matcher: Matcher) -> _Parser:
    assert matcher._parser
    return matcher._parser


def _by_process(matchers: Sequence[Matcher]) -> dict[ParserProcess, list[int]]:
    """Return the indices of the matchers that have a grammar."""
    indices: dict[ParserProcess, list[int]] = {}
    for index, matcher in enumerate(matchers):
        if matcher._parser:
            indices.setdefault(matcher._parser.template.process, []).append(index)
    return indices


def _fill_from_grammars(
    process: ParserProcess, drafted: list[tuple[Matcher, list[int]]], masks: np.ndarray
) -> None:
    advances = [_parser_of(matcher).advance(draft) for matcher, draft in drafted]
    states = process.advance(advances, masks)
    owners = [matcher for matcher, draft in drafted for _ in range(1 + len(draft))]

    alike: dict[_Ends, list[int]] = {}
    for row, matcher in enumerate(owners):
        alike.setdefault(matcher._ends, []).append(row)
        _parser_of(matcher).states.clear()
    for ends, rows in alike.items():
        ends.correct(masks, rows, [states[row].is_accepting for row in rows])

    has_any = np.any(masks.view(bool), 1)  # among booleans, it stops at the first
    for row, matcher in enumerate(owners):
        state = states[row]
        if not state.error and not has_any[row]:
            state = ParserState(False, _DEAD_END)
        if state.error:
            masks[row] = matcher._ends.valid
        _parser_of(matcher).states.append(state)


def _keep_only(token: int, mask: np.ndarray) -> None:
    """A token that the grammar rules out, as within a character, waits for a later step."""
    byte, bit = divmod(token, 8)
    if mask[byte] & (1 << bit):
        mask[:] = 0
        mask[byte] = 1 << bit


class Matchers:
    """Starts matchers, from any thread. It keeps recent grammars and tokenizers ready."""

    def __init__(self) -> None:
        self._numbers = itertools.count()
        self._lock = threading.Lock()
        self._processes: OrderedDict[tuple[str, int], ParserProcess] = OrderedDict()
        self._all_processes: weakref.WeakSet[ParserProcess] = weakref.WeakSet()
        """Also those that only running sequences still hold."""
        self._templates: OrderedDict[tuple[str, str, int], _Template] = OrderedDict()
        self._ends = functools.lru_cache(_KEPT_GRAMMARS)(_Ends)

    def starts_at_once(self, grammar: Grammar, vocab_size: int) -> bool:
        template = self._templates.get((grammar.source, grammar.tokenizer, vocab_size))
        if template is None or not template.process.is_alive:
            return False
        return template.copy_seconds < _QUICK_COPY_SECONDS

    def start(
        self,
        grammar: Grammar,
        vocab_size: int,
        stop_token_ids: frozenset[int],
        generated: Sequence[int] = (),
    ) -> Matcher:
        """Return a matcher that has followed the tokens which a lost replica has `generated`."""
        template = self._template(grammar, vocab_size)
        process = template.process
        try:
            table = process.token_table()
        except ParserError as error:
            message = f"Structured output cannot use this tokenizer: {brief(error)}"
            raise RequestError(message, _PARAM) from None

        parser = None
        if grammar.source:
            parser = self._copy(template, grammar.source, generated)
        else:
            template.copy_seconds = 0.0
        thinking = None
        if grammar.thinking:
            thinking = Thinking(grammar.thinking, table.decode)
            for token in generated:
                thinking.accept(token)
        return Matcher(parser, thinking, self._ends(table.end_token, vocab_size, stop_token_ids))

    def close(self) -> None:
        with self._lock:
            for process in self._all_processes:
                process.close()

    def _copy(self, template: _Template, source: str, tokens: Sequence[int]) -> _Parser:
        parser = _Parser(template, next(self._numbers))
        template.process.free_with(parser, parser.number)
        if template.copy_seconds < _QUICK_COPY_SECONDS and not tokens:
            return parser  # it is copied with its first mask
        try:
            seconds = template.process.prepare(template.number, source, parser.number, list(tokens))
        except ParserError as error:
            message = f"The structured output cannot be used: {brief(error)}"
            raise RequestError(message, _PARAM) from None
        template.copy_seconds = min(template.copy_seconds, seconds)
        return parser

    def _template(self, grammar: Grammar, vocab_size: int) -> _Template:
        key = (grammar.source, grammar.tokenizer, vocab_size)
        with self._lock:
            template = self._templates.pop(key, None)
            if template is None or not template.process.is_alive:
                process = self._process(grammar.tokenizer, vocab_size)
                template = _Template(process, next(self._numbers))
                process.free_with(template, template.number)
            self._templates[key] = template
            if len(self._templates) > _KEPT_GRAMMARS:
                self._templates.popitem(last=False)
        return template

    def _process(self, folder: str, vocab_size: int) -> ParserProcess:
        process = self._processes.pop((folder, vocab_size), None)
        if process is None or not process.is_alive:
            process = ParserProcess(folder, vocab_size)
            self._all_processes.add(process)
        self._processes[folder, vocab_size] = process
        if len(self._processes) > _KEPT_TOKENIZERS:
            self._processes.popitem(last=False)
        return process


def _bitmask(token_ids: list[int] | slice, vocab_size: int) -> np.ndarray:
    bits = np.zeros(-(-vocab_size // 32) * 32, bool)
    bits[token_ids] = True
    return np.packbits(bits, bitorder="little").view(np.int32)
