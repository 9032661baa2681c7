"""How the conversion kernels divide rows among threads, and how they are launched."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from jax_fp4_kernels.core.kernel import Kernel
from jax_fp4_kernels.core.plan import (
    Argument,
    Binary,
    Launch,
    LaunchPlan,
    Pointer,
    Scratch,
    Step,
    i32,
)
from jax_fp4_kernels.core.problem import ITEMSIZE, Dequantize, Quantize, ceil_div, round_up
from jax_fp4_kernels.core.target import Feature, Target

# Rows, K and the number of thread blocks are 32-bit arguments; only addresses take 64 bits.
MAX_EXTENT = 2**31 - 256


@dataclass(frozen=True)
class Tiling:
    """How CTAs cover a stack of matrices. It is the host's side of `ThreadPosition` in device.cuh.

    Attributes:
        batch, rows: the matrices, and the rows of each.
        units: the units in a row. A unit is the run of elements that a thread takes at once.
        lanes: the threads of a CTA that share one row.
        steps: the units that each thread takes, one after another.
    """

    batch: int
    rows: int
    units: int
    lanes: int
    steps: int

    @property
    def threads(self) -> int:
        if self.lanes > 32:
            return self.lanes
        return min(256, round_up(self.rows * self.lanes, 32))

    @property
    def row_groups(self) -> int:
        """The CTAs that divide a matrix's rows."""
        return ceil_div(self.rows, self.threads // self.lanes)

    @property
    def slices(self) -> int:
        """The CTAs that divide one row."""
        return ceil_div(self.units, self.lanes * self.steps)

    @property
    def ctas(self) -> int:
        return self.batch * self.row_groups * self.slices

    @property
    def arguments(self) -> tuple[Argument, ...]:
        return i32(self.row_groups), i32(self.slices), i32(self.lanes)


def lanes_for(units: int, steps: int, limit: int) -> int:
    """The threads for a row if each takes `steps` units: a power of two, or whole warps."""
    wanted = ceil_div(units, steps)
    if wanted <= 64:  # A CTA of its own for so short a row would be too small to fill an SM.
        return min(32, 1 << (wanted - 1).bit_length())
    return round_up(ceil_div(wanted, ceil_div(wanted, limit)), 32)


def is_aligned(k: int, dtype: str) -> bool:
    return k * ITEMSIZE[dtype] % 16 == 0


def launch(
    binary: Binary, symbol: str, target: Target, ctas: int, threads: int, *arguments: Argument
) -> Launch:
    dependent = target.has(Feature.PDL)
    return Launch(binary, symbol, (ctas, 1, 1), threads, arguments, dependent=dependent)


def why_not_any(problem: Quantize | Dequantize, target: Target) -> str | None:
    if target.platform != "cuda":
        return f"needs an NVIDIA GPU, got {target.name}"
    if max(problem.rows, problem.k, problem.batch) > MAX_EXTENT:
        shape = (problem.batch, problem.rows, problem.k)
        return f"needs every dimension below 2^31, got {shape}"
    return None


def conversion_kernel(
    name: str,
    solves: type,
    why_not: Callable[[Any, Target], str | None],
    steps: Callable[[Any, Target, Mapping[str, Pointer], Scratch, bool], tuple[Step, ...]],
) -> Kernel:
    """The kernel that runs `steps` on the problem's own buffers. It has nothing to tune."""

    def plan(problem: Quantize | Dequantize, target: Target, config: None) -> LaunchPlan:
        pointers = {b.name: Pointer(b.name) for b in (*problem.inputs, *problem.outputs)}
        scratch = Scratch()
        has_successor = False  # These launches are the whole plan.
        return LaunchPlan(steps(problem, target, pointers, scratch, has_successor), scratch.nbytes)

    return Kernel(name, "cuda", solves, why_not, lambda *_: (None,), plan, frozenset({"sm_90"}))
