"""Makes the `Kernel`s of a family of CUDA matmul kernels, ranked by the cost model."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from jax_fp4_kernels.core.estimate import Estimate
from jax_fp4_kernels.core.kernel import Kernel
from jax_fp4_kernels.core.plan import LaunchPlan
from jax_fp4_kernels.core.problem import GatedMlp, Matmul, Problem
from jax_fp4_kernels.core.target import Target
from jax_fp4_kernels.cuda.moe.layer import Layer

_WORTH_TIMING = 6


@dataclass(frozen=True)
class Design:
    """A kernel's source, apart from the family that names it. `plan` takes that name first."""

    why_not: Callable[[Any, Target], str | None]
    configs: Callable[[Any, Target], Sequence[Any]]
    estimate: Callable[[Any, Target, Any], Estimate]
    plan: Callable[[str, Any, Target, Any], LaunchPlan]


def kernel(
    family: str,
    suffix: str,
    solves: type,
    design: Design,
    why_not_gpu: Callable[[Target], str | None],
    **traits: Any,
) -> Kernel:
    """`traits` are the rest of its fields."""

    def cost(p: Problem, target: Target, config: Any) -> float:
        return design.estimate(p, target, config).clocks(target)

    @functools.lru_cache(1024)
    def why_not(p: Problem, target: Target) -> str | None:
        return why_not_gpu(target) or design.why_not(p, target)

    @functools.lru_cache(1024)
    def configs(p: Problem, target: Target) -> Sequence[Any]:
        ranked = sorted(design.configs(p, target), key=functools.partial(cost, p, target))
        return tuple(ranked[:_WORTH_TIMING])

    name = f"{family}_{suffix}"
    plan = functools.partial(design.plan, name)
    return Kernel(name, family, solves, why_not, configs, plan, cost=cost, **traits)


def kernels(
    family: str,
    designs: dict[str, Design],
    why_not_gpu: Callable[[Target], str | None],
    is_default: Callable[[Any, Target], bool],
    ran_on: frozenset[str],
) -> tuple[Kernel, ...]:
    """A matmul kernel for each design, and one for whole layers that is made of those."""
    traits = {
        "ran_on": ran_on,
        "fuses": frozenset({"bias", "activation"}),
        "is_default": is_default,
    }
    products = [
        kernel(family, name, Matmul, d, why_not_gpu, **traits) for name, d in designs.items()
    ]
    layer = Layer(products)
    whole = Kernel(
        f"{family}_layer",
        family,
        GatedMlp,
        lambda p, target: why_not_gpu(target) or layer.why_not(p, target),
        layer.configs,
        layer.plan,
        ran_on,
        is_default=is_default,
    )
    return (*products, whole)
