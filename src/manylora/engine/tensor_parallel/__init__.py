"""Tensor parallelism: the first rank schedules, and the others mirror its runner."""
