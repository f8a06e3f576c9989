"""Draft heads, which guess a sequence's next tokens from the model's last hidden state."""
