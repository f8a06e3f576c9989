"""Applies --lora-modules to what the registry has kept.

An entry that has changed since it was last applied wins. One that has not undoes no later change.
"""

import asyncio
import json
import logging
from collections.abc import Mapping

from manylora.catalog.changes import NameChange
from manylora.catalog.names import name_problem
from manylora.catalog.served import ServedNames
from manylora.errors import AdapterError, ConfigError, ManyloraError, NotFoundError, RequestError
from manylora.sources.mix import MIX, parse_mix
from manylora.tenancy.caller import OPERATOR

logger = logging.getLogger(__name__)

Modules = Mapping[str, tuple[str, bool]]
"""Each name's path, and whether to pin it."""


async def apply_modules(names: ServedNames, modules: Modules) -> None:
    registry = names.registry
    # One replica that was started without the flag must not unload the others' adapters.
    if modules or not registry.is_shared:
        for record in [each for each in registry.index if each.module]:
            if record.name not in modules:
                await registry.drop_module(record.name)

    mixes = [name for name, (path, _) in modules.items() if path.startswith(MIX)]
    folders = [name for name in modules if name not in mixes]
    await asyncio.gather(*(_apply(names, name, *modules[name]) for name in folders))
    for name in mixes:  # in order, since one may be a part of the next
        await _apply(names, name, *modules[name])


async def _apply(names: ServedNames, name: str, path: str, pinned: bool) -> None:
    entry = json.dumps([path, pinned])  # the registry stores this, so its form must not change
    record = names.registry.index.record(name)
    is_same = record.module == entry
    names.registry.claim_name(name)
    try:
        problem = name_problem(name, names.base_names)
        if problem:
            raise RequestError(problem)
        if is_same and (record.origin != "startup" or _has_swapped_part(names, path)):
            logger.info("%r stays as it was last changed, since --lora-modules is the same.", name)
            return
        change = NameChange(names, OPERATOR, name, pinned=pinned, module=entry)
        await change.load(path, confined=False)
    except ManyloraError as error:
        has_copy = is_same and record.current is not None and record.current.stored
        if not has_copy or not isinstance(error, NotFoundError | AdapterError):
            raise ConfigError(f"cannot load {name}={path}: {error}") from None
        logger.warning("%r is served from the registry's copy.", name)


def _has_swapped_part(names: ServedNames, path: str) -> bool:
    """A mix keeps the versions that its parts had, so it is not made again from later ones."""
    if not path.startswith(MIX):
        return False
    parts = [names.registry.index.record(part) for part, _ in parse_mix(path)]
    return any(part.revision and part.origin != "startup" for part in parts)
