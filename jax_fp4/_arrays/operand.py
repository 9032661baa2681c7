"""The bridge from an `FP4Array` to the operands and named buffers that kernels are given."""

import math
from collections.abc import Mapping

import jax
import jax.numpy as jnp
from jax import lax

from jax_fp4._arrays import tiles
from jax_fp4._arrays.array import FP4Array, stored_shape
from jax_fp4._arrays.formats import element_values, scale_values, unpack
from jax_fp4._arrays.parts import extend
from jax_fp4_kernels.core.problem import Operand


def as_operand(
    w: FP4Array, name: str, batch_rank: int, batched: bool | None = None
) -> tuple[Operand, dict[str, jax.Array]]:
    """`w` as a stack of matrices, with buffers shaped as `Operand.buffers` says.

    The first `batch_rank` stored axes become the stack and the others, up to K, its rows. A tiled
    layout must have one axis of rows, or whole tiles in the last. `batched` defaults to whether
    there are batch axes.
    """
    *outer, k = stored_shape(w)
    batched = batch_rank > 0 if batched is None else batched
    leaves = [w.data, w.scales]
    covers = None
    if w.global_scale is not None:
        covers, scale = flat_global_scale(w.global_scale, tuple(outer), batch_rank)
        leaves.append(scale)
    operand = Operand(w.format, w.layout, batched, covers)
    buffers = operand.buffers(name, math.prod(outer[:batch_rank]), math.prod(outer[batch_rank:]), k)
    return operand, {b.name: x.reshape(b.shape) for b, x in zip(buffers, leaves, strict=True)}


def flat_global_scale(
    scale: jax.Array, outer: tuple[int, ...], batch_rank: int
) -> tuple[str, jax.Array]:
    """What a global scale whose shape is a prefix of `outer` covers, and its 2-D buffer."""
    count = math.prod(outer[:batch_rank])
    if scale.ndim == 0:
        return "tensor", scale.reshape(1, 1)
    if scale.ndim <= batch_rank:
        return "matrix", extend(scale, outer[:batch_rank]).reshape(count, 1)
    return "row", extend(scale, outer).reshape(count, math.prod(outer[batch_rank:]))


def decode(
    operand: Operand,
    buffers: Mapping[str, jax.Array],
    name: str,
    rows: int,
    k: int,
    *,
    apply_global: bool = False,
) -> jax.Array:
    """The float32 values `[count, rows, k]` of any operand, in plain XLA.

    Without `apply_global` the values of FP4 and FP8 operands are exact, in bfloat16 too, and the
    caller must apply the factor `buffers[f"{name}_global"]`, of shape `[count or 1, rows or 1]`.
    """
    factor = None
    if apply_global and operand.global_scale is not None:
        # The barrier stops XLA from reordering the multiplications when the factor is a constant.
        factor = lax.optimization_barrier(buffers[f"{name}_global"])[..., None]
    values = buffers[name]
    if not operand.is_fp4:
        if operand.dtype == "fp8":
            values = lax.bitcast_convert_type(values, jnp.float8_e4m3fn)
        values = values.astype(jnp.float32)
        return values if factor is None else values * factor

    format, block = operand.dtype, operand.format.block_size
    data, scales = tiles.to_plain(
        values, buffers[f"{name}_scales"], format, operand.layout, rows, k
    )
    scales = scale_values(scales, format)
    if factor is not None:
        scales = scales * factor
    count, _, blocks = scales.shape
    values = element_values(unpack(data)).reshape(count, rows, blocks, block) * scales[..., None]
    return values.reshape(count, rows, blocks * block)[..., :k]
