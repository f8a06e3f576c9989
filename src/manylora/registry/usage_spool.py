"""Usage that the database may not have yet, in a file for each process. Every call blocks."""

import contextlib
import logging
import uuid
from collections.abc import Iterable, Sequence
from pathlib import Path

import msgspec

from manylora.errors import Detail, ErrorText, UnavailableError
from manylora.registry.usage_records import UsageTotal

logger = logging.getLogger(__name__)


class UsageSpool:
    """Processes may share the folder. To take the file of one that is alive does no harm."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._file = self._new_file()
        self._is_failing = False

    def replace(self, totals: Sequence[UsageTotal]) -> bool:
        """Make these the contents of this process's file. Return whether that worked."""
        draft = self._file.with_suffix(".draft")
        try:
            if totals:
                self._folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
                self._folder.mkdir(exist_ok=True)
                draft.write_bytes(msgspec.json.encode(totals))
                draft.replace(self._file)
            else:
                self.discard([self._file])
        except OSError as error:
            if not self._is_failing:
                logger.warning("Usage cannot be spooled, and waits in memory: %s", error)
            self._is_failing = True
            return False
        self._is_failing = False
        return True

    def has_leftovers(self) -> bool:
        return bool(self._others())

    def claim_leftovers(self) -> tuple[list[Path], list[UsageTotal]]:
        """Return other processes' files, which are renamed so that no one writes them again."""
        files = []
        totals = []
        for file in self._others():
            try:
                files.append(file.rename(self._new_file()))
                totals += msgspec.json.decode(files[-1].read_bytes(), type=list[UsageTotal])
            except FileNotFoundError:
                continue  # another process has claimed it
            except msgspec.DecodeError as error:
                logger.error("The spooled usage in %s is damaged, and is lost: %s", file, error)
            except OSError as error:
                message = ErrorText("Spooled usage cannot be read", Detail(f" ({error})"), ".")
                raise UnavailableError(message) from error
        return files, totals

    def discard(self, files: Iterable[Path]) -> None:
        for file in files:
            with contextlib.suppress(OSError):  # if it stays, it is written again
                file.unlink()

    def _others(self) -> list[Path]:
        return [file for file in self._folder.glob("*.json") if file != self._file]

    def _new_file(self) -> Path:
        return self._folder / f"{uuid.uuid4().hex}.json"
