"""The product of two dense arrays, for weight gradients, LoRA's factors and a bias's tangent.

`lax.ragged_dot` cannot do the grouped case. It supports neither `vmap` nor explicit mesh axes, and
XLA expands it to a masked product of every row with every expert. The ungrouped case uses the same
primitive so that it shards as the FP4 product beside it does, and so that its transposes keep
16-bit operands in 16 bits.

The gradient of an expert's weights sums only its own rows, in a fixed order, so a NaN in one row
reaches only that expert.
"""

import dataclasses
import functools
import math
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.interpreters import ad, batching

from jax_fp4._backend import serve
from jax_fp4._backend.dispatch import GPU_PLATFORMS
from jax_fp4._ops.matmul import experts
from jax_fp4._ops.matmul.extras import Extras
from jax_fp4._ops.matmul.product import EXPERT, ROW, Axes, Inputs, Names, Product
from jax_fp4._primitive import operation as primitive
from jax_fp4._primitive.rules import (
    add_terms,
    explicit_sharding,
    is_zero,
    lift,
    mapped_size,
    place_like,
)
from jax_fp4._primitive.signature import Result, Signature, Split
from jax_fp4._reference import groups

dot_p = primitive.define("fp4_dense_dot")


def dot(product: Product, a: jax.Array, b: jax.Array, group_sizes: Any = None) -> jax.Array:
    """The einsum whose `product.axes` label every axis, summed in float32 and rounded once.

    When grouped, one of `a`, `b` and the result has `EXPERT` and the other two have `ROW`, as
    their first label after any from `vmap`.
    """
    if product.axes.grouped and ROW not in product.axes.a:
        product, a, b = dataclasses.replace(product, axes=product.axes.swapped()), b, a
    leaves = jax.tree.leaves((a, b, group_sizes))
    return primitive.bind(dot_p, Dot(product), *leaves)[0]


def spread(extras: Extras, axes: Axes, group_sizes: Any, out: jax.Array) -> list[jax.Array]:
    """The term that each extra adds to `out`, apart from symbolic zeros.

    The transpose of a term sums in float32 and in a fixed order.
    """
    return [_spread(x, labels, axes, group_sizes, out) for _, x, labels in extras if not is_zero(x)]


def _spread(x: jax.Array, labels: Names, axes: Axes, group_sizes: Any, out: jax.Array) -> jax.Array:
    sharding = explicit_sharding(out)
    if axes.grouped:
        sharding = sharding and sharding.update(spec=jax.P(*sharding.spec[:-1]))
        ones = jnp.ones(out.shape[:-1], out.dtype, out_sharding=sharding)
        by_row = Axes(axes.out[:-1], labels, axes.out, groups=axes.groups)
        return dot(Product(by_row, out.dtype.name, exact=True), ones, x, group_sizes)
    x = primitive.vary_alike(x, out)[0].astype(jnp.float32)
    kept = [label for label in axes.out if label in labels]
    x = x.transpose([labels.index(label) for label in kept])
    positions = [axes.out.index(label) for label in kept]
    return lax.broadcast_in_dim(x, out.shape, positions, out_sharding=sharding).astype(out.dtype)


def einsum(
    a: jax.Array, b: jax.Array, axes: Axes, dtype: str, exact: bool, platform: str
) -> jax.Array:
    """XLA's product on one device, summed in float32 and rounded once."""
    on_gpu = platform in GPU_PLATFORMS
    if a.dtype != b.dtype or not on_gpu:
        a, b = a.astype(jnp.float32), b.astype(jnp.float32)
    number = {label: i for i, label in enumerate(dict.fromkeys(axes.a + axes.b))}
    left, right, out = ([number[n] for n in labels] for labels in (axes.a, axes.b, axes.out))
    return jnp.einsum(
        a,
        left,
        b,
        right,
        out,
        precision=lax.Precision.HIGHEST if exact or not on_gpu else None,
        preferred_element_type=dtype if a.dtype == dtype else jnp.float32,
    ).astype(dtype)


