"""Block scaling: INT8 scores, e4m3 for the rest, and no state."""
