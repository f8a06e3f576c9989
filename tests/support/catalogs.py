"""Looks into a catalog, as its tests need to."""

from manylora.tenancy.caller import OPERATOR


def names(catalog):
    """The served names, as the operator sees them."""
    return catalog.view(OPERATOR)


def loaded(catalog, name):
    """The version that a served name points to. None if it is not loaded."""
    return catalog._names.current(name)


async def listed(view):
    return [status async for status in view.statuses()]


async def errors(catalog):
    statuses = await listed(names(catalog))
    return {status.name: status.failure.message for status in statuses if status.failure}
