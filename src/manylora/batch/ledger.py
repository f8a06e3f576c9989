"""Which lines there are and which are done. Nothing in memory grows with the batch.

Each result is appended to OUTPUT.partial as it comes, after its line's number and a tab. That
file's first line says which input and model it belongs to, and since format 2 a line that starts
with "settings" says what computed them. When all are there, they are copied to OUTPUT in the
input's order.
"""

import contextlib
import fcntl
import hashlib
import json
import logging
import os
import sqlite3
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import msgspec

from manylora.batch import lines
from manylora.errors import ConfigError, RequestError
from manylora.frontend.identity import differences

logger = logging.getLogger(__name__)

_FORMAT = 2
"""A first line with no format is of format 1."""
_SETTINGS = b"settings"
_PAGE = 256
_SCHEMA = """
CREATE TABLE lines (
    number INTEGER PRIMARY KEY, start INTEGER, size INTEGER, model TEXT, first INTEGER, crc INTEGER
);
CREATE INDEX by_model ON lines (model, number);
CREATE TABLE ids (custom_id BLOB PRIMARY KEY, number INTEGER) WITHOUT ROWID;
CREATE TABLE results (number INTEGER PRIMARY KEY, start INTEGER, size INTEGER);
CREATE TABLE versions (model TEXT PRIMARY KEY, digest TEXT) WITHOUT ROWID;
"""
_PENDING = "FROM lines WHERE number NOT IN (SELECT number FROM results)"


class PendingLine(NamedTuple):
    number: int
    text: bytes
    first: int
    """The first line that has its custom_id."""


class _Outcome(msgspec.Struct):
    error: msgspec.Raw
    adapter_digest: str | None = None

    @property
    def is_error(self) -> bool:
        return bytes(self.error) != b"null"


class _Header(msgspec.Struct):
    input_sha256: str
    model: str
    format: int = 1


