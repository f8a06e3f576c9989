"""PEFT's files, checked against a base model: an adapter applies exactly, or is refused with the
cause.
"""

from manylora.adapters.loader import load_adapter
from manylora.weights.sites import AdapterWeights, Base, Change, Site

__all__ = ["AdapterWeights", "Base", "Change", "Site", "load_adapter"]
