"""Which request starts next, and which one gives way."""
