"""Quantising inside a product, and passing gradients to the dense operand as if it had not."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_fp4._arrays import parts
from jax_fp4._arrays.array import FP4Array
from jax_fp4._arrays.operand import decode
from jax_fp4._ops.quantize.quantize import Quantizer, quantize
from jax_fp4._primitive.rules import add_tangents, is_zero
from jax_fp4._reference import quantize as quantize_reference
from jax_fp4_kernels.core.problem import Operand, Quantization, Quantize


def frozen(x: jax.Array, quantizer: Quantizer, axis: Any = -1, by_row: bool = False) -> FP4Array:
    """`x` quantised, with its block axes merged and last, and no gradient."""
    scale = quantizer.global_scale
    if by_row and scale is None and quantizer.format == "nvfp4":
        scale = "row"
    options = {"scale_rule": quantizer.scale_rule, "global_scale": scale, "key": quantizer.key}
    return stored(quantize(lax.stop_gradient(x), quantizer.format, axis=axis, **options))


def stored(w: FP4Array) -> FP4Array:
    """`w` with the shape of its leaves: the block axes merged and last."""
    return dataclasses.replace(w, axis=-1, _inner=())


def in_kernel(
    caller: str, a: Any, quantizer: Quantizer | None
) -> tuple[Quantization | None, jax.Array | None]:
    """`quantizer`, which has no key, as a request to the kernel, with the global scale given."""
    if quantizer is None:
        return None, None
    scale = quantizer.global_scale
    if scale is None or isinstance(scale, str):
        return Quantization(quantizer.format, quantizer.rule), None
    scale = parts.given_global_scale(caller, scale, quantizer.format, a.shape[:-1], 0)
    return Quantization(quantizer.format, quantizer.rule), lax.stop_gradient(scale)


def as_multiplied(a: Any, quantizer: Quantizer | None) -> Any:
    """The values that a product uses for `a [..., K]`: an `FP4Array`, or dense ones for "fp8"."""
    if quantizer is None:
        return a
    if quantizer.format != "fp8":
        return frozen(a, quantizer, by_row=True)
    rounded = jnp.vectorize(_fp8_row, signature="(k)->(k)")
    return rounded(lax.stop_gradient(a)) if a.size else jnp.zeros_like(a, jnp.float32)


def _fp8_row(row: jax.Array) -> jax.Array:
    problem = Quantize(1, 1, row.size, row.dtype.name, Operand("fp8", "plain", True, "row"), None)
    buffers = quantize_reference.reference(problem, {"x": row[None, None]})
    return decode(problem.q, buffers, "q", 1, row.size, apply_global=True)[0, 0]


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def attach(linear: Callable[..., jax.Array], out: jax.Array, dense: Any, *rest: Any) -> jax.Array:
    """`out`, whose tangent gains `linear(the tangent of dense, *rest)`."""
    return out


def _attach_jvp(linear: Callable[..., jax.Array], primals: Any, tangents: Any) -> Any:
    out, tangent = attach(linear, *primals), tangents[0]
    if is_zero(tangents[1]):
        return out, tangent
    own = [] if is_zero(tangent) else [tangent]
    return out, add_tangents([*own, linear(tangents[1], *primals[2:]).astype(out.dtype)], out)


attach.defjvp(_attach_jvp, symbolic_zeros=True)
