"""The wgrad of a grouped product, as batched FP4 products over tiles of each expert's rows.

`a` was transformed and packed along all its rows, so a block may hold the rows of several experts.
Each of those takes the whole block, beside a cotangent that is zero in the others' rows. As the
transform is orthogonal, those rows then add nothing.
"""

import dataclasses
import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.interpreters import batching

from jax_fp4._arrays.array import FP4Array, assemble
from jax_fp4._backend import serve
from jax_fp4._ops.matmul import stacking
from jax_fp4._ops.matmul.product import EXPERT, ROW, Axes, Inputs, Product
from jax_fp4._ops.quantize.quantize_primitive import QuantizeOperation
from jax_fp4._primitive import operation as primitive
from jax_fp4._primitive.partitioning import reshard
from jax_fp4._primitive.rules import mapped_first
from jax_fp4._primitive.signature import Result, Signature, Split
from jax_fp4._reference import groups
from jax_fp4._reference.rounding import skip_ahead
from jax_fp4_kernels.core.format import FORMATS

wgrad_p = primitive.define("fp4_grouped_wgrad")


# Jitted, so that outside `jax.set_mesh` the experts' numbers find their devices.
@functools.partial(jax.jit, static_argnums=(4, 5), inline=True)
def grouped(
    a: FP4Array, cotangent: jax.Array, sizes: jax.Array, key: Any, b_type: Any, kernel: str | None
) -> jax.Array:
    """`[G, K, N]`, from `a [K, M]` and `cotangent [M, N]`. M is whole blocks.

    Args:
        b_type: the type of the weights, whose dtype and cut along the experts the result has.
    """
    seeds = jax.random.bits(key, cotangent.shape[1:], jnp.uint32).view(jnp.int32)
    experts = jnp.arange(len(sizes), dtype=jnp.int32)
    if b_type.sharding.spec[0] is not None:
        experts = reshard(experts, jax.P(b_type.sharding.spec[0]), b_type.sharding.mesh)
    factor = jnp.float32(1) if a.global_scale is None else a.global_scale
    operation = GroupedWgrad(a.format, b_type.dtype.name, kernel)
    operands = experts, a.data, a.scales, factor, cotangent, seeds, sizes
    return primitive.bind(wgrad_p, operation, *operands)[0]


def finite_part(a: jax.Array, sizes: jax.Array) -> tuple[jax.Array, jax.Array]:
    """`a [M, K]` with zeros for NaN, Inf and unused rows, and whether each expert had NaN or Inf.

    Packed, those would spoil every expert that shares their block.
    """
    starts, ends = groups.group_bounds(reshard(sizes, jax.P()), a.shape[0])
    finite = jnp.isfinite(a)
    before = jnp.pad(jnp.cumsum(~reshard(finite.all(1), jax.P()), dtype=jnp.int32), (1, 0))
    used = jnp.arange(a.shape[0], dtype=jnp.int32)[:, None] < ends.max(initial=0)
    return jnp.where(used & finite, a, 0), before[ends] > before[starts]


def with_close_scales(w: FP4Array) -> FP4Array:
    """A transformed cotangent whose zero blocks have their row's largest scale.

    Masked and padding tokens make such blocks. Their own MXFP4 scale, 2^-127, is so far from the
    others that it would take the product off its fast path on Hopper.
    """
    if w.format != "mxfp4":
        return w
    largest = w.scales.max(-1, keepdims=True, initial=0)
    filler = jnp.where(largest == 0, 127, largest)
    return dataclasses.replace(w, scales=jnp.where(w.scales == 0, filler, w.scales))


