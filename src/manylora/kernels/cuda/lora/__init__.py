"""The adapters' part of linear layers and of heads."""
