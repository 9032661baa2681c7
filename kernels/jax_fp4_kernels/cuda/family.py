"""Makes the `Kernel`s of a family of CUDA matmul kernels, ranked by the cost model."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from jax_fp4_kernels.core.kernel import Kernel
from jax_fp4_kernels.core.problem import Matmul, Mlp, Problem
from jax_fp4_kernels.core.target import Target
from jax_fp4_kernels.cuda.common import activations
from jax_fp4_kernels.cuda.common.planner import Planner
from jax_fp4_kernels.cuda.moe.layer import Layer

_WORTH_TIMING = 6  # How many of the best configurations `tune` is offered.


def kernel(
    family: str,
    suffix: str,
    solves: type,
    planner: Planner,
    why_not_gpu: Callable[[Target], str | None],
    **traits: Any,
) -> Kernel:
    """The kernel `<family>_<suffix>`. `traits` are its other fields."""

    def cost(p: Problem, target: Target, config: Any) -> float:
        return planner.estimate(p, target, config).clocks(target)

    @functools.lru_cache(1024)
    def why_not(p: Problem, target: Target) -> str | None:
        staging = activations.why_not(p) if isinstance(p, Matmul) else None
        return why_not_gpu(target) or staging or planner.why_not(p, target)

    @functools.lru_cache(1024)
    def configs(p: Problem, target: Target) -> Sequence[Any]:
        ranked = sorted(planner.configs(p, target), key=functools.partial(cost, p, target))
        return tuple(ranked[:_WORTH_TIMING])

    name = f"{family}_{suffix}"
    plan = functools.partial(planner.plan, name)
    return Kernel(name, family, solves, why_not, configs, plan, cost=cost, **traits)


def kernels(
    family: str,
    planners: dict[str, Planner],
    why_not_gpu: Callable[[Target], str | None],
    is_default: Callable[[Any, Target], bool],
    ran_on: frozenset[str],
) -> tuple[Kernel, ...]:
    """A matmul kernel for each planner, and a kernel for whole layers that is made of them."""
    traits = {
        "ran_on": ran_on,
        "fuses": frozenset(
            {"bias", "function", "prologue", "saved", "rotation", "parts", "global_run"}
        ),
        "is_default": is_default,
    }
    products = [
        kernel(family, name, Matmul, d, why_not_gpu, **traits) for name, d in planners.items()
    ]
    layer = Layer(products)
    whole = Kernel(
        f"{family}_layer",
        family,
        Mlp,
        lambda p, target: why_not_gpu(target) or layer.why_not(p, target),
        layer.configs,
        layer.plan,
        ran_on,
        is_default=is_default,
    )
    return (*products, whole)
