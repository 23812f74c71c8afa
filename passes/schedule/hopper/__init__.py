"""Stages for the Hopper kernels."""
