"""Products by cuBLASLt, which the launcher calls between our own kernels."""

from jax_fp4_kernels.cublaslt.gemm import GEMM
from jax_fp4_kernels.kernel import Kernel

KERNELS: tuple[Kernel, ...] = (GEMM,)
