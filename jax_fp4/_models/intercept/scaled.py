"""JAX's own block-scaled products, `lax.scaled_dot` and `jax.nn.scaled_matmul`, on our kernels."""

import weakref
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn, jaxprs_in_params

from jax_fp4._arrays.array import FP4Array
from jax_fp4._arrays.formats import DENSE_DTYPES
from jax_fp4._ops.matmul.einsum import dot_general
from jax_fp4_kernels.core.format import FORMATS, Format

_PRIMITIVES = ("scaled_dot", "scaled_matmul_wrapper")
_SCALED_MATMUL = ((2,), (2,)), ((0,), (0,))  # It multiplies `[B, M, K]` by `[B, N, K]`.
_searched: weakref.WeakKeyDictionary[Any, bool] = weakref.WeakKeyDictionary()


def is_product(eqn: JaxprEqn) -> bool:
    """Whether `eqn` is a scaled product with an MXFP4 or NVFP4 operand, which `multiply` takes."""
    if eqn.primitive.name not in _PRIMITIVES:
        return False
    types, summed = [v.aval for v in eqn.invars], _dimension_numbers(eqn)[0]
    is_fp4 = any(_format(types[i], types[i + 2], summed[i]) for i in (0, 1))
    return is_fp4 and eqn.outvars[0].aval.dtype.name in DENSE_DTYPES  # type: ignore[attr-defined]


def holds_product(eqn: JaxprEqn) -> bool:
    """Whether any jaxpr that `eqn` calls, at any depth, has such a product."""
    for jaxpr in jaxprs_in_params(eqn.params):
        if jaxpr not in _searched:
            _searched[jaxpr] = any(is_product(e) or holds_product(e) for e in jaxpr.eqns)
        if _searched[jaxpr]:
            return True
    return False


def multiply(eqn: JaxprEqn, operands: Sequence[Any]) -> jax.Array:
    numbers = _dimension_numbers(eqn)
    a, b = (_operand(operands[i], operands[i + 2], numbers[0][i]) for i in (0, 1))
    return dot_general(a, b, numbers, out_dtype=eqn.outvars[0].aval.dtype)  # type: ignore[attr-defined]


def _dimension_numbers(eqn: JaxprEqn) -> Any:
    return eqn.params.get("dimension_numbers", _SCALED_MATMUL)


def _format(values: Any, scales: Any, summed: Sequence[int]) -> Format | None:
    """The format that holds this operand exactly. Its scales may span several of our blocks."""
    if values.dtype != jnp.float4_e2m1fn or len(summed) != 1 or not scales.size:
        return None
    span = values.shape[summed[0]] // scales.shape[summed[0]]
    fitting = (f for f in FORMATS.values() if f.scale_dtype == scales.dtype.name)
    return next((f for f in fitting if span % f.block_size == 0), None)


def _operand(values: jax.Array, scales: jax.Array, summed: Sequence[int]) -> Any:
    """An `FP4Array`, or for any other operand the scaled values in bfloat16, as JAX makes them."""
    values, scales = jnp.asarray(values), jnp.asarray(scales)
    format = _format(values, scales, summed)
    if format is None:
        return values.astype(jnp.bfloat16) * _repeated(scales, values.shape).astype(jnp.bfloat16)
    values, scales = (jnp.moveaxis(x, summed[0], -1) for x in (values, scales))
    scales = lax.bitcast_convert_type(scales, jnp.uint8)
    scales = _repeated(scales, (*values.shape[:-1], values.shape[-1] // format.block_size))
    w = FP4Array.from_parts(values, scales, format.name)
    # Our kernels ignore the sign of an E4M3 scale, so it moves into both codes of each byte.
    if format.nan_scale < 0x80:
        signs = _repeated((scales >> 7) * 0x88, w.data.shape)
        w = FP4Array.from_parts(w.data ^ signs, scales, format.name)
    order = list(range(w.ndim - 1))
    order.insert(summed[0], w.ndim - 1)
    return w.transpose(order)


def _repeated(x: jax.Array, shape: Sequence[int]) -> jax.Array:
    for axis, (own, wanted) in enumerate(zip(x.shape, shape, strict=True)):
        x = x if own == wanted else jnp.repeat(x, wanted // own, axis)
    return x
