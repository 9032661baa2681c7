"""Kernels in NVIDIA's CuTe DSL, which is needed to compile them but not to run them."""

from jax_fp4_kernels.cute.gemv import GEMV
from jax_fp4_kernels.kernel import Kernel

KERNELS: tuple[Kernel, ...] = (GEMV,)
