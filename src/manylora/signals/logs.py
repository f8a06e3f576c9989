"""The log of the server and the router: lines of text, or a JSON object on each line."""

import contextlib
import datetime
import json
import logging
import os
import re
import sys
from collections.abc import Iterator
from typing import Any

from manylora.errors import ManyloraError

logger = logging.getLogger(__name__)

LOG_FORMATS = ("text", "json")
_CONTROLS = re.compile(r"[\x00-\x08\x0a-\x1f\x7f-\x9f\u2028\u2029]")


class OneLine(logging.Formatter):
    """Only a record starts a line, whatever its paths and names hold.

    A traceback's lines are indented.
    """

    def formatMessage(self, record: logging.LogRecord) -> str:
        return _escape(super().formatMessage(record))

    def formatException(self, ei: Any) -> str:
        return "\n".join(f"    {_escape(line)}" for line in super().formatException(ei).split("\n"))


class JsonLine(logging.Formatter):
    """Writes ASCII, so that no reader finds a line's end inside a name."""

    def format(self, record: logging.LogRecord) -> str:
        time = datetime.datetime.fromtimestamp(record.created, datetime.UTC)
        line = {
            "time": time.isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
            **getattr(record, "manylora_fields", {}),
        }
        if record.exc_info:
            line["traceback"] = self.formatException(record.exc_info)
        return json.dumps(line)


def log_fields(event: str, **fields: Any) -> dict[str, Any]:
    """Return the `extra` of a log call whose JSON line has these members too."""
    return {"manylora_fields": {"event": event, **fields}}


@contextlib.contextmanager
def logging_to_stderr(log_format: str) -> Iterator[None]:
    """Set up a command's log. In JSON it also takes warnings, and the error that ends the block."""
    is_json = log_format == "json"
    handler = logging.StreamHandler()
    if is_json:
        handler.setFormatter(JsonLine())
        logging.captureWarnings(True)
    else:
        handler.setFormatter(OneLine("%(asctime)s %(levelname)s %(message)s", "%m-%d %H:%M:%S"))
    if is_json or not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")  # downloads then log lines
    logging.basicConfig(handlers=[handler])
    logging.getLogger("manylora").setLevel(logging.INFO)
    try:
        yield
    except Exception as error:
        if not is_json:
            raise
        logger.critical("%s", error, exc_info=not isinstance(error, ManyloraError))
        raise SystemExit(1) from None


def _escape(text: str) -> str:
    return _CONTROLS.sub(lambda control: ascii(control[0])[1:-1], text)
