"""Ways in for other tools: Ray and lm-eval. Each needs its own extra."""
