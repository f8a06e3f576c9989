"""What an adapter does to the checkpoint's draft head."""

from collections.abc import Collection
from dataclasses import replace

from manylora.weights.sites import Base


def without_untrained_head(base: Base, keys: Collection[str]) -> Base:
    """Leave out the head's sites that no key names.

    transformers does not load the head, so a config's `q_proj` seldom means the head's too.
    """
    own_keys = [key for key in keys if "mtp." in key]
    sites = {}
    for name, site in base.sites.items():
        module = name.rpartition(".")[0] if site.kind == "experts" else name
        if not name.startswith("mtp.") or any(f"{module}." in key for key in own_keys):
            sites[name] = site
    return replace(base, sites=sites)
