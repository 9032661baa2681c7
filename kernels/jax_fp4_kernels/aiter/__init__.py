"""AMD's assembly GEMM for gfx950, launched from the user's own copy of aiter."""

from jax_fp4_kernels.aiter.gemm import GEMM, SPLIT_K
from jax_fp4_kernels.core.kernel import Kernel

KERNELS: tuple[Kernel, ...] = (GEMM, SPLIT_K)
