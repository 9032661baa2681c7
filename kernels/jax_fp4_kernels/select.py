"""The list of GPU kernels, and the one place that ranks them for a problem."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from jax_fp4_kernels import cute, triton
from jax_fp4_kernels.core import tuning
from jax_fp4_kernels.core.kernel import Kernel
from jax_fp4_kernels.core.problem import Matmul, Problem
from jax_fp4_kernels.core.target import Feature, Target
from jax_fp4_kernels.cuda import ampere, hopper, quantize
from jax_fp4_kernels.cuda.gemm_sm80.dgrad import DGRAD
from jax_fp4_kernels.vendor import aiter, blas, cublaslt, hipblaslt

# If two kernels have the same cost, the earlier one is chosen.
KERNELS: tuple[Kernel, ...] = (
    *hopper.KERNELS,
    *aiter.KERNELS,
    *cute.KERNELS,
    *cublaslt.KERNELS,
    *ampere.KERNELS,
    *blas.KERNELS,
    hipblaslt.GEMM,
    *quantize.KERNELS,
    DGRAD,
    *triton.KERNELS,
)

_MUCH_SLOWER = 2


class Candidate(NamedTuple):
    """A kernel, the part of the problem that it would compute, and the reason for its rank."""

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


def predict(forms: Sequence[Problem], target: Target, name: str | None = None) -> list[Candidate]:
    """The kernels that take a problem, in the order of their predicted time.

    Args:
        forms: the same problem with more and then less of its work fused. Each kernel gets the
            first that it takes.
        name: keep only this family or kernel. None keeps the default kernels.
    """
    reason = (
        "it was asked for" if name else f"it is the first choice on {target.name} for this call"
    )
    target, name = as_named(target, name)
    found: dict[str, Candidate] = {}
    for kernel, problem in _allowed(forms, target, name):
        if _is_named(kernel, name) or kernel.is_default(problem, target):
            found.setdefault(kernel.name, Candidate(kernel, kernel.share(problem), reason))
    listed = [found[kernel.name] for kernel in KERNELS if kernel.name in found]
    listed.sort(key=lambda c: cost(c.kernel, c.problem, target))
    return _by_precedence(listed, forms[0], target, name)


def rank(forms: Sequence[Problem], target: Target, name: str | None = None) -> list[Candidate]:
    """As `predict`, but a kernel that won when it was tuned or measured comes first."""
    predicted = predict(forms, target, name)
    target, name = as_named(target, name)
    tuned = [
        Candidate(kernel, kernel.share(problem), "it was the fastest when this problem was tuned")
        for kernel, problem in _allowed(forms, target, name)
        if kernel.name == tuning.preferred(problem, target)
    ]
    measured = [
        c._replace(reason="it was the fastest on this GPU when such a call was first made")
        for c in predicted
        if c.kernel.name == tuning.measured(c.problem, target)
    ]
    ranked = [
        *tuned,
        *measured,
        *(c for c in predicted if c.kernel not in (m.kernel for m in measured)),
    ]
    return _by_precedence(ranked, forms[0], target, name)


def copies_result(kernel: Kernel, problem: Problem, target: Target) -> bool:
    """Whether `kernel` would write a float32 copy of a 16-bit result, which another can avoid.

    That counts only on GPUs with FP4 hardware, for which our own GEMM is tuned. On older ones, the
    vendor's GEMM is predicted to be up to twice as fast even with the copy.
    """
    if not isinstance(problem, Matmul) or problem.out_dtype == "float32":
        return False
    leaves_steps = kernel.share(problem) != problem or kernel.needs_sums(problem, target)
    return leaves_steps and target.has(Feature.SCALED_MMA)


def _by_precedence(
    candidates: Sequence[Candidate], problem: Problem, target: Target, name: str | None
) -> list[Candidate]:
    """Moves the named kernels to the front, and those that copy the result to the back."""
    return sorted(
        candidates,
        key=lambda c: (not _is_named(c.kernel, name), copies_result(c.kernel, problem, target)),
    )


def _is_named(kernel: Kernel, name: str | None) -> bool:
    return name in (kernel.family, kernel.name)


def _allowed(
    forms: Sequence[Problem], target: Target, name: str | None
) -> Iterator[tuple[Kernel, Problem]]:
    """Each kernel that `name` allows, with each form that it takes."""
    # "ampere" takes every call that an A100 does, so other families serve what it refuses.
    others_may_serve = name is None or (name == "ampere" and target.has(Feature.MMA_SYNC))
    for problem in forms:
        for kernel, refusal in verdicts(problem, target):
            is_allowed = _is_named(kernel, name) or (others_may_serve and kernel.repeatable)
            if refusal is None and is_allowed:
                yield kernel, problem


def why_slow(kernel: Kernel, problem: Problem, target: Target) -> str | None:
    """If a much faster kernel of the same family refuses the problem, the reason why."""
    for rival, refusal in verdicts(problem, target):
        is_sibling = rival.family == kernel.family and rival.cost is not None
        if refusal is None or not is_sibling:
            continue
        if cost(kernel, problem, target) > _MUCH_SLOWER * cost(rival, problem, target):
            return f"{rival.name}, which is much faster for so many rows, {refusal}"
    return None


def cost(kernel: Kernel, problem: Problem, target: Target) -> float:
    """The predicted time of the kernel's first configuration, or 0 if it has no cost model."""
    if kernel.cost is None:
        return 0
    return kernel.cost(problem, target, kernel.configs(problem, target)[0])
