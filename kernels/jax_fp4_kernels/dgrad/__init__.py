"""The backward pass through frozen weights on NVIDIA GPUs, with no dense copy of them."""

from jax_fp4_kernels.dgrad.gemm import DGRAD

KERNELS = (DGRAD,)
