"""From logits to tokens and their logprobs."""
