"""What is made of hidden states: tokens, or else embeddings and scores."""