@dataclass(frozen=True)
class Dot(primitive.Operation):
    """The operation of `fp4_dense_dot`. It takes `a`, `b` and, when grouped, the group sizes."""

    product: Product

    def signature(self, *operands: Any) -> Signature:
        (a, b, *group_sizes), axes = operands, self.product.axes
        sizes = axes.sizes(a, b)
        if group_sizes:
            sizes.setdefault(EXPERT, group_sizes[0].shape[-1])
        result = Result(tuple(sizes[n] for n in axes.out), self.product.out_dtype, axes.out)
        labels = (axes.a, axes.b, (*axes.groups, None))[: len(operands)]
        return Signature(labels, (result,))

    def compute(self, platform: str, split: Split, *operands: jax.Array) -> list[jax.Array]:
        signature, product, axes = self.signature(*operands), self.product, self.product.axes
        summed = [label for label in signature.reduced if label != EXPERT]
        mesh_axes = tuple(axis for label in summed for axis in split.get(label, ()))
        dtype = "float32" if mesh_axes or EXPERT in axes.out else product.out_dtype
        partial = dataclasses.replace(product, out_dtype=dtype)
        if axes.grouped:
            inputs = Inputs(operands[0], operands[1], group_sizes=operands[2])
            on_groups = functools.partial(_grouped, partial, platform)
            out = experts.on_shard(on_groups, inputs, signature, split)
        else:
            out = einsum(operands[0], operands[1], axes, dtype, product.exact, platform)
        return [serve.all_reduce(out, mesh_axes).astype(product.out_dtype)]


def _grouped(product: Product, platform: str, inputs: Inputs) -> jax.Array:
    axes, (a, b, _, _, sizes) = product.axes, inputs
    tiled = Axes(_in_tiles(axes.a), _in_tiles(axes.b), _in_tiles(axes.out))

    def on_tiles(a: jax.Array, b: jax.Array) -> jax.Array:
        return einsum(a, b, tiled, product.out_dtype, product.exact, platform)

    if EXPERT in axes.out:
        return groups.sum_by_expert(on_tiles, sizes, [a, b])
    at_once = serve.experts_at_once(math.prod(b.shape[1:]), platform)
    return groups.by_expert(lambda chosen, tiles: on_tiles(tiles, b[chosen]), sizes, [a], at_once)


def _in_tiles(labels: Names) -> Names:
    """The labels without those from `vmap`, for tiles of rows that each have one expert."""
    if EXPERT in labels:
        return ("tile", *labels[labels.index(EXPERT) + 1 :])
    return ("tile", *labels[labels.index(ROW) :])


def _jvp(primals: Any, tangents: Any, *, operation: Dot) -> Any:
    (a, b, *sizes), (da, db, *_) = primals, tangents
    out = dot(operation.product, a, b, *sizes)
    pairs = [pair for pair in ((da, b), (a, db)) if not any(map(is_zero, pair))]
    terms = [dot(operation.product.linear(), x, y, *sizes) for x, y in pairs]
    return [out], [add_terms(terms, out)]


def _transpose(cotangents: Any, a: Any, b: Any, *sizes: Any, operation: Dot) -> Any:
    results: list[Any] = [None] * (2 + len(sizes))
    if is_zero(cotangents[0]):
        return results
    axes, position = operation.product.axes, int(ad.is_undefined_primal(b))
    if position:
        axes, a, b = axes.swapped(), b, a
    axes = dataclasses.replace(axes, a=axes.out, out=axes.a)
    product = Product(axes, a.aval.dtype.name, exact=operation.product.exact)
    results[position] = place_like(dot(product, cotangents[0], b, *sizes), a.aval)
    return results


def _batch(operands: Any, dims: Any, *, operation: Dot) -> Any:
    axes, size = operation.product.axes, mapped_size(operands, dims)
    label, labels, operands = axes.unused_label(), dataclasses.asdict(axes), list(operands)
    for i, (name, dim) in enumerate(zip(("a", "b", "groups"), dims, strict=False)):
        if dim is not None or (axes.grouped and ROW in labels[name]):
            operands[i] = lift(operands[i], -1 if dim is None else dim, size)
            labels[name] = (label, *labels[name])
    labels["out"] = (label, *axes.out)
    return [dot(dataclasses.replace(operation.product, axes=Axes(**labels)), *operands)], [0]


ad.primitive_jvps[dot_p] = _jvp
ad.primitive_transposes[dot_p] = _transpose
batching.primitive_batchers[dot_p] = _batch
