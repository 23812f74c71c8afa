"""The contract between the scheduler and the kernels: for each skeleton, all that it reads."""
