"""Runs a model through `intercept`, and compares it with itself on the oracle's dense weights."""

import jax
import jax.numpy as jnp
import numpy as np

import jax_fp4
import oracle
from jax_fp4_kernels.core.problem import Mlp

TF32 = 4e-3  # The tolerance of float32 programs on a GPU, whose products may keep only TF32's bits.


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def parameters(**shapes):
    """Vectors near 1, and matrices `[..., K, N]` that keep the size of their input."""
    made = {name: normal(*shape, seed=i + 1) for i, (name, shape) in enumerate(shapes.items())}
    return {n: 1 + x / 4 if x.ndim == 1 else x * x.shape[-2] ** -0.5 for n, x in made.items()}


def _is_fp4(x):
    return isinstance(x, jax_fp4.FP4Array)


def widened(tree):
    return jax.tree.map(
        lambda w: np.float32(oracle.values(w)) if _is_fp4(w) else w, tree, is_leaf=_is_fp4
    )


def packed(f, params, *args, format="nvfp4", **options):
    """`quantize_for`'s weights, but with random bytes, which need no quantiser to be compiled."""
    types = jax.eval_shape(
        lambda params: jax_fp4.quantize_for(f, params, *args, format=format, **options), params
    )
    rng = np.random.default_rng(0)

    def filled(kind, dense):
        if not _is_fp4(kind):
            return dense
        size = np.sqrt(np.mean(np.square(np.asarray(dense, np.float32)))) / 3
        unit = 0x38 if format == "nvfp4" else 127 + round(np.log2(size))
        leaves = [
            rng.integers(0, 256, kind.data.shape, np.uint8),
            rng.integers(unit - 1, unit + 1, kind.scales.shape, np.uint8),
        ]
        if kind.global_scale is not None:
            leaves.append(np.asarray(size * rng.uniform(0.5, 1.5, kind.global_scale.shape), "f4"))
        return jax.tree.unflatten(jax.tree.structure(kind), leaves)

    return jax.tree.map(filled, types, params, is_leaf=_is_fp4)


def assert_close(got, want, tolerance=2e-5):
    assert jax.tree.structure(got) == jax.tree.structure(want)
    for x, y in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        assert (x.shape, x.dtype) == (y.shape, y.dtype)
        x, y = np.asarray(x, np.float64), np.asarray(y, np.float64)
        assert np.linalg.norm(x - y) <= tolerance * np.linalg.norm(y) < np.inf


def check(f, params, *args, transform=lambda f: f, tolerance=2e-5, **options):
    """Asserts that `transform(f)` gives the same values with and without `intercept`."""
    small = packed(f, params, *args, **options)
    got = jax.jit(transform(jax_fp4.intercept(f)))(small, *args)
    with jax.default_matmul_precision("highest"):
        want = jax.jit(transform(f))(widened(small), *args)
    assert_close(got, want, tolerance)


def steps(problem):
    """What a problem fuses, as words."""
    if isinstance(problem, Mlp):
        return f"{'routed ' * bool(problem.routing)}{steps(problem.up)} > {steps(problem.down)}"
    function = problem.epilogue.function
    words = [
        problem.prologue and ("norm" if problem.prologue.sums else "prologue"),
        problem.saved and "saved",
        problem.rotation and "rotation",
        f"{len(problem.parts) or 1}",
        problem.epilogue.bias and "bias",
        function and (function.pairing or "function"),
    ]
    return " ".join(filter(None, words))


def rms_norm(x, gain):
    wide = x.astype(jnp.float32)
    return gain * (wide * jax.lax.rsqrt(jnp.mean(wide * wide, -1, keepdims=True) + 1e-5)).astype(
        x.dtype
    )


def mlp(w, x):
    h = rms_norm(x, w["gain"])
    return x + (jax.nn.silu(h @ w["gate"]) * (h @ w["up"])) @ w["down"]


MLP = parameters(gain=(64,), gate=(64, 128), up=(64, 128), down=(128, 64))
FUSED_MLP = "norm 2 halves > 1 function"
