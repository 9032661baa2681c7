"""The "hopper" family: the `wgmma` GEMM and its dgrad, and for few rows the `mma.sync` kernels."""

from jax_fp4_kernels.core.problem import Dgrad
from jax_fp4_kernels.core.target import Feature, Target
from jax_fp4_kernels.cuda import family
from jax_fp4_kernels.cuda.gemm_sm90 import dgrad
from jax_fp4_kernels.cuda.gemm_sm90.plan import PLANNER as GEMM
from jax_fp4_kernels.cuda.gemv.plan import PLANNER as GEMV
from jax_fp4_kernels.cuda.small_m.plan import PLANNER as SMALL_M

PLANNERS = {"gemv": GEMV, "decode": SMALL_M, "gemm": GEMM}


def _why_not_gpu(target: Target) -> str | None:
    return None if target.has(Feature.WGMMA) else f"needs sm_90, got {target.name}"


_RAN_ON = frozenset({"sm_90"})
KERNELS = (
    *family.kernels("hopper", PLANNERS, _why_not_gpu, lambda *_: True, _RAN_ON),
    family.kernel(
        "hopper",
        "dgrad",
        Dgrad,
        dgrad.PLANNER,
        _why_not_gpu,
        ran_on=_RAN_ON,
        is_default=dgrad.is_default,
    ),
)
