"""Hopper's matmul kernels: a `wgmma` GEMM, and for few rows those of sm80."""

from jax_fp4_kernels.core.problem import Dgrad
from jax_fp4_kernels.core.target import Feature, Target
from jax_fp4_kernels.cuda import ampere
from jax_fp4_kernels.cuda.common import family
from jax_fp4_kernels.cuda.gemm_sm90 import choice, dgrad, estimate, gemm

DESIGNS = {
    "gemv": ampere.GEMV,
    "decode": ampere.DECODE,
    "gemm": family.Design(choice.why_not_gemm, choice.gemm_configs, estimate.of_gemm, gemm.plan),
}


def _why_not_gpu(target: Target) -> str | None:
    return None if target.has(Feature.WGMMA) else f"needs sm_90, got {target.name}"


_RAN_ON = frozenset({"sm_90"})
KERNELS = (
    *family.kernels("hopper", DESIGNS, _why_not_gpu, lambda *_: True, _RAN_ON),
    family.kernel(
        "hopper",
        "dgrad",
        Dgrad,
        dgrad.DESIGN,
        _why_not_gpu,
        ran_on=_RAN_ON,
        is_default=dgrad.is_default,
    ),
)
