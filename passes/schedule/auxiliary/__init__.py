"""Stages beside the attention loops: generic work, checks and the staging of operands."""
