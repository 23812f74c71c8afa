"""Rewrites of a region that serve every family. The kernels know nothing of them."""
