"""Random operands whose float64 product is cheap to compute. It uses only NumPy.

Each row of an operand is one of a small pool of random rows, picked at random. A kernel sees
random bits and varied scales, while the whole product is a look-up in the product of two pools.
Activations that a contender will quantise lie on that format's grid, so quantising is exact.
"""

import functools
from dataclasses import dataclass

import numpy as np
from ml_dtypes import bfloat16, float4_e2m1fn, float8_e4m3fn

from jax_fp4._cli.bench.cases import Case
from jax_fp4_kernels.core.format import FORMATS
from jax_fp4_kernels.core.problem import ceil_div

TOLERANCE = 0.02  # The largest `relative_error` allowed. Rounding to bfloat16 gives up to 0.004.
# Rounding NVFP4 weights to E4M3 moves each by about 3%, and the worst result by about 0.1.
ROUNDED_TOLERANCE = 0.2
GLOBAL_SCALE = 2.0**-14  # It makes NVFP4 weights about 0.02, as the MXFP4 weights are.

_POOL = 127
_ROWS_CHECKED = 256


@dataclass(frozen=True)
class Pool:
    """Rows as exact `values`, and for FP4 as unpacked `codes` and `scales` too."""

    values: np.ndarray
    codes: np.ndarray
    scales: np.ndarray

    @property
    def packed(self) -> np.ndarray:
        return self.codes[:, ::2] | self.codes[:, 1::2] << 4


@functools.cache
def pool(kind: str, k: int, seed: int = 0) -> Pool:
    """`kind` is "dense" (normal, in bfloat16), "fp8", "mxfp4" or "nvfp4"."""
    rng = np.random.default_rng(seed)
    if kind not in FORMATS:
        values = rng.standard_normal((_POOL, k), np.float32)
        if kind == "fp8":
            values[:, 0] = 7.0  # The row's maximum, which makes its scale exactly 1 / 64.
            values = (64 * values.clip(-7, 7)).astype(float8_e4m3fn).astype(np.float32) / 64
        return Pool(values.astype(bfloat16).astype(np.float64), np.empty(0), np.empty(0))
    block = FORMATS[kind].block_size
    blocks = ceil_div(k, block)
    codes = rng.integers(0, 16, (_POOL, blocks * block), np.uint8)
    codes[:, ::block] |= 7  # With a 6 in each block, every rule finds the block's scale again.
    codes[:, k:] = 0
    if not FORMATS[kind].has_global_scale:
        scales, factor = rng.integers(118, 122, (_POOL, blocks), np.uint8), 1.0
    else:
        scales, factor = rng.integers(0x60, 0x7F, (_POOL, blocks), np.uint8), GLOBAL_SCALE
        scales[:, 0] = 0x7E
    steps = factor * scales.view(FORMATS[kind].scale_dtype).astype(np.float64)
    values = codes.view(float4_e2m1fn).astype(np.float64) * steps.repeat(block, axis=1)
    return Pool(values[:, :k], codes, scales)


def picks(batch: int, rows: int, seed: int = 0) -> np.ndarray:
    """Which row of the pool each row of a `[batch, rows, K]` operand is."""
    return np.random.default_rng(seed).integers(0, _POOL, (batch, rows))


def activations(case: Case, kind: str, batch: int) -> tuple[Pool, np.ndarray]:
    return pool(kind, case.k, seed=1), picks(batch, case.m, seed=1)


def weights(case: Case) -> tuple[Pool, np.ndarray]:
    return pool(case.format, case.k), picks(case.batch, case.n)


def checked_rows(rows: int) -> np.ndarray:
    """Every row of a small result, or a sample of a large one that includes both ends."""
    return np.linspace(0, rows - 1, min(rows, _ROWS_CHECKED)).round().astype(int)


@functools.cache
def pool_product(kind: str, format: str, k: int) -> np.ndarray:
    return pool(kind, k, seed=1).values @ pool(format, k).values.T


def product(case: Case, kind: str) -> np.ndarray:
    """The checked rows of `a @ w.T`, as `[batch, rows, n]`."""
    rows = activations(case, kind, case.batch)[1][:, checked_rows(case.m)]
    return pool_product(kind, case.format, case.k)[rows[..., None], weights(case)[1][:, None]]


def routing(case: Case, tokens: int) -> tuple[np.ndarray, np.ndarray]:
    """For each token, `case.chosen` different experts at random, and factors that sum to 1."""
    rng = np.random.default_rng(0)
    experts = rng.random((tokens, case.batch)).argsort(axis=1)[:, : case.chosen]
    factors = rng.uniform(0.5, 1, experts.shape)
    return experts.astype(np.int32), np.float32(factors / factors.sum(axis=1, keepdims=True))


def group_sizes(case: Case) -> np.ndarray:
    """How many rows each expert gets."""
    rows = case.m * case.chosen if case.set == "layers" else case.m
    experts = routing(case, ceil_div(rows, case.chosen))[0].ravel()[:rows]
    return np.bincount(experts, minlength=case.batch).astype(np.int32)


def bytes_read(case: Case, nbytes: int) -> int:
    """How much of `nbytes` of weights one call reads. It skips experts that get no row."""
    if case.chosen == 1:
        return nbytes
    return nbytes * int(np.count_nonzero(group_sizes(case))) // case.batch


def grouped_product(case: Case) -> np.ndarray:
    """The checked rows of a grouped product."""
    checked = checked_rows(case.m)
    experts = np.arange(case.batch).repeat(group_sizes(case))[checked]
    rows = activations(case, "dense", 1)[1][0, checked]
    return pool_product("dense", case.format, case.k)[rows[:, None], weights(case)[1][experts]]
