"""Races the generated kernels against cuDNN, and checks both against float64."""
