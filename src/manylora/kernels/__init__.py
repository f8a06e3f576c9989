"""The operations of a step, twice: `plain` in PyTorch, and `cuda` in Triton.

`interface` is what both implement.
"""
