"""From a folder to a model that is ready to load: its config, its family and its task."""
