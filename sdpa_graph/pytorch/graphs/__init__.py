"""Builds core graphs from the shapes, strides and types of torch tensors."""
