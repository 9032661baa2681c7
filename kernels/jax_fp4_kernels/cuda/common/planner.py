"""What each CUDA matmul kernel's folder provides."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from jax_fp4_kernels.core.estimate import Estimate
from jax_fp4_kernels.core.plan import LaunchPlan
from jax_fp4_kernels.core.target import Target


@dataclass(frozen=True)
class Planner:
    """The host's side of one CUDA source file. cuda/family.py makes `Kernel`s from it.

    Attributes:
        why_not: None if the kernel can compute the problem, or else a sentence saying why not.
        configs: every configuration that fits the problem, in no particular order.
        estimate: counts one configuration's work for the cost model.
        plan: compiles one configuration. Its first argument is the name of the kernel's symbol.
    """

    why_not: Callable[[Any, Target], str | None]
    configs: Callable[[Any, Target], Sequence[Any]]
    estimate: Callable[[Any, Target, Any], Estimate]
    plan: Callable[[str, Any, Target, Any], LaunchPlan]
