"""cuDNN frontend's module-level conveniences, built on the graph API and nothing else."""
