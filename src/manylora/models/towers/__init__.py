"""Vision towers and their projectors, which turn images into the embeddings of tokens."""
