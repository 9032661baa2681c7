"""What every kernel module provides."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from jax_fp4_kernels.plan import Plan
from jax_fp4_kernels.target import Target


class Unavailable(RuntimeError):
    """A compiler, library or code object is missing. The message says how to get it."""


class CompileError(RuntimeError):
    """A compiler rejected a kernel. The message holds its log."""


@dataclass(frozen=True)
class Kernel:
    """One way to compute one kind of problem.

    Attributes:
        name: unique, and the start of its name in a profiler.
        family: what `kernel=` calls it.
        solves: `Matmul`, `Quantize` or `Dequantize`.
        why_not: None if it takes the problem on the target, or else a sentence saying why not.
        configs: the frozen dataclasses worth timing for a problem, the default first.
        plan: compiles what one of those configurations needs. Raises `Unavailable` or
            `CompileError`.
        ran_on: the targets on whose hardware it has passed its tests.
        why_slow: a sentence saying why it stands in for a much faster kernel, if it does.
    """

    name: str
    family: str
    solves: type
    why_not: Callable[[Any, Target], str | None]
    configs: Callable[[Any, Target], Sequence[Any]]
    plan: Callable[[Any, Target, Any], Plan]
    ran_on: frozenset[str] = frozenset()
    why_slow: Callable[[Any, Target], str | None] = lambda *_: None
