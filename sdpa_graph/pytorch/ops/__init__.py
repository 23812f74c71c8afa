"""Runs a `Call`: eagerly or through the custom ops, forward and backward."""
