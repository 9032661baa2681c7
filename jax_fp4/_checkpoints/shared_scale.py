"""Puts NVFP4 weights under one global scale, where that changes none of their values."""

from collections.abc import Sequence

import ml_dtypes
import numpy as np

from jax_fp4._arrays.array import FP4Array

_E4M3 = ml_dtypes.float8_e4m3fn
_BINADES = 18  # From E4M3's smallest subnormal to its largest value.


def find(weights: Sequence[FP4Array]) -> np.float32 | None:
    """A global scale that gives every block of `weights` exactly, or None if there is none.

    Args:
        weights: `[N, K]` with NumPy leaves.
    """
    own = np.unique(np.concatenate([_row_scales(w) for w in weights]))[::-1]
    if len(own) == 1:
        return own[0]
    sizes = np.unique(np.concatenate([_block_sizes(w).ravel() for w in weights]))
    sizes = sizes[~np.isnan(sizes)]
    powers = np.exp2(np.arange(_BINADES, -_BINADES, -1, dtype=np.float32))
    for candidate in *own, *(own[0] * powers):
        if np.array_equal((sizes / candidate).astype(_E4M3).astype(np.float64) * candidate, sizes):
            return candidate
    return None


def block_scales(w: FP4Array, shared: np.float32) -> np.ndarray:
    """The E4M3 bits that `w` has under the global scale `shared`, which `find` gave."""
    if (_row_scales(w) == shared).all():
        return np.asarray(w.scales)
    return (_block_sizes(w) / shared).astype(_E4M3).view(np.uint8)


def _row_scales(w: FP4Array) -> np.ndarray:
    return np.asarray(1 if w.global_scale is None else w.global_scale, np.float32).ravel()


def _block_sizes(w: FP4Array) -> np.ndarray:
    """Each block's scale times its global scale, exactly. It is zero for a block of zeros."""
    scales = np.asarray(w.scales).view(_E4M3).astype(np.float64)
    is_used = (np.asarray(w.data).reshape(*scales.shape, -1) & 0x77).any(-1)
    return scales * is_used * _row_scales(w)[:, None]
