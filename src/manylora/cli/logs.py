"""The commands' log."""

import logging
import re
from typing import Any

_CONTROLS = re.compile(r"[\x00-\x08\x0a-\x1f\x7f-\x9f\u2028\u2029]")


class OneLine(logging.Formatter):
    """Only a record starts a line, whatever its paths and names hold.

    A traceback's lines are indented.
    """

    def formatMessage(self, record: logging.LogRecord) -> str:
        return _escape(super().formatMessage(record))

    def formatException(self, ei: Any) -> str:
        return "\n".join(f"    {_escape(line)}" for line in super().formatException(ei).split("\n"))


def _escape(text: str) -> str:
    return _CONTROLS.sub(lambda control: ascii(control[0])[1:-1], text)


def log_to_stderr() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(OneLine("%(asctime)s %(levelname)s %(message)s", "%m-%d %H:%M:%S"))
    logging.basicConfig(handlers=[handler])
    logging.getLogger("manylora").setLevel(logging.INFO)
