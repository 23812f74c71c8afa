"""What warp-specialised kernels are made of: rings, the work queue, feeds and layouts."""
