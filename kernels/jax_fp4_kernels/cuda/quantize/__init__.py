"""Quantisation, dequantisation and scale swizzling for NVIDIA GPUs, in CUDA C++.

Each kernel is compiled once for all sizes. The results have the same bits as those of the XLA
reference, except that these kernels keep subnormal values, which XLA may flush to zero.
"""

from jax_fp4_kernels.core.kernel import Kernel
from jax_fp4_kernels.cuda.quantize.dequantize import DEQUANTIZE, dequantize_steps
from jax_fp4_kernels.cuda.quantize.quantize import QUANTIZE, quantize_steps
from jax_fp4_kernels.cuda.quantize.swizzle import Swizzle, swizzle_steps

__all__ = ["KERNELS", "Swizzle", "dequantize_steps", "quantize_steps", "swizzle_steps"]

KERNELS: tuple[Kernel, ...] = (QUANTIZE, DEQUANTIZE)
