"""Skeletons in `triton.language`, for every target and for the interpreter."""
