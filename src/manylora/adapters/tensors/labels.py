"""What a classifier's adapter calls its labels."""

from collections.abc import Mapping

from manylora.adapters.diagnostics import Diagnostics
from manylora.adapters.documents import read_document
from manylora.adapters.tensors.matrices import changed_height
from manylora.weights.sites import Base, Change


def read_labels(
    changes: Mapping[str, Change], files: Mapping[str, bytes], base: Base, diagnostics: Diagnostics
) -> tuple[str, ...]:
    """Empty if the base's names hold."""
    head = next((site for site in base.sites.values() if site.resizes == "labels"), None)
    if head is None:
        return ()
    count = changed_height(head, changes.get(head.name, Change()))
    names = (read_document(files, "config.json", diagnostics) or {}).get("id2label")
    if isinstance(names, dict) and names.keys() == {str(index) for index in range(count)}:
        return tuple(str(names[str(index)]) for index in range(count))
    if names is not None:
        diagnostics.warn(
            "id2label in config.json", f"left out: it does not name the head's {count} labels."
        )
    if count == head.outputs and not head.untrained:
        return ()
    return tuple(f"LABEL_{index}" for index in range(count))
