"""The product behind `matmul`, `dot_general` and `einsum`, on operands with labelled axes."""

import functools
import math
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_fp4._arrays.array import FP4Array, block_axes
from jax_fp4._backend.serve import check_sizes
from jax_fp4._ops.matmul import dgrad, straight_through
from jax_fp4._ops.matmul.arguments import Arguments
from jax_fp4._ops.matmul.dense_primitive import product
from jax_fp4._ops.matmul.stacking import Axes, Names, Operands
from jax_fp4._ops.matmul.straight_through import as_multiplied, attach, frozen
from jax_fp4._ops.quantize.quantize import Quantizer
from jax_fp4._primitive import operation as primitive
from jax_fp4._primitive.signature import Result, Signature


@dataclass(frozen=True)
class Labelled:
    """A label for each axis of the operands and the result. Those not in `out` are contracted.

    Every label of an operand is in the result or in the other operand, and none is repeated.
    """

    a: Names
    b: Names
    out: Names


@functools.partial(jax.jit, static_argnums=(0, 2, 3, 4), inline=True)
def contract(
    caller: str, arguments: Arguments, labels: Labelled, out_dtype: str, kernel: str | None
) -> jax.Array:
    """The product. A bias has the shape of the result's last axes."""
    a, b, bias, quantize_a, quantize_b = arguments
    labels, summed, spare = _match_sizes(caller, a, b, labels)
    summed = _block_order(caller, a, b, labels, summed)
    sizes = dict(zip(labels.a + labels.b, a.shape + b.shape, strict=True))
    check_sizes(caller, "K", (math.prod(sizes[label] for label in summed),))
    shape = tuple(sizes[label] for label in labels.out)
    bias_labels: Names = ()
    if bias is not None:
        bias_labels = labels.out[max(len(shape) - bias.ndim, 0) :]
        if bias.shape != tuple(sizes[label] for label in bias_labels):
            raise ValueError(
                f"{caller}: `bias` must have the shape of the last axes of the result, which is "
                f"{shape}; got {bias.shape}."
            )

    dense_b = None if isinstance(b, FP4Array) else _k_last(b, labels.b, summed)
    if quantize_b is not None:
        b = _frozen_weights(b, labels.b, summed, quantize_b)
    else:
        b = _k_last(b, labels.b, summed)
    a = _k_last(a, labels.a, summed)
    a_labels, b_labels = (tuple(n for n in own if n not in summed) for own in (labels.a, labels.b))
    axes = Axes(a_labels, b_labels, spare + labels.out, bias_labels)

    if isinstance(b, FP4Array):
        out = _times_fp4(caller, a, b, bias, quantize_a, axes, out_dtype, kernel)
        if dense_b is not None:
            linear = functools.partial(_times_dense, axes, out_dtype, kernel)
            out = attach(
                lambda db, a, q: linear(as_multiplied(a, q), db), out, dense_b, a, quantize_a
            )
    else:
        out = _fp4_times_dense(caller, a, b, bias, quantize_a, axes, out_dtype, kernel)
    return lax.squeeze(out, range(len(spare)))


def _times_fp4(
    caller: str,
    a: Any,
    b: FP4Array,
    bias: jax.Array | None,
    quantizer: Quantizer | None,
    axes: Axes,
    out_dtype: str,
    kernel: str | None,
) -> jax.Array:
    if quantizer is None or quantizer.key is None:
        request, a_global = straight_through.in_kernel(caller, a, quantizer)
        return product(Operands(a, b, a_global, bias), axes, out_dtype, request, kernel)
    out = product(
        Operands(as_multiplied(a, quantizer), b, bias=bias), axes, out_dtype, None, kernel
    )
    linear = functools.partial(_times_dense, _swapped(axes), out_dtype, kernel)
    return attach(lambda da, b: linear(b, da), out, a, b)


def _fp4_times_dense(
    caller: str,
    a: Any,
    b: jax.Array,
    bias: jax.Array | None,
    quantizer: Quantizer | None,
    axes: Axes,
    out_dtype: str,
    kernel: str | None,
) -> jax.Array:
    values = as_multiplied(a, quantizer)
    if isinstance(values, FP4Array):
        out = product(Operands(b, values, bias=bias), _swapped(axes), out_dtype, None, kernel)
    elif kernel in (None, "reference"):
        out = _dense(values, b, axes, precision=lax.Precision.HIGHEST)
        if bias is not None:
            out += lax.broadcast_to_rank(bias.astype(jnp.float32), out.ndim)
        out = out.astype(out_dtype)
    else:
        raise ValueError(
            f"{caller}: `kernel={kernel!r}` cannot serve this call: it has no FP4 operand. "
            "Kernels that can: 'reference'."
        )
    if quantizer is None:
        return out
    return attach(functools.partial(_dense, axes=axes), out, a, b)


