"""Stages for the portable attention kernels."""
