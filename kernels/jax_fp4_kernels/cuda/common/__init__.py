"""What the CUDA matmul kernels share. config.cuh defines the terms that they all use."""
