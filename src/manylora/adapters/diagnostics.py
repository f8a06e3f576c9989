"""Everything wrong with one adapter, gathered so that one error can say it all."""

from collections import defaultdict

from manylora.errors import AdapterError, ErrorText, Name

_SUBJECTS_SHOWN = 3
_SUBJECT_LENGTH = 240


class Diagnostics:
    """Subjects (tensors, fields, files) grouped by what is said of them."""

    def __init__(self, adapter: str) -> None:
        self._adapter = adapter
        self._problems: defaultdict[str, dict[str, None]] = defaultdict(dict)
        self._warnings: defaultdict[str, dict[str, None]] = defaultdict(dict)

    def refuse(self, subject: str, cause_and_cure: str) -> None:
        self._problems[cause_and_cure][subject] = None

    def warn(self, subject: str, remark: str) -> None:
        self._warnings[remark][subject] = None

    @property
    def refused(self) -> bool:
        return bool(self._problems)

    @property
    def warnings(self) -> tuple[str, ...]:
        return _lines(self._warnings)

    def error(self) -> AdapterError:
        heading = ErrorText("The adapter ", Name(self._adapter), " is refused:")
        return AdapterError(heading, _lines(self._problems))


def _lines(groups: dict[str, dict[str, None]]) -> tuple[str, ...]:
    lines = []
    for statement, subjects in groups.items():
        shown = [_shorten(subject) for subject in list(subjects)[:_SUBJECTS_SHOWN]]
        more = f" and {len(subjects) - len(shown)} more" if len(subjects) > len(shown) else ""
        lines.append(ErrorText(ErrorText.joined(", ", shown), f"{more}: ", statement))
    return tuple(lines)


def _shorten(subject: str) -> str:
    if isinstance(subject, ErrorText):  # a slice would lose its fields
        return subject
    text = subject if len(subject) <= _SUBJECT_LENGTH else subject[:_SUBJECT_LENGTH] + "..."
    return text if text.isprintable() else ascii(text)
