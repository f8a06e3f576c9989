"""Where bases and adapters come from (a folder, the Hub or S3), and what identifies an adapter.

Every call blocks.
"""

from manylora.sources.cache import DiskCache
from manylora.sources.fetch import fetch_adapter, fetch_model
from manylora.sources.identity import identify, read_adapter
from manylora.sources.layout import TOKENIZER_FILES

__all__ = [
    "TOKENIZER_FILES",
    "DiskCache",
    "fetch_adapter",
    "fetch_model",
    "identify",
    "read_adapter",
]
