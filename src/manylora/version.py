"""Here and not in the package's metadata, so that a checkout that is not installed knows it too."""

__version__ = "0.1.0"

VLLM_API_VERSION = "0.35.0"
"""The release of vLLM whose HTTP API the server follows."""
