"""The Triton backend: steps as lists of work, replayed from CUDA graphs."""
