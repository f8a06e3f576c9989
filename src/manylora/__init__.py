"""One base model, thousands of LoRA adapters."""
