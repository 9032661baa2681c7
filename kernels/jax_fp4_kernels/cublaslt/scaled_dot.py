"""A dense bfloat16 product times a factor on the device, rounded once.

XLA folds only a constant factor into cuBLAS's call. For any other it writes float32 sums, and then
passes over them again.
"""

from dataclasses import dataclass

from jax_fp4_kernels.cublaslt.product import WORKSPACE_BYTES
from jax_fp4_kernels.plan import CublasMatmul, Plan, Pointer, Scratch, Strided
from jax_fp4_kernels.problem import Buffer
from jax_fp4_kernels.target import Target

NAME = "cublaslt_scaled_dot"
_LEAST_RESULTS = 1 << 20  # A pass over fewer costs less than the workspace is worth.


@dataclass(frozen=True)
class ScaledDot:
    """`out [m, n] = a [m, k] @ b [k, n] * factor`."""

    m: int
    n: int
    k: int

    @property
    def inputs(self) -> tuple[Buffer, ...]:
        a, b = Buffer("a", "bfloat16", (self.m, self.k)), Buffer("b", "bfloat16", (self.k, self.n))
        return a, b, Buffer("factor", "float32", (1,))

    @property
    def outputs(self) -> tuple[Buffer, ...]:
        return (Buffer("out", "bfloat16", (self.m, self.n)),)


def pays(p: ScaledDot, target: Target) -> bool:
    """Only on the GPU where it has been measured."""
    aligned = p.n % 8 == p.k % 8 == 0
    return target.name == "sm_90" and aligned and p.m * p.n >= _LEAST_RESULTS


def plan(p: ScaledDot) -> Plan:
    scratch = Scratch()
    a, b, out, alpha = (Strided(Pointer(name)) for name in ("a", "b", "out", "factor"))
    workspace = scratch.take(WORKSPACE_BYTES), WORKSPACE_BYTES
    step = CublasMatmul(
        1, p.m, p.n, p.k, "bfloat16", "bfloat16", a, b, out, *workspace, alpha=alpha
    )
    return Plan((step,), scratch.nbytes)
