"""A base's weights: the sites that they belong to, how they are stored, and how ranks divide them."""
