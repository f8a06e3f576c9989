"""Pooling: from hidden states to embeddings and scores."""
