"""LoRA on a mixture's experts."""
