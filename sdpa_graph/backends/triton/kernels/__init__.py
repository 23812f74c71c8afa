"""Skeletons: hand-written kernels that take their arithmetic from generated hooks.

Each takes `args`, which only hooks look inside, and its spec `K`. Specs are named in quotes, since
Triton refuses a class that it does not know. mypy reads them all the same.
"""
