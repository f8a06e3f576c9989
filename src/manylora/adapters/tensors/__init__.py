"""An adapter's tensors, read from its files and turned into changes to a base."""
