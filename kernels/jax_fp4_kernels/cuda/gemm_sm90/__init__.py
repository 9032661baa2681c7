"""Hopper's `wgmma` GEMM and its backward pass."""
