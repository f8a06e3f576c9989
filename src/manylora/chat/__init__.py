"""A conversation on its way to a prompt, and the reply on its way back."""
