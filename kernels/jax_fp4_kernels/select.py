"""The list of GPU kernels, and the one place that ranks them for a problem."""

from collections.abc import Sequence
from typing import NamedTuple

from jax_fp4_kernels import cute, triton
from jax_fp4_kernels.core import tuning
from jax_fp4_kernels.core.kernel import Kernel
from jax_fp4_kernels.core.problem import Matmul, Problem
from jax_fp4_kernels.core.target import Feature, Target
from jax_fp4_kernels.cuda import ampere, hopper, quantize
from jax_fp4_kernels.cuda.gemm_sm80.dgrad import DGRAD
from jax_fp4_kernels.vendor import aiter, blas, cublaslt

# Of kernels that cost the same, the earlier one serves.
KERNELS: tuple[Kernel, ...] = (
    *hopper.KERNELS,
    *aiter.KERNELS,
    *cute.KERNELS,
    *cublaslt.KERNELS,
    *ampere.KERNELS,
    *blas.KERNELS,
    *quantize.KERNELS,
    DGRAD,
    *triton.KERNELS,
)

_MUCH_SLOWER = 2


class Candidate(NamedTuple):
    """A kernel, its share of a form of the problem, and why it stands where it does."""

    kernel: Kernel
    problem: Problem
    reason: str


def families() -> tuple[str, ...]:
    """The families that a product's `kernel=` may name."""
    return tuple(dict.fromkeys(k.family for k in KERNELS if k.solves is Matmul))


def verdicts(problem: Problem, target: Target) -> list[tuple[Kernel, str | None]]:
    """Every kernel for this kind of problem, with why it refuses, or None if it takes it."""
    return [(k, k.refusal(problem, target)) for k in KERNELS if isinstance(problem, k.solves)]


def as_named(target: Target, name: str | None) -> tuple[Target, str | None]:
    """The target and the name to plan with.

    Hopper has kernels of its own. So there, "ampere" means whatever an A100 would run.
    """
    if name and name.startswith("ampere") and target.has(Feature.WGMMA):
        return target.as_ampere(), None if name == "ampere" else name
    return target, name


def rank(forms: Sequence[Problem], target: Target, name: str | None = None) -> list[Candidate]:
    """The kernels that take a problem, best first: the tuned one, then by their predicted time.

    Args:
        forms: the same problem with more and then less of its work fused. Each kernel gets the
            first that it takes.
        name: keep only this family or kernel. None keeps those that may serve unasked.
    """
    usual = "it was asked for" if name else f"it is the first choice on {target.name} for this call"
    target, name = as_named(target, name)
    # "ampere" takes every call that an A100 does, so other families stand in where it refuses.
    others_may_serve = name is None or (name == "ampere" and target.has(Feature.MMA_SYNC))
    tuned = []
    found: dict[str, Candidate] = {}
    for problem in forms:
        winner = tuning.preferred(problem, target)
        for kernel, refusal in verdicts(problem, target):
            named = name in (kernel.family, kernel.name)
            unasked = others_may_serve and kernel.repeatable
            if refusal is not None or not (named or unasked):
                continue
            if kernel.name == winner:
                reason = "it was the fastest when this problem was tuned"
                tuned.append(Candidate(kernel, kernel.share(problem), reason))
            if named or kernel.is_default(problem, target):
                found.setdefault(kernel.name, Candidate(kernel, kernel.share(problem), usual))
    listed = [found[kernel.name] for kernel in KERNELS if kernel.name in found]
    ranked = tuned + sorted(listed, key=lambda c: _cost(c.kernel, c.problem, target))
    return sorted(ranked, key=lambda c: name not in (c.kernel.family, c.kernel.name))


def why_slow(kernel: Kernel, problem: Problem, target: Target) -> str | None:
    """Why a sibling of `kernel` that would be much faster does not take the problem, if so."""
    for rival, refusal in verdicts(problem, target):
        is_sibling = rival.family == kernel.family and rival.cost is not None
        if refusal is None or not is_sibling:
            continue
        if _cost(kernel, problem, target) > _MUCH_SLOWER * _cost(rival, problem, target):
            return f"{rival.name}, which is much faster for so many rows, {refusal}"
    return None


def _cost(kernel: Kernel, problem: Problem, target: Target) -> float:
    if kernel.cost is None:
        return 0
    return kernel.cost(problem, target, kernel.configs(problem, target)[0])
