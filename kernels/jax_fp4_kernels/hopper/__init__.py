"""Hopper's matmul kernels, in CUDA C++: they read packed FP4 and decode it in registers."""

from jax_fp4_kernels.hopper import decode, gemm, product
from jax_fp4_kernels.kernel import Kernel
from jax_fp4_kernels.problem import BLOCK, Matmul
from jax_fp4_kernels.target import Target


def _not_hopper(p: Matmul, target: Target) -> str | None:
    return None if target.name == "sm_90" else f"needs sm_90, got {target.name}"


def _why_not_gemm(p: Matmul, target: Target) -> str | None:
    if reason := _not_hopper(p, target):
        return reason
    if p.b.layout == "aiter":
        return "needs weights in the plain or blocked layout; jax_fp4.prepare converts them"
    if product.blocks(p) * BLOCK[p.b.dtype] % 32:
        return f"needs rows of a multiple of 16 bytes, got K={p.k}"
    if product.typical_tokens(p) <= 16:
        return "hopper_decode is faster for so few tokens"
    return None


_RAN_ON = frozenset({"sm_90"})
KERNELS = (
    Kernel("hopper_gemm", "hopper", Matmul, _why_not_gemm, gemm.configs, gemm.plan, _RAN_ON),
    Kernel("hopper_decode", "hopper", Matmul, _not_hopper, decode.configs, decode.plan, _RAN_ON),
)
