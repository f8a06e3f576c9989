"""`--quantization int8` and `int4`: integers in small groups, rounded as the base loads."""

from functools import partial

from manylora.kernels.formats.rounding import to_integers
from manylora.weights.quantization import names
from manylora.weights.quantization.config import Fields, QuantConfig, Quantizer, is_inner_matrix
from manylora.weights.quantization.names import ModuleNames
from manylora.weights.sites import Site

_GROUP_SIZE = 32


def nearest(fields: Fields, bits: int) -> QuantConfig:
    size = fields.size("group_size") or _GROUP_SIZE
    skipped = names.as_in_transformers(fields.names("modules_to_not_convert"))
    fields.finish()
    return QuantConfig(name=f"int{bits}", quantizer=partial(_quantizer, bits, size, skipped))


def _quantizer(bits: int, size: int, skipped: ModuleNames, site: Site) -> Quantizer | None:
    if (site.tied_to or site.name) in skipped:
        return None
    if site.resizes == "vocabulary":
        # The head is a fifth of a small model's step, but four bits would blur its logits.
        return partial(to_integers, bits=8, size=_GROUP_SIZE)
    if is_inner_matrix(site):
        return partial(to_integers, bits=bits, size=size)
    return None
