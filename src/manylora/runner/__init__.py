"""The device side of a step: memory, adapters, graphs, sampling and pooling."""
