"""An argument parser that names the flag which a misspelt one may have meant."""

import argparse
import difflib
from collections.abc import Iterator
from typing import NoReturn

_UNKNOWN = "unrecognized arguments: "
_LEAST_LIKENESS = 0.7


class SuggestingParser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        """Leaves out the usage, which may be longer than a screen."""
        lines = [f"{self.prog}: error: {message}"]
        if message.startswith(_UNKNOWN):
            lines += self._suggestions(message.removeprefix(_UNKNOWN).split())
        lines.append(f"See `{self.prog} --help`.")
        self.exit(2, "\n".join(lines) + "\n")

    def _suggestions(self, words: list[str]) -> Iterator[str]:
        # Without the leading dashes, which would make any two flags look alike.
        flags = {flag.lstrip("-"): flag for flag in _flags_of(self) if "_" not in flag}
        for word in words:
            typed = word.partition("=")[0]
            if not typed.startswith("-"):
                continue
            name = typed.lstrip("-").lower().replace("_", "-")
            near = difflib.get_close_matches(name, flags, n=1, cutoff=_LEAST_LIKENESS)
            near = near or [each for each in flags if name and each.startswith(name)]
            if near and flags[near[0]] != typed:
                yield f"Did you mean {flags[near[0]]} for {typed}?"


def _flags_of(parser: argparse.ArgumentParser) -> Iterator[str]:
    """argparse has the top parser complain of a subcommand's flags too."""
    for action in parser._actions:
        yield from action.option_strings
        if isinstance(action, argparse._SubParsersAction):
            for subparser in action.choices.values():
                yield from _flags_of(subparser)
