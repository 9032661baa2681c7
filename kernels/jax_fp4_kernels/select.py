"""The list of GPU kernels, and which of them take a problem."""

from jax_fp4_kernels import aiter, convert, cublaslt, cute, hopper, triton
from jax_fp4_kernels.kernel import Kernel
from jax_fp4_kernels.problem import Matmul, Problem
from jax_fp4_kernels.target import Target

# In order of preference.
KERNELS: tuple[Kernel, ...] = (
    *hopper.KERNELS,
    *aiter.KERNELS,
    *cute.KERNELS,
    *cublaslt.KERNELS,
    *convert.KERNELS,
    *triton.KERNELS,
)

# Other families run on Hopper, so that they can be tested there, but are not built for it.
_HOPPER_FAMILIES = ("hopper", "triton")


def is_repeatable(kernel: Kernel) -> bool:
    """Whether `kernel` gives the same bits on every run. If not, it runs only when named."""
    return kernel.name != "aiter_split_k"


def is_default(kernel: Kernel, target: Target) -> bool:
    """Whether `kernel` may be chosen on `target` without being named or tuned."""
    if target.name == "sm_90" and kernel.solves is Matmul:
        return kernel.family in _HOPPER_FAMILIES
    return is_repeatable(kernel)


def verdicts(problem: Problem, target: Target) -> list[tuple[Kernel, str | None]]:
    """Every kernel for this kind of problem, with why it refuses, or None if it takes it."""
    return [(k, k.why_not(problem, target)) for k in KERNELS if isinstance(problem, k.solves)]


def candidates(problem: Problem, target: Target, family: str | None = None) -> list[Kernel]:
    """The kernels that take `problem` on `target`, best first.

    Args:
        family: keep only this family, or the one kernel of this name. None keeps those that are
            chosen by default.
    """
    return [
        kernel
        for kernel in KERNELS
        if isinstance(problem, kernel.solves)
        and (
            is_default(kernel, target) if family is None else family in (kernel.family, kernel.name)
        )
        and kernel.why_not(problem, target) is None
    ]
