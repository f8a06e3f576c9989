"""LinearLauncher with quantized weights."""