class Ledger:
    def __init__(self, source: Path, output: Path, model: str) -> None:
        self.total = self.done = self.failed = 0
        self._source_path = source
        self._output = output
        self._settings: dict[str, Any] | None = None
        self.journal_path = output.with_name(f"{output.name}.partial")
        _check_paths(source, output, self.journal_path)
        with contextlib.ExitStack() as self._opened:
            # In a temporary file.
            self._index = self._opened.enter_context(contextlib.closing(sqlite3.connect("")))
            self._index.executescript(_SCHEMA)
            self._source = self._opened.enter_context(open(source, "rb"))
            header = _Header(self._scan(), model, _FORMAT)
            self._journal = self._opened.enter_context(open(self.journal_path, "a+b"))
            self._resume(header)
            self._opened = self._opened.pop_all()

    def close(self) -> None:
        self._opened.close()

    def bind(self, settings: Mapping[str, Any]) -> None:
        """Note what computes the results, or refuse to add to those of another base or other
        settings.
        """
        if self._settings is not None and self.done:
            changed = differences(self._settings, settings)
            if changed:
                raise ConfigError(
                    f"{self.journal_path} holds results that this run would not give: {changed}. "
                    "Resume as it was started, or delete that file to start again."
                )
            return
        if self.done:
            logger.warning(
                "%s is from a release that did not note the base's files or the settings. They "
                "are taken to be the same as now.",
                self.journal_path,
            )
        self._settings = dict(settings)
        self._journal.write(b"%b\t%b\n" % (_SETTINGS, msgspec.json.encode(settings)))
        self._journal.flush()

    def models(self) -> Iterator[str]:
        """Those that have lines to do."""
        query = f"SELECT model {_PENDING} AND model %s ? ORDER BY model LIMIT 1"
        found = self._index.execute(query % ">=", [""]).fetchone()
        while found:
            yield found[0]
            found = self._index.execute(query % ">", found).fetchone()

    def pending(self, model: str) -> Iterator[PendingLine]:
        query = (
            f"SELECT number, start, size, first, crc {_PENDING} AND model = ? AND number > ? "
            "ORDER BY number LIMIT ?"
        )
        number = 0
        while page := self._index.execute(query, [model, number, _PAGE]).fetchall():
            for number, start, size, first, crc in page:
                text = os.pread(self._source.fileno(), size, start)
                if zlib.crc32(text) != crc:
                    raise ConfigError(
                        f"{self._source_path} has changed during the run. Put it back, and run "
                        "again."
                    )
                yield PendingLine(number, text, first)

    def record(self, number: int, result: bytes) -> None:
        self._check_version(number, msgspec.json.decode(result, type=_Outcome))
        self._journal.write(b"%d\t%b\n" % (number, result))
        self._journal.flush()
        self._note(number, result + b"\n", self._journal.tell())

    def publish(self) -> None:
        """A kill at any point leaves the journal, the whole output, or both."""
        draft = self._output.with_name(f".{self._output.name}.draft")
        places = self._index.execute("SELECT start, size FROM results ORDER BY number")
        try:
            with open(draft, "wb") as file:
                for start, size in places:
                    file.write(os.pread(self._journal.fileno(), size, start))
                file.flush()
                os.fsync(file.fileno())
            draft.replace(self._output)
        finally:
            draft.unlink(missing_ok=True)  # on a full disk, it would keep all the room
        self.journal_path.unlink()

    def _scan(self) -> str:
        """Index the input, and return its hash."""
        num_malformed = 0
        first_problem = ""
        for number, (start, text) in enumerate(_bounded_lines(self._source), 1):
            if lines.is_blank(text):
                continue
            try:
                line = lines.parse(text)
                model = line.model()
                first = self._first_line_with(line.custom_id, number)
            except RequestError:  # it is raised again when the line is run
                model = ""
                first = number
                problem = lines.format_problem(text)
                if problem:
                    num_malformed += 1
                    first_problem = first_problem or f"Line {number}: {problem}"
            row = number, start, len(text), model, first, zlib.crc32(text)
            self._index.execute("INSERT INTO lines VALUES (?, ?, ?, ?, ?, ?)", row)
            self.total += 1
        if num_malformed > self.total / 2:
            raise ConfigError(
                f"Most lines of {self._source_path} are not JSON objects. {first_problem} Save it "
                "uncompressed, in UTF-8 (not UTF-16), with one request on each line (not as a JSON "
                "list, or indented), and end the lines with LF or CRLF (not CR alone)."
            )
        if not self.total:
            raise ConfigError(
                f"{self._source_path} is empty. Write one request a line, in OpenAI's batch format."
            )
        self._source.seek(0)
        return hashlib.file_digest(self._source, "sha256").hexdigest()

    def _first_line_with(self, custom_id: str | int, number: int) -> int:
        """Note that line `number` has this id, and return the first line that had it."""
        key = msgspec.json.encode(custom_id)
        self._index.execute("INSERT OR IGNORE INTO ids VALUES (?, ?)", [key, number])
        query = "SELECT number FROM ids WHERE custom_id = ?"
        return self._index.execute(query, [key]).fetchone()[0]

    def _resume(self, header: _Header) -> None:
        journal = self._journal
        try:
            fcntl.flock(journal, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ConfigError(
                f"Another run is writing {self._output}. Stop it, or choose another output."
            ) from None
        journal.seek(0)
        found = journal.readline()
        if not self._continues(found, header):
            has_results = any(not entry.startswith(_SETTINGS) for entry in journal)
            if has_results:
                owner = found[:300].decode(errors="replace").strip()
                raise ConfigError(
                    f"{self.journal_path} holds results for another input or model: {owner}. "
                    "Resume with those, or delete it to start again."
                )
            journal.truncate(0)
            journal.write(json.dumps(msgspec.structs.asdict(header)).encode() + b"\n")
            journal.flush()
            return
        end = journal.tell()
        # From a line that was cut off, all is done again.
        with contextlib.suppress(ValueError, msgspec.DecodeError):
            while (entry := journal.readline()).endswith(b"\n"):
                number, _, result = entry.partition(b"\t")
                if number == _SETTINGS:
                    self._settings = msgspec.json.decode(result, type=dict)
                else:
                    self._note(int(number), result, journal.tell())
                end = journal.tell()
        journal.truncate(end)
        journal.seek(end)

    def _continues(self, first_line: bytes, header: _Header) -> bool:
        try:
            found = msgspec.convert(json.loads(first_line), _Header)
        except (ValueError, RecursionError, msgspec.ValidationError):
            return False
        if found.format > _FORMAT:
            raise ConfigError(
                f"{self.journal_path} is from a later release of manylora. Resume with that one."
            )
        is_same = found.input_sha256 == header.input_sha256 and found.model == header.model
        return is_same and first_line.endswith(b"\n")

    def _check_version(self, number: int, outcome: _Outcome) -> None:
        """One name stands for one version throughout the output."""
        query = "SELECT model, digest FROM lines JOIN versions USING (model) WHERE number = ?"
        known = self._index.execute(query, [number]).fetchone()
        if known is None or outcome.is_error or known[1] == outcome.adapter_digest:
            return
        name, digest = known
        raise ConfigError(
            f"{self.journal_path} holds results of {name!r} from {_version(digest)}, but that "
            f"name is now {_version(outcome.adapter_digest)}. Put its files back, or delete that "
            "file to start again."
        )

    def _note(self, number: int, result: bytes, end: int) -> None:
        outcome = msgspec.json.decode(result, type=_Outcome)
        if not outcome.is_error:
            query = "INSERT OR REPLACE INTO versions SELECT model, ? FROM lines WHERE number = ?"
            self._index.execute(query, [outcome.adapter_digest, number])
        self._index.execute(
            "INSERT INTO results VALUES (?, ?, ?)", [number, end - len(result), len(result)]
        )
        self.done += 1
        self.failed += outcome.is_error


def _version(digest: str | None) -> str:
    return f"the adapter with digest {digest[:12]}" if digest else "the base model"


def _bounded_lines(file: BinaryIO) -> Iterator[tuple[int, bytes]]:
    """Each line and its place. Of one that is too long, only enough to tell."""
    start = 0
    while text := file.readline(lines.MAX_LINE_BYTES + 1):
        yield start, text
        while text and not text.endswith(b"\n"):
            text = file.readline(2**20)
        start = file.tell()


def _check_paths(source: Path, output: Path, journal: Path) -> None:
    if not source.is_file():
        raise ConfigError(
            f"The input {source} is not a file. Save the requests to one, so that a run can resume."
        )
    if not output.parent.is_dir() or (output.exists() and not output.is_file()):
        raise ConfigError(f"The output {output} must be a file, in a folder that exists.")
    if any(path.exists() and path.samefile(source) for path in (output, journal)):
        raise ConfigError(f"The output would overwrite the input, {source}. Choose another.")
