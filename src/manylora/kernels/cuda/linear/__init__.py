"""Linear layers: the base's product, and when the adapters' part runs beside it."""
