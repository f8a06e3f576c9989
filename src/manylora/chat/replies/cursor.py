"""A place in text that is still arriving.

Its methods are generators, which pause until they have enough.
"""

import re
from collections.abc import Callable, Generator
from typing import TypeVar

T = TypeVar("T")
Reading = Generator[None, None, T]
Write = Callable[[str], object]

_SPACE = re.compile(r"\s*")


class CutOff(Exception):
    """The text has ended, and more was needed."""


class Malformed(Exception):
    """The text is not what was expected, or could be read in more than one way."""


class Cursor:
    def __init__(self, text: str) -> None:
        self.text = text
        self.at = 0
        self.ended = False
        self.is_cut = False
        """A limit ended the text, so the model may have had more to say."""

    def wait(self) -> Reading[None]:
        if self.ended:
            raise CutOff
        yield

    def advance(self, pattern: re.Pattern[str]) -> str:
        """Take what the pattern matches of the text so far. It must be able to match nothing."""
        match = pattern.match(self.text, self.at)
        assert match
        self.at = match.end()
        return match[0]

    def run(self, pattern: re.Pattern[str]) -> Reading[str]:
        """Take a whole run of one class of characters."""
        found = self.advance(pattern)
        while self.at == len(self.text):
            yield from self.wait()
            found += self.advance(pattern)
        return found

    def copy(self, pattern: re.Pattern[str], write: Write) -> Reading[None]:
        """Write a whole run of one class of characters as it comes."""
        write(self.advance(pattern))
        while self.at == len(self.text):
            yield from self.wait()
            write(self.advance(pattern))

    def character(self) -> Reading[str]:
        while self.at == len(self.text):
            yield from self.wait()
        self.at += 1
        return self.text[self.at - 1]

    def is_at_end(self) -> Reading[bool]:
        """Whether the text ends with nothing more but white space. Nothing is taken."""
        place = self.at
        try:
            yield from self.peek()
        except CutOff:
            return True
        finally:
            self.at = place
        return False

    def sees(self, *literals: str, after_space: bool = True) -> Reading[bool]:
        """Whether one of the literals comes next. Nothing is taken."""
        place = self.at
        try:
            for literal in literals:
                if (yield from self.take(literal, after_space)):
                    return True
        finally:
            self.at = place
        return False

    def expect(self, literal: str) -> Reading[None]:
        if not (yield from self.take(literal)):
            raise Malformed

    def peek(self) -> Reading[str]:
        """The next character that is not white space."""
        yield from self.run(_SPACE)
        return self.text[self.at]

    def take(self, literal: str, after_space: bool = True) -> Reading[bool]:
        """Take the literal if it comes next."""
        if after_space:
            yield from self.peek()
        while not self.text.startswith(literal, self.at):
            if not literal.startswith(self.text[self.at : self.at + len(literal)]):
                return False
            yield from self.wait()
        self.at += len(literal)
        return True

    def until(self, markers: tuple[str, ...], write: Write) -> Reading[None]:
        """Write the text before the first marker as it comes, and take the marker."""
        longest = max(map(len, markers))
        while True:
            starts = [(self.text.find(marker, self.at), marker) for marker in markers]
            found = [(start, marker) for start, marker in starts if start >= 0]
            if found:
                start, marker = min(found)
                write(self.text[self.at : start])
                self.at = start + len(marker)
                return
            safe = max(self.at, len(self.text) - longest + 1)
            while not any(marker.startswith(self.text[safe:]) for marker in markers):
                safe += 1
            write(self.text[self.at : safe])
            self.at = safe
            yield from self.wait()

    def before(self, *markers: str) -> Reading[str]:
        parts: list[str] = []
        yield from self.until(markers, parts.append)
        return "".join(parts)
