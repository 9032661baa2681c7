"""Turns one shard of a product that is not grouped into the stack of matrices that kernels take.

Each label is assigned to the batch, M or N in such a way that the usual cases need only reshapes.
"""

import dataclasses
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jax_fp4._arrays.array import FP4Array, stored_shape, with_layout
from jax_fp4._arrays.operand import as_operand, flat_global_scale
from jax_fp4._arrays.parts import extend
from jax_fp4._backend import serve
from jax_fp4._backend.dispatch import GPU_PLATFORMS
from jax_fp4._ops.matmul.product import Axes, Inputs, Names, Product, arrange
from jax_fp4_kernels.core.problem import Epilogue, Matmul, Operand


class _Stacked(NamedTuple):
    """A product as a kernel sees it. The result is float32 if anything must be added afterwards.

    Attributes:
        order: the labels of the output's axes, when the batch, M and N are unmerged.
        converted: the tiled layout that an operand had to leave, if there was one.
        is_direct: whether reshapes are all that XLA does to the activations and the result.
    """

    problem: Matmul
    buffers: dict[str, jax.Array]
    order: Names
    converted: str | None
    is_direct: bool


def problem(product: Product, inputs: Inputs) -> Matmul:
    return _stack(product, inputs, is_partial=False).problem


def as_problem(product: Product, inputs: Inputs) -> tuple[Matmul, dict[str, jax.Array]] | None:
    """The problem and its buffers, or None if XLA must do more than reshape around it."""
    stacked = _stack(product, inputs, is_partial=False, joins_matrices=True)
    return (stacked.problem, stacked.buffers) if stacked.is_direct else None


def matmul(product: Product, inputs: Inputs, platform: str, k_axes: Names) -> jax.Array:
    """The product, summed over the mesh axes `k_axes` before the extras are added."""
    axes, sizes = product.axes, product.axes.sizes(inputs.a, inputs.b)
    stacked = _stack(product, inputs, is_partial=bool(k_axes))
    if stacked.converted and platform in GPU_PLATFORMS and not serve.is_empty(stacked.problem):
        serve.warn_of_conversion(stacked.converted, "its tiled axis is not the whole of M or N")
    options = product.kernel, product.exact, k_axes + product.k_axes
    out = serve.serve(stacked.problem, stacked.buffers, platform, *options)
    if stacked.problem.epilogue.is_gated:
        sizes[axes.out[-1]] //= 2
    out = out.reshape([sizes[label] for label in stacked.order])
    out = serve.all_reduce(arrange(out, stacked.order, axes.out, sizes), k_axes)
    for name, x, labels in inputs.extras:
        if name not in stacked.buffers:
            out += arrange(x, labels, axes.out, sizes).astype(jnp.float32)
    return out.astype(product.out_dtype)


