"""Products by cuBLASLt, which the launcher calls between our own kernels."""

from jax_fp4_kernels.core.kernel import Kernel
from jax_fp4_kernels.cublaslt.gemm import GEMM
from jax_fp4_kernels.cublaslt.scaled_dot import SCALED_DOT

KERNELS: tuple[Kernel, ...] = (GEMM, SCALED_DOT)
