"""Kernels for every GPU, written in Triton and compiled ahead of time."""

from jax_fp4_kernels.core.kernel import Kernel
from jax_fp4_kernels.triton.convert import DEQUANTIZE
from jax_fp4_kernels.triton.decode import DECODE
from jax_fp4_kernels.triton.fp8 import FP8_GEMM
from jax_fp4_kernels.triton.layer import LAYER
from jax_fp4_kernels.triton.matmul import GEMM
from jax_fp4_kernels.triton.quantize import QUANTIZE

KERNELS: tuple[Kernel, ...] = (GEMM, DECODE, FP8_GEMM, LAYER, QUANTIZE, DEQUANTIZE)