def _stack(
    product: Product, inputs: Inputs, is_partial: bool, joins_matrices: bool = False
) -> _Stacked:
    axes, quantize = product.axes, product.quantize
    sizes = axes.sizes(inputs.a, inputs.b)
    batch, rows, columns = _sort_labels(inputs, axes, sizes, joins_matrices)
    converted, is_direct = None, _same_order(batch + rows + columns, axes.out, sizes)
    buffers: dict[str, jax.Array] = {}
    operands = {}
    for name, x, have, own in ("a", inputs.a, axes.a, rows), ("b", inputs.b, axes.b, columns):
        held = tuple(label for label in batch if label in have)
        batched = math.prod(sizes[label] for label in held) != 1
        lead = batch if batched else held
        want, shape = lead + own, tuple(sizes[label] for label in lead + own)
        if isinstance(x, FP4Array):
            if x.layout != "plain" and own != have[-1:]:
                converted, x = x.layout, with_layout(x, "plain")
            x = _arrange_fp4(x, have, want, sizes)
            operands[name], parts = as_operand(x, name, len(lead), batched)
            buffers |= parts
            if name == "b" and x.global_scale is not None and len(lead) < x.global_scale.ndim:
                run = math.prod(shape[x.global_scale.ndim :])
                if isinstance(run, int) and run > 1:
                    operands["b"] = dataclasses.replace(operands["b"], global_run=run)
                    count, covered = parts["b_global"].shape
                    buffers["b_global"] = x.global_scale.reshape(count, covered // run)
            continue
        is_direct &= _same_order(have, want, sizes)
        operands[name] = Operand(x.dtype.name, batched=batched)
        buffers[name] = arrange(x, have, want, sizes).reshape(
            math.prod(shape[: len(lead)]), math.prod(shape[len(lead) :]), x.shape[-1]
        )
        if quantize is not None and inputs.a_global is not None:
            scale = _arrange_prefix(inputs.a_global, have, want, sizes)
            covers, buffers["a_global"] = flat_global_scale(scale, shape, len(lead))
            quantize = dataclasses.replace(quantize, global_scale=covers)

    count, m, n = (math.prod(sizes[label] for label in part) for part in (batch, rows, columns))
    dtype, epilogue = "float32", Epilogue()
    if not is_partial and all(set(labels) <= set(columns) for labels in inputs.extras.labels):
        buffers |= inputs.extras.buffers
        for name, x, labels in inputs.extras:
            buffers[name] = arrange(x, labels, columns, sizes).reshape(1, n)
        dtype, epilogue = product.out_dtype, inputs.extras.epilogue
    k = stored_shape(inputs.b)[-1]
    options = epilogue, quantize, False, product.round_b_to_fp8
    stacked = Matmul(count, m, n, k, operands["a"], operands["b"], dtype, *options)
    is_direct &= converted is None and set(inputs.extras.names) <= set(buffers)
    return _Stacked(stacked, buffers, batch + rows + columns, converted, is_direct)


def _same_order(first: Names, second: Names, sizes: dict[str, int]) -> bool:
    """Whether the labels differ only in axes of size 1, so that a reshape converts them."""
    return [n for n in first if sizes[n] != 1] == [n for n in second if sizes[n] != 1]


def _sort_labels(
    inputs: Inputs, axes: Axes, sizes: dict[str, int], joins_matrices: bool
) -> tuple[Names, Names, Names]:
    """The labels of the batch, M and N. `b` is never transposed, so the batch axes lead it.

    Args:
        joins_matrices: make matrices that have their own global scales part of N wherever the
            result's order allows. Otherwise that is done only to save a transpose of the result,
            since XLA has to expand those scales for some kernels.
    """
    a, b = inputs.a, inputs.b
    least = max((i + 1 for i, label in enumerate(axes.b) if label in axes.a), default=0)
    if b.layout != "plain":
        least = max(least, len(axes.b) - 1)
    rows = tuple(label for label in axes.a if label not in axes.b)
    scaled = 0 if b.global_scale is None else b.global_scale.ndim
    apart = max(least, scaled) if scaled < len(axes.b) else least
    preferred = least if joins_matrices else apart
    in_place = (
        cut
        for cut in (*range(preferred, len(axes.b)), *range(least, preferred))
        if _same_order(axes.b[:cut] + rows + axes.b[cut:], axes.out, sizes)
    )
    cut = next(in_place, apart)
    batch = axes.b[:cut]
    if isinstance(a, FP4Array) and a.layout != "plain" and _same_order(batch, (), sizes):
        batch, rows = batch + rows[:-1], rows[-1:]  # Tiled matrices cannot be joined into one.
    return batch, rows, axes.b[cut:]


def _arrange_prefix(scale: jax.Array, have: Names, want: Names, sizes: dict[str, int]) -> jax.Array:
    if have[: scale.ndim] == want[: scale.ndim]:
        return scale
    return arrange(extend(scale, tuple(sizes[label] for label in have)), have, want, sizes)


def _arrange_fp4(w: FP4Array, have: Names, want: Names, sizes: dict[str, int]) -> FP4Array:
    # In a tiled layout the rows stay last, and the leaves count them in tiles.
    end = None if w.layout == "plain" else -1
    return dataclasses.replace(
        w,
        data=arrange(w.data, have[:end], want[:end], sizes),
        scales=arrange(w.scales, have[:end], want[:end], sizes),
        global_scale=(
            None if w.global_scale is None else _arrange_prefix(w.global_scale, have, want, sizes)
        ),
    )
