"""Arithmetic for the host's lists of work. A list is given as its columns."""

from typing import Any

import numpy as np

ITEM = 8
"""The integers in one item of a list, with its padding."""
NO_ITEMS = (np.zeros(0, np.int64),)
"""An empty list of any kind."""


def divide_up(counts: Any, size: int) -> Any:
    return -(-counts // size)


def spread(counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each item's owner and its index there. The counts [2, 1] give [0, 0, 1] and [0, 1, 0]."""
    owners = np.repeat(np.arange(len(counts)), counts)
    first_items = np.cumsum(counts) - counts
    return owners, np.arange(len(owners)) - first_items[owners]


def put_items(section: np.ndarray, columns: tuple) -> None:
    """Write a list into its section of a buffer, item by item."""
    if not len(section):
        return
    items = np.array(columns).reshape(len(columns), -1).T
    section.reshape(-1, ITEM)[: len(items), : len(columns)] = items
