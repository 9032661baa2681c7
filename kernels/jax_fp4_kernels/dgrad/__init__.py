"""The backward pass through frozen weights on `mma.sync`, with no dense copy of them."""

from jax_fp4_kernels.dgrad.gemm import DGRAD

KERNELS = (DGRAD,)
