"""What every kernel module provides."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from jax_fp4_kernels.core.plan import LaunchPlan
from jax_fp4_kernels.core.problem import Matmul, Problem
from jax_fp4_kernels.core.target import Target


class Unavailable(RuntimeError):
    """A compiler, library or code object is missing. The message says how to get it."""


class CompileError(RuntimeError):
    """A compiler rejected a kernel. The message holds its log."""


@dataclass(frozen=True)
class Kernel:
    """One way to compute one kind of problem. It says what it supports, and `select` ranks it.

    Attributes:
        name: unique, and the start of its name in a profiler.
        family: the name of its group of kernels, which `kernel=` also takes.
        solves: one of the classes in `problem.Problem`.
        why_not: None if it can compute the problem on the target, however slowly, or else a
            sentence saying why not.
        configs: the frozen dataclasses worth timing for a problem, the default first.
        plan: compiles what one of those configurations needs. Raises `Unavailable` or
            `CompileError`.
        ran_on: the targets on whose hardware it has passed its tests.
        fuses: the names of the optional features that it supports. They are steps of `Epilogue`,
            and "prologue", "saved", "rotation", "parts" and "global_run". It never gets any other.
        cost: the predicted time of a configuration, in SM clocks. It is also asked about problems
            that `why_not` refuses. A kernel without one is preferred wherever it is a default.
        is_default: whether it may be chosen without being named by `kernel=` or by `tune`.
        needs_sums: whether it must write float32 sums for another launch to finish.
        repeatable: whether it gives the same bits on every run. If not, it runs only when named.
    """

    name: str
    family: str
    solves: type
    why_not: Callable[[Any, Target], str | None]
    configs: Callable[[Any, Target], Sequence[Any]]
    plan: Callable[[Any, Target, Any], LaunchPlan]
    ran_on: frozenset[str] = frozenset()
    fuses: frozenset[str] = frozenset()
    cost: Callable[[Any, Target, Any], float] | None = None
    is_default: Callable[[Any, Target], bool] = lambda *_: True
    needs_sums: Callable[[Any, Target], bool] = lambda *_: False
    repeatable: bool = True

    def share(self, problem: Problem) -> Problem:
        """`problem` without the epilogue steps that must follow this kernel unfused."""
        return problem.fusing(self.fuses) if isinstance(problem, Matmul) else problem

    def refusal(self, problem: Problem, target: Target) -> str | None:
        """Why it cannot compute `self.share(problem)`, or None if it can."""
        if isinstance(problem, Matmul):
            steps = [s for s in ("prologue", "saved", "rotation", "parts") if getattr(problem, s)]
            for step in steps + ["global_run"] * (problem.b.global_run > 1):
                if step not in self.fuses:
                    return f"does not fuse a problem's `{step}`"
        share = self.share(problem)
        reason = self.why_not(share, target)
        if reason is None or share == problem:
            return reason
        assert isinstance(problem, Matmul)
        left = " or ".join(problem.epilogue.split(self.fuses)[1].steps)
        return self.why_not(problem, target) or f"fuses no {left}, and {reason}"
