"""Spares some of transformers' config classes, such as Llama's, a second and a half of imports.

Their validators import the table of activations, and that imports torch.distributed, SymPy and
accelerate. Few validators ever read the table, so it is imported only if one does.
"""

import sys
from collections.abc import Iterator, Mapping
from types import ModuleType
from typing import Any

_ACTIVATIONS = "transformers.activations"


class _LazyActivations(Mapping[str, Any]):
    def __getitem__(self, name: str) -> Any:
        return self._table()[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._table())

    def __len__(self) -> int:
        return len(self._table())

    def _table(self) -> Mapping[str, Any]:
        from transformers.activations import ACT2FN

        return ACT2FN


def import_config_validators() -> None:
    import transformers

    if "transformers.utils.type_validators" in sys.modules:
        return
    stand_in: Any = ModuleType(_ACTIVATIONS)
    stand_in.ACT2FN = _LazyActivations()
    if sys.modules.setdefault(_ACTIVATIONS, stand_in) is not stand_in:
        return
    try:
        import transformers.utils.type_validators  # noqa: F401
    except ImportError:
        pass  # a later transformers wants more than the table, and will import it in full
    finally:
        del sys.modules[_ACTIVATIONS]
