"""The `mma.sync` matmul kernels, in CUDA C++, for every NVIDIA GPU from sm_80 on."""

from jax_fp4_kernels.core.problem import GatedMlp, Matmul
from jax_fp4_kernels.core.target import Feature, Target
from jax_fp4_kernels.cuda.common import choice, estimate, family, streaming
from jax_fp4_kernels.cuda.gemm_sm80 import gemm

GEMV = family.Design(
    choice.why_not_gemv, choice.gemv_configs, estimate.of_streaming, streaming.plan
)
DECODE = family.Design(
    choice.why_not_decode, choice.decode_configs, estimate.of_streaming, streaming.plan
)
GEMM = family.Design(choice.why_not_gemm, choice.gemm_configs, estimate.of_gemm, gemm.plan)
DESIGNS = {"gemv": GEMV, "decode": DECODE, "gemm": GEMM}

_FEW_ROWS = 32  # for each matrix; memory sets the pace, whatever the tensor cores
_FEW_EXPERT_ROWS = 128


def _why_not_gpu(target: Target) -> str | None:
    if target.has(Feature.WGMMA):
        return "serves Hopper only when it is named"
    if not target.has(Feature.MMA_SYNC):
        return f"needs an NVIDIA GPU from sm_80 on, got {target.name}"
    return None


def _is_default(p: Matmul | GatedMlp, target: Target) -> bool:
    """Many rows are left to Blackwell's own tensor cores, and a dense layer to its products."""
    if isinstance(p, GatedMlp):
        if p.routing is None:
            return False
        rows = p.m * p.routing.choices // p.routing.experts
        return rows <= _FEW_EXPERT_ROWS or not target.has(Feature.TCGEN05)
    rows, dtype = p.m // p.batch if p.grouped else p.m, p.a_values
    if target.has(Feature.SCALED_MMA) and dtype == p.b.dtype:
        return rows <= _FEW_ROWS and p.grouped
    if target.has(Feature.TCGEN05) and (dtype, p.b.dtype) == ("fp8", "mxfp4"):
        return rows <= _FEW_ROWS
    return not (p.grouped and rows > _FEW_EXPERT_ROWS and target.has(Feature.TCGEN05))


KERNELS = family.kernels("ampere", DESIGNS, _why_not_gpu, _is_default, frozenset({"sm_90"}))
