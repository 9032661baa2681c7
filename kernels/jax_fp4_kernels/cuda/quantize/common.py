"""How the conversion kernels share out rows among threads, and how they are launched."""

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
    """Thread blocks over a stack of matrices whose rows are runs of units. See `Place`."""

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
        return ceil_div(self.rows, self.threads // self.lanes)

    @property
    def slices(self) -> int:
        return ceil_div(self.units, self.lanes * self.steps)

    @property
    def blocks(self) -> int:
        return self.batch * self.row_groups * self.slices

    @property
    def arguments(self) -> tuple[Argument, ...]:
        return i32(self.row_groups), i32(self.slices), i32(self.lanes)


def lanes_for(units: int, steps: int, limit: int) -> int:
    """Threads to a row, at `steps` units each: a power of two up to a warp, or whole warps."""
    wanted = ceil_div(units, steps)
    if wanted <= 64:  # So few would make thread blocks too small to fill an SM.
        return min(32, 1 << (wanted - 1).bit_length())
    return round_up(ceil_div(wanted, ceil_div(wanted, limit)), 32)


def is_aligned(k: int, dtype: str) -> bool:
    return k * ITEMSIZE[dtype] % 16 == 0


def launch(
    binary: Binary, symbol: str, target: Target, blocks: int, threads: int, *arguments: Argument
) -> Launch:
    dependent = target.has(Feature.PDL)
    return Launch(binary, symbol, (blocks, 1, 1), threads, arguments, dependent=dependent)


def why_not_any(problem: Quantize | Dequantize, target: Target) -> str | None:
    if target.platform != "cuda":
        return f"needs an NVIDIA GPU, got {target.name}"
    if max(problem.rows, problem.k, problem.batch) > MAX_EXTENT:
        shape = (problem.batch, problem.rows, problem.k)
        return f"needs every extent below 2^31, got {shape}"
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
        followed = False  # They are the whole plan.
        return LaunchPlan(steps(problem, target, pointers, scratch, followed), scratch.nbytes)

    return Kernel(name, "cuda", solves, why_not, lambda *_: (None,), plan, frozenset({"sm_90"}))
