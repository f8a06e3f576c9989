"""What a server's names should be after a client's changes, worked out without the registry's code.

Every adapter is one template with its update scaled, so that one number, its strength, says what it
must answer. A mix's strength is the weighted sum of its parts'.
"""

import copy
import shutil
from typing import NamedTuple

from safetensors.torch import load_file, save_file

from manylora.protocol import AdapterRef
from manylora.sources import identify
from manylora.sources.mix import identify_mix
from tests.support.tiny import reference_logprobs, reference_model

PROMPT = list(range(10, 30))
KEPT = 5


class Weights(NamedTuple):
    ref: AdapterRef
    strength: float

    @property
    def digest(self):
        return self.ref.digest


class Trainer:
    def __init__(self, base, template, folder):
        self._template, self._folder = template, folder
        self._model = reference_model(base, template)
        self._steps = 0

    def save(self):
        """Write a checkpoint that answers unlike any other."""
        self._steps += 1
        strength = 0.3 + self._steps / 100
        folder = shutil.copytree(self._template, self._folder / f"step-{self._steps}")
        tensors = load_file(folder / "adapter_model.safetensors")
        scaled = {
            key: each * strength if "lora_B" in key else each for key, each in tensors.items()
        }
        save_file(scaled, folder / "adapter_model.safetensors")
        return Weights(identify("", folder), strength)

    def logprobs(self, weights):
        """PEFT's own answer."""
        for module in self._model.modules():
            if hasattr(module, "set_scale"):
                module.set_scale("default", weights.strength)
        return reference_logprobs(self._model, PROMPT)


def mix_of(parts):
    ref = identify_mix("", [(weights.ref, share) for weights, share in parts])
    return Weights(ref, sum(weights.strength * share for weights, share in parts))


class Names:
    """Each change returns a new state."""

    def __init__(self):
        self.versions = {}
        """For each adapter, the versions that must still be kept, with the current one last."""
        self.aliases = {}
        """For each alias, its targets: a name, and weights or else None to follow it."""

    def pointing(self, name, weights):
        after = self.without(name)
        older = [each for each in self.versions.get(name, []) if each.digest != weights.digest]
        after.versions[name] = [*older, weights][-KEPT:]
        return after

    def aliasing(self, name, targets):
        after = self.without(name)
        after.aliases[name] = targets
        return after

    def without(self, name):
        after = copy.copy(self)
        after.versions = {key: value for key, value in self.versions.items() if key != name}
        after.aliases = {key: value for key, value in self.aliases.items() if key != name}
        return after

    def answers(self, name):
        """What a request for this name may get. None stands for a 404."""
        if name in self.aliases:
            return [weights or self.answers(target)[0] for target, weights in self.aliases[name]]
        return self.versions.get(name, [None])[-1:]

    def pointer(self, name):
        """What GET /v1/adapters/NAME says: a digest, an alias's targets, or nothing."""
        if name in self.aliases:
            return {spell(*target) for target in self.aliases[name]}
        return self.versions[name][-1].digest if name in self.versions else None


def spell(name, weights):
    return f"{name}@{weights.digest}" if weights else name
