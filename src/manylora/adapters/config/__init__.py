"""What adapter_config.json says, and whether it can be applied."""
