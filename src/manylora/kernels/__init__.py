"""The operations of a step, twice: `cpu` in vector code, and `cuda` in Triton.

`interface` is what both implement.
"""
