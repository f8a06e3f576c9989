"""Takes a rescaled base's scales out of its expanded copy, so that PEFT runs an adapter from the
original on it.
"""

import re
from dataclasses import replace

from safetensors.torch import load_file, save_file
from torch import Tensor

from manylora.adapters.tensors.rescaled import SiteScales
from manylora.check.case import Case
from manylora.weights.sites import Site
from manylora.weights.stacks import MIXTRAL_NAMES, halves

_SINGLE_EXPERT = re.compile(r"(.*)\.(\d+)\.(\w+)")
_MIXTRAL_PARTS = {stored: part for part, stored in MIXTRAL_NAMES.items()}


def remove_scales(case: Case, scales: SiteScales) -> None:
    """Rewrite the weights that `expand_base` put in `case.folder`, without the scales."""
    for path in case.folder.glob("*.safetensors"):
        tensors = {}
        for key, tensor in load_file(path).items():
            name = case.model_spec.rename(key) or ""
            tensors[key] = (
                _unscaled(name, tensor.clone(), case, scales).to(tensor.dtype).contiguous()
            )
        path.unlink()
        save_file(tensors, path, {"format": "pt"})


def _unscaled(name: str, tensor: Tensor, case: Case, scales: SiteScales) -> Tensor:
    sites = case.base.sites
    module, _, parameter = name.rpartition(".")
    if module in sites:
        return scales.remove(sites[module], parameter, tensor)
    single = _SINGLE_EXPERT.fullmatch(module)
    if single:
        path, expert, part = single.groups()
        site = sites.get(f"{path}.{_MIXTRAL_PARTS.get(part, part)}")
        if site and site.experts:
            return scales.remove(replace(site, transposed=False), parameter, tensor, int(expert))
    stack = parameter.removesuffix("_bias")
    kind = "weight" if stack == parameter else "bias"
    if f"{module}.down_proj" in sites and stack in ("up_proj", "down_proj"):
        _unscale_stack(sites[f"{module}.{stack}"], kind, tensor, slice(None), scales)
    elif f"{module}.down_proj" in sites and stack == "gate_up_proj":
        for part, rows in zip(
            ("gate_proj", "up_proj"), halves(sites[f"{module}.gate_proj"]), strict=True
        ):
            _unscale_stack(sites[f"{module}.{part}"], kind, tensor, rows, scales)
    return tensor


def _unscale_stack(
    site: Site, parameter: str, stack: Tensor, rows: slice, scales: SiteScales
) -> None:
    """Take the scales out of those rows of each expert, in place."""
    if parameter == "weight" and site.transposed:
        stack = stack.mT
    upright = replace(site, transposed=False)
    for expert, tensor in enumerate(stack):
        tensor[rows] = scales.remove(upright, parameter, tensor[rows], expert)
