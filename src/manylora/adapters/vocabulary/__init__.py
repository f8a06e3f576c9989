"""Adapters that add tokens or train their embeddings."""
