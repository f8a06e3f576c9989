"""Vector kernels for a CPU, written in Python and compiled by LLVM for the processor at hand.

A kernel is a function that runs once, with a `Builder`, and so writes its own code. llvmlite is
imported only when a kernel is first called.
"""
