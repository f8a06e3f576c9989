"""Running the vision tower for the images of a step, and keeping what it made of them."""
