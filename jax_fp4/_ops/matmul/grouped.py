"""`grouped_matmul`, for mixture-of-experts layers."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jax_fp4._arrays.array import FP4Array
from jax_fp4._ops.matmul import dgrad, straight_through
from jax_fp4._ops.matmul.arguments import Arguments, checked
from jax_fp4._ops.matmul.grouped_primitive import clamped, grouped_product
from jax_fp4._ops.matmul.stacking import Operands
from jax_fp4._ops.matmul.straight_through import as_multiplied, attach, frozen, stored
from jax_fp4._ops.quantize.quantize import Quantizer
from jax_fp4._primitive.rules import explicit_sharding


def grouped_matmul(
    a: ArrayLike | FP4Array,
    b: ArrayLike | FP4Array,
    group_sizes: ArrayLike,
    *,
    bias: ArrayLike | None = None,
    quantize_a: Quantizer | str | None = None,
    quantize_b: Quantizer | str | None = None,
    out_dtype: DTypeLike | None = None,
    kernel: str | None = None,
) -> jax.Array:
    """Multiplies consecutive groups of rows by their own experts, as `jax.lax.ragged_dot` does.

    Args:
        a: `[M, K]`, sorted by expert; dense, or an `FP4Array` with blocks along K.
        b: `[G, K, N]`, an `FP4Array` with blocks along K, or dense with `quantize_b`.
        group_sizes: `[G]` integers, read on the device. Each is clamped to zero and to the rows
            that are left.
        bias: `[G, N]`.

    The other arguments, and the numerics, are those of `jax_fp4.matmul`.

    Returns:
        `[M, N]`. Rows beyond the groups are zero.

    Example:
        >>> import jax.numpy as jnp, jax_fp4
        >>> experts = jnp.ones((2, 32, 1)) * jnp.array([1, 2])[:, None, None]
        >>> w = jax_fp4.quantize(experts, "mxfp4", axis=1)
        >>> jax_fp4.grouped_matmul(jnp.ones((4, 32)), w, jnp.array([1, 2])).tolist()
        [[32.0], [64.0], [64.0], [0.0]]
    """
    arguments, dtype = checked(
        "grouped_matmul", a, b, bias, quantize_a, quantize_b, out_dtype, kernel
    )
    _check_operands(arguments)
    sizes = group_sizes if isinstance(group_sizes, jax.Array) else _from_host(group_sizes)
    if not jnp.issubdtype(sizes.dtype, jnp.integer):
        raise TypeError(
            f"grouped_matmul: `group_sizes` must be integers; got {sizes.dtype}. "
            "Cast with .astype(jnp.int32)."
        )
    if sizes.shape != arguments.b.shape[:1]:
        raise ValueError(
            f"grouped_matmul: `group_sizes` must have shape {arguments.b.shape[:1]}, one for each "
            f"expert of `b`; got {sizes.shape}."
        )
    return _grouped(arguments, sizes, dtype, kernel)


def _from_host(group_sizes: Any) -> Any:
    if any(isinstance(size, jax.Array) for size in jax.tree.leaves(group_sizes)):
        return jnp.asarray(group_sizes)
    sizes = np.asarray(group_sizes)
    # Before JAX narrows 64-bit sizes, which would wrap them around.
    return _as_int32(sizes) if np.issubdtype(sizes.dtype, np.integer) else sizes


def _as_int32(sizes: Any) -> Any:
    if sizes.dtype != np.int32:
        sizes = sizes.clip(0, min(np.iinfo(sizes.dtype).max, np.iinfo(np.int32).max))
    return sizes.astype(np.int32)


def _check_operands(arguments: Arguments) -> None:
    a, b, bias = arguments.a, arguments.b, arguments.bias
    if a.ndim != 2 or b.ndim != 3 or a.shape[1] != b.shape[1]:
        raise ValueError(
            f"grouped_matmul: `a` must be [M, K] and `b` [G, K, N]; got {a.shape} and {b.shape}. "
            "Experts stored as [G, N, K] are used as `w.mT`; for more batches, use jax.vmap."
        )
    if not isinstance(b, FP4Array) and arguments.quantize_b is None:
        raise TypeError(
            f"grouped_matmul: `b` must be an FP4Array; got dense {b.dtype}. Quantize it with "
            "jax_fp4.quantize(w, 'nvfp4', axis=-2), or pass `quantize_b`."
        )
    for name, x, axis in ("a", a, -1), ("b", b, -2):
        if isinstance(x, FP4Array) and x.axis != axis:
            raise ValueError(
                f"grouped_matmul: `{name}` must have its blocks along the contracted axis, {axis}; "
                f"got axis={x.axis} for shape {x.shape}. Quantize the dense array with "
                f"jax_fp4.quantize(x, {x.format!r}, axis={axis})."
            )
    if bias is not None and bias.shape != (b.shape[0], b.shape[2]):
        raise ValueError(
            f"grouped_matmul: `bias` must have shape {(b.shape[0], b.shape[2])}, a row for each "
            f"expert; got {bias.shape}."
        )


@functools.partial(jax.jit, static_argnums=(2, 3), inline=True)
def _grouped(arguments: Arguments, sizes: jax.Array, dtype: str, kernel: str | None) -> jax.Array:
    a, b, bias, quantize_a, quantize_b = arguments
    sizes = _as_int32(sizes)
    if sharding := explicit_sharding(sizes):
        sizes = jax.sharding.reshard(sizes, sharding.update(spec=jax.P()))
    experts = stored(b) if quantize_b is None else frozen(b, quantize_b, axis=-2)
    if quantize_a is None or quantize_a.key is None:
        request, a_global = straight_through.in_kernel("grouped_matmul", a, quantize_a)
        out = grouped_product(Operands(a, experts, a_global, bias), sizes, dtype, request, kernel)
    else:
        operands = Operands(as_multiplied(a, quantize_a), experts, bias=bias)
        out = grouped_product(operands, sizes, dtype, None, kernel)

        def along_a(tangent: jax.Array, experts: FP4Array, sizes: jax.Array) -> jax.Array:
            linear = Operands(tangent, experts)
            return grouped_product(linear, sizes, dtype, None, dgrad.kernel_for_tangents(kernel))

        out = attach(along_a, out, a, experts, sizes)
    return out if quantize_b is None else attach(_along_b, out, b, a, quantize_a, sizes)


def _along_b(
    tangent: jax.Array, a: Any, quantizer: Quantizer | None, sizes: jax.Array
) -> jax.Array:
    a = as_multiplied(a, quantizer)
    a = a.dequantize() if isinstance(a, FP4Array) else a
    if a.dtype != tangent.dtype:
        a, tangent = a.astype(jnp.float32), tangent.astype(jnp.float32)
    return lax.ragged_dot(
        a, tangent, clamped(sizes, a.shape[0]), preferred_element_type=jnp.float32
    )
