"""Hopper's matmul kernels, in CUDA C++: they read packed FP4 and decode it in registers."""

from jax_fp4_kernels.hopper import choice, gemm, streaming
from jax_fp4_kernels.kernel import Kernel
from jax_fp4_kernels.problem import Matmul

KERNELS = tuple(
    Kernel(name, "hopper", Matmul, why_not, configs, plan, frozenset({"sm_90"}), choice.why_slow)
    for name, why_not, configs, plan in (
        ("hopper_gemm", choice.why_not_gemm, choice.gemm_configs, gemm.plan),
        ("hopper_gemv", choice.why_not_gemv, choice.gemv_configs, streaming.plan),
        ("hopper_decode", choice.why_not_decode, choice.decode_configs, streaming.plan),
    )
)
