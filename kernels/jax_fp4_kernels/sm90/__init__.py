"""Hopper's matmul kernels, in CUDA C++: they read packed FP4 and decode it in registers."""

from jax_fp4_kernels.core.kernel import Kernel
from jax_fp4_kernels.core.problem import Matmul
from jax_fp4_kernels.sm90 import choice, estimate, gemm, streaming

KERNELS = tuple(
    Kernel(
        name,
        "hopper",
        Matmul,
        why_not,
        configs,
        plan,
        frozenset({"sm_90"}),
        frozenset({"bias"}),
        cost,
    )
    for name, why_not, configs, plan, cost in (
        (
            "hopper_gemv",
            choice.why_not_gemv,
            choice.gemv_configs,
            streaming.plan,
            estimate.of_streaming,
        ),
        (
            "hopper_decode",
            choice.why_not_decode,
            choice.decode_configs,
            streaming.plan,
            estimate.of_streaming,
        ),
        ("hopper_gemm", choice.why_not_gemm, choice.gemm_configs, gemm.plan, estimate.of_gemm),
    )
)
