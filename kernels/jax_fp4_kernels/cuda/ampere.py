"""The "ampere" family: the `mma.sync` matmul kernels, for every NVIDIA GPU from sm_80 on."""

from jax_fp4_kernels.core.problem import Matmul, Mlp
from jax_fp4_kernels.core.target import Feature, Target
from jax_fp4_kernels.cuda import family
from jax_fp4_kernels.cuda.gemm_sm80.plan import PLANNER as GEMM
from jax_fp4_kernels.cuda.gemv.plan import PLANNER as GEMV
from jax_fp4_kernels.cuda.small_m.plan import PLANNER as SMALL_M

PLANNERS = {"gemv": GEMV, "decode": SMALL_M, "gemm": GEMM}

# With at most this many rows for each matrix, memory limits the speed whatever the tensor cores.
_FEW_ROWS = 32
_FEW_EXPERT_ROWS = 16


def _why_not_gpu(target: Target) -> str | None:
    if target.has(Feature.WGMMA):
        return "runs on Hopper only when `kernel=` names it"
    if not target.has(Feature.MMA_SYNC):
        return f"needs an NVIDIA GPU from sm_80 on, got {target.name}"
    return None


def _is_default(p: Matmul | Mlp, target: Target) -> bool:
    """Whether these kernels may serve without being named.

    On Blackwell they leave problems with many rows to the kernels that use its FP4 tensor cores. A
    dense layer runs as separate products, so that each can choose any kernel.
    """
    if isinstance(p, Mlp):
        if p.routing is None:
            return False
        return _is_default(p.up, target) and _is_default(p.down, target)
    rows, dtype = p.m // p.batch if p.grouped else p.m, p.a_values
    if target.has(Feature.SCALED_MMA) and dtype == p.b.dtype:
        return rows <= _FEW_ROWS and p.grouped
    if target.has(Feature.TCGEN05) and (dtype, p.b.dtype) == ("fp8", "mxfp4"):
        return rows <= _FEW_ROWS
    return not (p.grouped and rows > _FEW_EXPERT_ROWS and target.has(Feature.TCGEN05))


KERNELS = family.kernels("ampere", PLANNERS, _why_not_gpu, _is_default, frozenset({"sm_90"}))
