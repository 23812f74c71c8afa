"""Declaring a graph: its tensors, its nodes and the methods that add them."""
