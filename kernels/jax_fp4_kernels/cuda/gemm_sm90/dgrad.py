"""Plans `hopper_dgrad`, the backward pass through frozen weights, as a product of gemm.cu.

That product multiplies by the transposed weights, so its N is the problem's K and its K the
problem's N.
"""

from jax_fp4_kernels.core.estimate import Estimate
from jax_fp4_kernels.core.plan import LaunchPlan, Pointer
from jax_fp4_kernels.core.problem import Dgrad, Operand
from jax_fp4_kernels.core.target import Target
from jax_fp4_kernels.cuda.common.planner import Planner
from jax_fp4_kernels.cuda.common.product import why_not_dgrad
from jax_fp4_kernels.cuda.common.variant import Variant, VariantMatmul
from jax_fp4_kernels.cuda.gemm_sm90.config import Config
from jax_fp4_kernels.cuda.gemm_sm90.plan import PLANNER as GEMM

# A global scale for each stored row makes decoding slower. With more rows than this, it is faster
# to dequantise the weights once and run a dense product.
_MOST_ROWS_WITH_GLOBAL_ALONG_SUM = 2048


def is_default(p: Dgrad, target: Target) -> bool:
    return p.grouped or p.b.global_scale != "row" or p.m <= _MOST_ROWS_WITH_GLOBAL_ALONG_SUM


def _product(p: Dgrad) -> VariantMatmul:
    a, transposed = Operand(p.dtype, batched=not p.grouped), Variant(b_transposed=True)
    return VariantMatmul(
        p.batch, p.m, p.k, p.n, a, p.b, p.out_dtype, grouped=p.grouped, variant=transposed
    )


def _why_not(p: Dgrad, target: Target) -> str | None:
    return why_not_dgrad(p) or GEMM.why_not(_product(p), target)


def _configs(p: Dgrad, target: Target) -> list[Config]:
    return list(GEMM.configs(_product(p), target))


def _estimate(p: Dgrad, target: Target, c: Config) -> Estimate:
    return GEMM.estimate(_product(p), target, c)


def _plan(name: str, p: Dgrad, target: Target, c: Config) -> LaunchPlan:
    return GEMM.plan(name, _product(p), target, c).moved({"a": Pointer("cotangent")})


PLANNER = Planner(_why_not, _configs, _estimate, _plan)
