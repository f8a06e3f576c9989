"""Here and not in the package's metadata, so that a checkout that is not installed knows it too."""

__version__ = "0.1.0"
