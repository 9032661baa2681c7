"""The backward pass through frozen weights, as the GEMM's product with their transpose."""

from jax_fp4_kernels.core.estimate import Estimate
from jax_fp4_kernels.core.plan import LaunchPlan, Pointer
from jax_fp4_kernels.core.problem import Dgrad, Operand
from jax_fp4_kernels.core.target import Target
from jax_fp4_kernels.cuda.common.family import Design
from jax_fp4_kernels.cuda.common.role import LayerMatmul, Role
from jax_fp4_kernels.cuda.gemm_sm80.dgrad import why_not_operands
from jax_fp4_kernels.cuda.gemm_sm90 import choice, estimate, gemm

# A global scale for each row makes decoding dearer. With more rows, dequantising once costs less.
_MOST_ROWS_WITH_ROW_SCALES = 2048


def is_default(p: Dgrad, target: Target) -> bool:
    return p.grouped or p.b.global_scale != "row" or p.m <= _MOST_ROWS_WITH_ROW_SCALES


def _product(p: Dgrad) -> LayerMatmul:
    a, role = Operand(p.dtype, batched=not p.grouped), Role(transposed=True)
    return LayerMatmul(p.batch, p.m, p.k, p.n, a, p.b, p.out_dtype, grouped=p.grouped, role=role)


def _why_not(p: Dgrad, target: Target) -> str | None:
    return why_not_operands(p) or choice.why_not_gemm(_product(p), target)


def _configs(p: Dgrad, target: Target) -> list[gemm.Config]:
    return choice.gemm_configs(_product(p), target)


def _estimate(p: Dgrad, target: Target, config: gemm.Config) -> Estimate:
    return estimate.of_gemm(_product(p), target, config)


def _plan(name: str, p: Dgrad, target: Target, config: gemm.Config) -> LaunchPlan:
    return gemm.plan(name, _product(p), target, config).moved({"a": Pointer("cotangent")})


DESIGN = Design(_why_not, _configs, _estimate, _plan)
