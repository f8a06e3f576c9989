"""A base's weights: their sites, how they are stored, and how ranks divide them."""
