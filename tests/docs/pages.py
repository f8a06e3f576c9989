"""Reads the manual's pages: their links, headings and examples.

A comment on the line before a code block says how the tests treat it. `<!-- not run: REASON -->`
keeps it from running, and `<!-- saved as: NAME -->` writes it to a file for the later blocks.
"""

import re
import shlex
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[2]
DOCS = ROOT / "docs"
MANUAL = sorted(DOCS.rglob("*.md"))
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", ROOT / "examples/README.md", *MANUAL]

_BLOCK = re.compile(r"(?:^<!-- ([a-z ]+): ([^\n]+) -->\n)?^```(\w*)\n(.*?)^```$", re.M | re.S)


@dataclass(frozen=True)
class Block:
    language: str
    code: str
    is_run: bool
    saved_as: str | None


def page_name(page):
    return str(page.relative_to(ROOT))


def read(page):
    return page.read_text(encoding="utf-8")


def blocks(page):
    found = []
    for mark, value, language, code in _BLOCK.findall(read(page)):
        assert mark in ("", "not run", "saved as"), f"{page} has the unknown mark {mark!r}"
        saved_as = value if mark == "saved as" else None
        found.append(Block(language, code, is_run=mark != "not run", saved_as=saved_as))
    return found


def prose(page):
    return _BLOCK.sub("", read(page))


def code_spans(page):
    return re.findall(r"`([^`]+)`", prose(page))


def links(page):
    without_code = re.sub(r"`[^`]+`", "", prose(page))
    return re.findall(r"\]\(([^)\s]+)\)", without_code)


def anchors(page):
    """Return the anchors that GitHub gives the page's headings."""
    headings = re.findall(r"^#+ (.+)$", prose(page), re.M)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def shell_commands(code):
    """Split a script into commands, each of which may go on after a backslash or within quotes."""
    commands = []
    pending = ""
    for line in code.replace("\\\n", " ").splitlines():
        pending += line + "\n"
        try:
            words = shlex.split(pending, comments=True)
        except ValueError:  # a quote is still open
            continue
        if words:
            commands.append(pending.strip())
        pending = ""
    assert not pending, f"a quote is never closed in {pending!r}"
    return commands


def manylora_arguments(command):
    """Return what a shell command passes to `manylora`, or None if it runs something else."""
    words = shlex.split(command.removesuffix("&"), comments=True)
    if words[0] == "manylora":
        return words[1:]
    return None