@dataclass(frozen=True)
class GroupedWgrad(primitive.Operation):
    """Takes the experts' numbers, the leaves of `a`, the cotangent, its seeds and the sizes."""

    format: str
    dtype: str
    kernel: str | None

    def signature(self, *operands: Any) -> Signature:
        experts, data, _, _, cotangent, _, _ = operands
        shape = (experts.shape[0], data.shape[0], cotangent.shape[1])
        labels = ((EXPERT,), ("inner", ROW), ("inner", ROW), (), (ROW, "n"), ("n",), (None,))
        return Signature(labels, (Result(shape, self.dtype, (EXPERT, "inner", "n")),))

    def compute(self, platform: str, split: Split, *operands: jax.Array) -> list[jax.Array]:
        experts, data, scales, factor, cotangent, seeds, sizes = operands
        (result,) = self.signature(*operands).results
        (k, blocks), m = scales.shape, cotangent.shape[0]
        if 0 in (*result.shape, m):
            return [jnp.zeros(result.shape, self.dtype)]
        block, mesh_axes = FORMATS[self.format].block_size, split.get(ROW, ())
        first = m * lax.axis_index(mesh_axes) if mesh_axes else jnp.int32(0)
        bounds = groups.group_bounds(sizes, m * lax.axis_size(mesh_axes) if mesh_axes else m)
        starts, ends = (jnp.clip(x[experts] - first, 0, m) for x in bounds)

        # Each expert has a run of slots, one for each block that holds any of its rows.
        counts = jnp.where(ends > starts, -(-ends // block) - starts // block, 0)
        slots = jnp.arange(blocks + len(experts), dtype=jnp.int32)
        owner = groups.expert_of_rows(counts, slots.size)
        source = slots + (starts // block - groups.group_bounds(counts, slots.size)[0])[owner]
        seeds = skip_ahead(seeds, first * len(sizes) + experts[0] * m)

        def on_tiles(*tiles: jax.Array) -> jax.Array:
            slot, source, start, end = (x[:, :: groups.TILE_MULTIPLE] for x in tiles)
            rows = source[..., None] * block + jnp.arange(block, dtype=jnp.int32)[None, None]
            rows = jnp.where((start[..., None] <= rows) & (rows < end[..., None]), rows, m)
            own = cotangent.at[lax.collapse(rows, 1)].get(mode="fill", fill_value=0)
            rounded = self._rounded(own, skip_ahead(seeds[None], slot[:, :1] * block), platform)
            chosen = jnp.where(end > 0, source, blocks)

            def take(leaf: jax.Array) -> jax.Array:
                taken = leaf.reshape(k, blocks, -1).at[:, chosen].get(mode="fill", fill_value=0)
                return lax.collapse(taken, 2).swapaxes(0, 1)

            scale = factor if self.format == "nvfp4" else None
            a = assemble(take(data), take(scales), scale, self.format, (len(own), k, own.shape[1]))
            axes = Axes(("tile", "inner"), ("tile", "n"), ("tile", "inner", "n"))
            return stacking.matmul(
                Product(axes, "float32", self.kernel),
                Inputs(a, with_close_scales(rounded)),
                platform,
                (),
            )

        # A slot stands as so many rows that no tile ends inside one.
        table = [
            x.repeat(groups.TILE_MULTIPLE) for x in (slots, source, starts[owner], ends[owner])
        ]
        total = groups.sum_by_expert(on_tiles, counts * groups.TILE_MULTIPLE, table)
        return [serve.all_reduce(total, mesh_axes).astype(self.dtype)]

    def _rounded(self, tiles: jax.Array, seeds: jax.Array, platform: str) -> FP4Array:
        """`tiles [T, rows, N]`, transformed and rounded stochastically, as `[T, N, rows]`."""
        rule, rank = ("nearest", 1) if self.format == "nvfp4" else ("rceil", None)
        operation = QuantizeOperation(
            self.format, rule, rank, global_given=False, stochastic=True, trailing=1, hadamard=True
        )
        data, scales, *factor = operation.compute(platform, {}, tiles, seeds)
        return assemble(data, scales, factor[0] if factor else None, self.format, tiles.mT.shape)


def _batch(
    operands: Sequence[jax.Array], dims: Sequence[int | None], *, operation: GroupedWgrad
) -> tuple[list[jax.Array], list[int]]:
    each = mapped_first(operands, dims)
    return lax.map(lambda own: primitive.bind(wgrad_p, operation, *own), each), [0]


batching.primitive_batchers[wgrad_p] = _batch
