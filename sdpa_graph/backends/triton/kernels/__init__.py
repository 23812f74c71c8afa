"""Skeletons: hand-written kernels that take their arithmetic from generated hooks.

Each takes `args`, which only hooks look inside, and `K`, which holds the hooks and the settings.
"""
