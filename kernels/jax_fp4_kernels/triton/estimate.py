"""Predicts the time of a Triton product in SM clocks, from the work of its busiest SM.

The constants are fitted to an H200. Other GPUs differ by the figures in their `Target`.
"""

from dataclasses import dataclass

from jax_fp4_kernels.core.problem import Matmul, Operand, ceil_div
from jax_fp4_kernels.core.target import Feature, Target

_START = 5000  # Clocks from the launch to the first useful work.
_LAUNCH = 3500  # Clocks for each extra launch before or after the product.
_OF_PEAK_BYTES = 0.9
_LATENCY = 1300  # Clocks that one iteration's loads take to arrive.
_WARP = 17_000  # Lane-instructions that a warp spends on finding its tile and storing it.
# From sm_80 on, the CUDA kernels widen FP4 faster. This factor on the predicted time makes a Triton
# kernel run there only when they cannot.
_CUDA_KERNELS_PREFERRED = 100
L2_BYTES_PER_CLOCK = 64  # What one SM can read.


@dataclass(frozen=True)
class Work:
    """A kernel's tiling and its arithmetic for each weight of a tile.

    An SM runs `resident` programs at once, and each has `in_flight` iterations' loads under way.
    """

    block_m: int
    block_n: int
    block_k: int
    warps: int
    split_k: int
    clocks_per_weight: float
    resident: int
    in_flight: int = 1


def vector_lanes(target: Target) -> int:
    """The vector instructions that an SM or a compute unit issues in a clock, counted by lane."""
    return 128 if target.platform == "cuda" else 64


def widening_penalty(target: Target) -> int:
    return _CUDA_KERNELS_PREFERRED if target.has(Feature.MMA_SYNC) else 1


def bytes_per_element(x: Operand) -> float:
    """Of an FP4 or FP8 operand, with its block scales."""
    return 0.5 + 1 / x.format.block_size if x.is_fp4 else 1


def pass_clocks(nbytes: float, target: Target) -> float:
    """The time of one more launch, which moves this many bytes to or from memory."""
    return _LAUNCH + nbytes / (_OF_PEAK_BYTES * target.bytes_per_clock * target.sm_count)


def clocks(p: Matmul, target: Target, work: Work, launches: int) -> float:
    """The time of `work`, plus that of the `launches` that prepare its activations."""
    matrices, row_tiles = p.batch, p.batch * ceil_div(p.m, work.block_m)
    if p.grouped:
        matrices = round(p.matrices_read)
        row_tiles = max(matrices, p.m // work.block_m + matrices // 2)
    programs = ceil_div(row_tiles * ceil_div(p.n, work.block_n) * work.split_k, target.sm_count)
    steps = ceil_div(ceil_div(p.k, work.block_k), work.split_k)
    bytes_per_clock = _OF_PEAK_BYTES * target.bytes_per_clock * target.sm_count

    loop = steps * work.block_n * work.block_k * work.clocks_per_weight
    arithmetic = programs * (loop + work.warps * _WARP / vector_lanes(target))
    memory = matrices * p.n * p.k * bytes_per_element(p.b) / bytes_per_clock
    waiting = ceil_div(programs, work.resident) * steps * _LATENCY / work.in_flight
    total = _START + _LAUNCH * launches + (arithmetic**3 + memory**3 + waiting**3) ** (1 / 3)
    if work.split_k > 1:
        total += pass_clocks(8 * work.split_k * p.batch * p.m * p.n, target)
    return total
