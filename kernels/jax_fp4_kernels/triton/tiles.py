"""Tile shapes and split-K for the Triton GEMM, chosen from the problem's shape."""

from dataclasses import dataclass, replace

from jax_fp4_kernels.core.problem import Matmul, ceil_div
from jax_fp4_kernels.core.target import Feature, Target
from jax_fp4_kernels.triton.product import is_pair


@dataclass(frozen=True)
class Config:
    """A program's tile of rows of `a`, rows of `b` and K, and how many programs share K.

    `splits` is a run-time argument, so changing it compiles nothing.
    """

    block_m: int
    block_n: int
    block_k: int
    warps: int
    stages: int
    split_k: int = 1


# Each table is in order of block_m. A short tile is bound by memory, so it takes long steps
# along K; a tall one by the MMA, so it spends its registers on sums.
_DECODE = {
    "cuda": (Config(16, 64, 256, 4, 3), Config(64, 64, 128, 4, 3), Config(128, 128, 64, 8, 3)),
    "rocm": (Config(16, 64, 256, 4, 2), Config(64, 64, 128, 4, 2), Config(128, 128, 64, 8, 2)),
}
# float16 and float32 activations come as two matrices, which take twice the room.
_DECODE_PAIR = {
    "cuda": (Config(16, 64, 128, 4, 3), Config(64, 128, 64, 8, 3)),
    "rocm": (Config(16, 64, 128, 4, 2), Config(64, 128, 64, 8, 2)),
}
# These GPUs have registers only for short steps, with one matrix of activations or with two.
_DECODE_WMMA = (Config(16, 64, 128, 4, 2), Config(64, 128, 64, 8, 2))
_DECODE_WITHOUT_MMA = (Config(16, 64, 32, 4, 1), Config(64, 64, 32, 8, 1))
_NATIVE = {
    # With a smaller tile, Triton silently leaves tcgen05's block-scaled form.
    "sm_100": (Config(128, 128, 256, 8, 3),),
    "sm_120": (Config(32, 128, 256, 8, 3), Config(128, 128, 128, 8, 3)),
    "gfx950": (Config(16, 64, 256, 4, 2), Config(64, 128, 256, 4, 2), Config(128, 128, 256, 8, 2)),
}
_NATIVE |= {"sm_103": _NATIVE["sm_100"], "sm_110": _NATIVE["sm_100"], "sm_121": _NATIVE["sm_120"]}
# FP8 by MXFP4. Triton has no such instruction for sm_120.
_NATIVE_FP8 = {
    **dict.fromkeys(("sm_100", "sm_103", "sm_110"), (Config(128, 128, 128, 8, 3),)),
    "gfx950": (Config(16, 64, 256, 4, 2), Config(64, 128, 256, 4, 2), Config(128, 128, 128, 8, 2)),
}
_SHORTEST_SPLIT = 512  # Less of K than this does not repay writing and adding the partial sums.
# By how an AMD GPU's name starts, so that a Radeon's smaller siblings are known too.
_AMD_UNITS = {
    "gfx90a": "mfma2",
    "gfx942": "mfma3",
    "gfx950": "mfma4",
    "gfx110": "wmma1",
    "gfx115": "wmma1",
    "gfx120": "wmma2",
}


def mma_kind(target: Target) -> str | None:
    """What multiplies bfloat16, as device/fragments.py names it, or None if that is unknown."""
    if target.platform == "cuda":
        return "mma" if target.has(Feature.MMA_SYNC) else "fma"
    return _AMD_UNITS.get(target.name[:6])


def is_native(p: Matmul, target: Target) -> bool:
    """Whether the block-scaled instruction serves: both operands in a format that it has."""
    if p.a_values == "fp8":
        return target.name in _NATIVE_FP8 and p.b.dtype == "mxfp4"
    has_format = target.platform == "cuda" or p.a_values == "mxfp4"
    return target.name in _NATIVE and p.a_values == p.b.dtype and has_format


def _table(p: Matmul, target: Target) -> tuple[Config, ...]:
    if is_native(p, target):
        return (_NATIVE_FP8 if p.a.dtype == "fp8" else _NATIVE)[target.name]
    unit = mma_kind(target)
    if unit in ("fma", None):
        return _DECODE_WITHOUT_MMA
    if unit in ("wmma1", "wmma2"):
        return _DECODE_WMMA
    return (_DECODE_PAIR if is_pair(p) else _DECODE)[target.platform]


def configs(p: Matmul, target: Target) -> list[Config]:
    """The default, then the same tile with other splits, then the neighbouring tiles."""
    table = _table(p, target)
    rows = ceil_div(p.m, p.batch) if p.grouped else p.m
    best = next((i for i, tile in enumerate(table) if tile.block_m >= rows), len(table) - 1)
    default = _split(p, target, table[best])
    others = [_split(p, target, tile) for tile in table[max(best - 1, 0) : best + 2]]
    splits = [_split(p, target, default, n) for n in (1, default.split_k // 2, 2 * default.split_k)]
    return list(dict.fromkeys([default, *splits, *others]))


def _split(p: Matmul, target: Target, tile: Config, wanted: int | None = None) -> Config:
    """`tile` with about `wanted` splits, by default enough to fill the GPU. None is left empty."""
    if p.grouped:
        return tile
    if wanted is None:
        tiles = p.batch * ceil_div(p.m, tile.block_m) * ceil_div(p.n, tile.block_n)
        resident = 1 if tile.block_m >= 128 else 4  # Short tiles hide latency behind each other.
        wanted = min(resident * target.sm_count // tiles, p.k // _SHORTEST_SPLIT, 16)
    steps = ceil_div(p.k, tile.block_k)
    return replace(tile, split_k=ceil_div(steps, ceil_div(steps, max(wanted, 1))))
