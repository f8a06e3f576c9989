"""Generation: from hidden states to logits, sampled tokens and logprobs."""
