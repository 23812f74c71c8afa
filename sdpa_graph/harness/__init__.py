"""Runs a graph that nobody wrote code for: makes or loads its inputs, and checks its outputs."""
