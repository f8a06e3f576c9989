"""What is made of a step's hidden states: tokens, or embeddings and scores."""
