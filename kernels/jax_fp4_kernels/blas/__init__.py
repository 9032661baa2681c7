"""Products of many rows by the vendor's dense GEMM, on weights dequantised into scratch."""

from jax_fp4_kernels.blas.gemm import GEMM
from jax_fp4_kernels.core.kernel import Kernel

KERNELS: tuple[Kernel, ...] = (GEMM,)