def _times_dense(
    axes: Axes, out_dtype: str, kernel: str | None, a: Any, tangent: jax.Array
) -> jax.Array:
    """`a` times the tangent of `b`."""
    if not isinstance(a, FP4Array):
        return _dense(a, tangent, axes)
    unbiased = Axes(axes.b, axes.a, axes.out)
    return product(
        Operands(tangent, a), unbiased, out_dtype, None, dgrad.kernel_for_tangents(kernel)
    )


def _dense(a: jax.Array, b: jax.Array, axes: Axes, precision: Any = None) -> jax.Array:
    """The product of two dense operands in float32, sharded as an FP4 product would be."""
    if a.dtype != b.dtype:
        a, b = a.astype(jnp.float32), b.astype(jnp.float32)
    left, right = (*axes.a, "k"), (*axes.b, "k")
    sizes = dict(zip(left + right, a.shape + b.shape, strict=True))
    result = Result(tuple(sizes[label] for label in axes.out), jnp.float32, axes.out)
    (out,) = primitive.result_types(
        Signature((left, right), (result,)), jax.typeof(a), jax.typeof(b)
    )
    placed = out.sharding if out.sharding.mesh.explicit_axes else None
    return dgrad.dense_dot(
        a,
        left,
        b,
        right,
        axes.out,
        precision=precision,
        preferred_element_type=jnp.float32,
        out_sharding=placed,
    )


def _swapped(axes: Axes) -> Axes:
    return Axes(axes.b, axes.a, axes.out, axes.bias)


def _match_sizes(caller: str, a: Any, b: Any, labels: Labelled) -> tuple[Labelled, Names, Names]:
    """The labels, those that are contracted, and spare ones for axes of size 1 that broadcast.

    Such an axis gets a label of its own, which the result carries for a moment, so that no operand
    is ever copied to broadcast it.
    """
    own = {"a": list(labels.a), "b": list(labels.b)}
    summed = tuple(label for label in labels.b if label not in labels.out)
    spare = []
    for label in (label for label in labels.a if label in labels.b):
        i, j = labels.a.index(label), labels.b.index(label)
        if a.shape[i] == b.shape[j]:
            continue
        if label in summed or 1 not in (a.shape[i], b.shape[j]):
            need = (
                "contracted, so must be equal" if label in summed else "batch axes, so must match"
            )
            raise ValueError(
                f"{caller}: axis {i} of `a` has size {a.shape[i]} and axis {j} of `b` has size "
                f"{b.shape[j]}, but they are {need}. The shapes are {a.shape} and {b.shape}."
                + (" A weight stored as [N, K] is used as `w.T`." if label in summed else "")
            )
        name, axis = ("a", i) if a.shape[i] == 1 else ("b", j)
        own[name][axis] = f"{label}_spare"
        spare.append(own[name][axis])
    return Labelled(tuple(own["a"]), tuple(own["b"]), labels.out), summed, tuple(spare)


def _block_order(caller: str, a: Any, b: Any, labels: Labelled, summed: Names) -> Names:
    """The contracted labels in the order in which the FP4 operands join them into K."""
    if not summed:
        raise ValueError(
            f"{caller}: no axis is contracted. An FP4 product sums along the block axis; for an "
            "outer or elementwise product, use .dequantize()."
        )
    orders = set()
    for name, x, own in ("b", b, labels.b), ("a", a, labels.a):
        if not isinstance(x, FP4Array):
            continue
        wanted = tuple(i - x.ndim for i, label in enumerate(own) if label in summed)
        if wanted != block_axes(x):
            axis = wanted[0] if len(wanted) == 1 else wanted
            adjacent = wanted[-1] - wanted[0] < len(wanted)
            raise ValueError(
                f"{caller}: `{name}` must have its blocks along the contracted axis, {axis}; got "
                f"axis={x.axis} for shape {x.shape}. "
                + (
                    f"Quantize the dense array with jax_fp4.quantize(w, {x.format!r}, axis={axis})."
                    if adjacent
                    else "Transpose the dense weights so that those axes are adjacent, and pass "
                    "them to jax_fp4.quantize as `axis`."
                )
            )
        orders.add(tuple(own[i] for i in wanted))
    if len(orders) > 1:
        raise ValueError(
            f"{caller}: `a` and `b` have their contracted axes in different orders. Transpose one "
            "of them before quantising it."
        )
    return orders.pop() if orders else summed


def _k_last(x: Any, own: Names, summed: Names) -> Any:
    """`x` with the contracted axes merged and last."""
    if isinstance(x, FP4Array):
        return straight_through.stored(x)
    x = jnp.moveaxis(x, [own.index(label) for label in summed], range(-len(summed), 0))
    return x.reshape(*x.shape[: -len(summed)], math.prod(x.shape[-len(summed) :]))


def _frozen_weights(b: jax.Array, own: Names, summed: Names, quantizer: Quantizer) -> FP4Array:
    """`b` quantised where its first contracted axis lies, since that decides what a matrix is."""
    positions = [own.index(label) for label in summed]
    adjacent = range(min(positions), min(positions) + len(summed))
    return frozen(jnp.moveaxis(b, positions, adjacent), quantizer, tuple(adjacent))
