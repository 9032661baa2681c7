"""Kernels in NVIDIA's CuTe DSL, which is needed to compile them but not to run them."""

from jax_fp4_kernels.core.kernel import Kernel
from jax_fp4_kernels.cute.gemv import GEMV

KERNELS: tuple[Kernel, ...] = (GEMV,)
