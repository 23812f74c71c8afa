"""A problem's tensors, and the float64 results that they should give."""
