"""Compares an intercepted function with itself on the oracle's dense values."""

import zlib

import jax
import numpy as np

import jax_fp4
import oracle
from jax_fp4 import FP4Array, lora


def normal(*shape, seed=0):
    """Float32 whose size varies from block to block."""
    seed += zlib.crc32(bytes(str(shape), "ascii"))
    return oracle.random_dense(seed, shape, np.float32)[0] / 8


def is_packed(x):
    return isinstance(x, FP4Array | lora.Adapted | jax_fp4.Transformed)


def widened(tree):
    """`tree` with the oracle's values for each FP4Array."""

    def values(w):
        return oracle.values(w).astype(np.float32) if isinstance(w, FP4Array) else w

    return jax.tree.map(values, tree, is_leaf=is_packed)


def block_axes(tree):
    """The block axis of each packed weight, by path."""
    pairs = jax.tree.leaves_with_path(tree, is_leaf=is_packed)
    named = {jax.tree_util.keystr(path, simple=True, separator="/"): x for path, x in pairs}
    return {name: x.axis for name, x in named.items() if is_packed(x)}


def assert_close(got, want, tolerance=1e-4):
    assert jax.tree.structure(got) == jax.tree.structure(want)
    for x, y in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        assert (x.shape, x.dtype) == (y.shape, y.dtype)
        x, y = np.asarray(x, np.float64), np.asarray(y, np.float64)
        assert np.nanmax(np.abs(y)) > 0
        np.testing.assert_allclose(x, y, rtol=0, atol=tolerance * np.nanmax(np.abs(y)))


def check(f, params, *args, transform=lambda f: f, **options):
    """Quantises for `f`, and runs it. The test fails on any fallback. Returns the weights."""
    small = jax_fp4.quantize_for(f, params, *args, **{"format": "nvfp4", **options})
    with jax.default_matmul_precision("highest"):
        got = jax.jit(transform(jax_fp4.intercept(f)))(small, *args)
        assert_close(got, jax.jit(transform(f))(widened(small), *args))
    return small
