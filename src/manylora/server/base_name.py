"""What the base is called for those who may not know where it lies."""

import os

from manylora.sources.s3 import is_s3


def public_name(model: str) -> str:
    """Return the last part of a folder or a prefix. A name on the Hub stays whole."""
    if is_s3(model):
        return model.rstrip("/").rpartition("/")[2]
    folder = os.path.expanduser(model)
    if os.path.isdir(folder):
        return os.path.basename(os.path.abspath(folder))
    return model
