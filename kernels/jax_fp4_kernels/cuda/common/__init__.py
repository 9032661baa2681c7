"""Headers, scheduling and staging of activations that the CUDA kernels share."""
