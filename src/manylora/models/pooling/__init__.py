"""What a folder says about turning hidden states into embeddings and scores."""
