"""Runs a group of products on each shard of a program that is partitioned among devices.

The group's arrays get the labels of its products' axes, so it is sharded as those products would
be. A shard that has whole rows of the activations is one fused launch. If K is sharded, the sums
must cross devices before the epilogue, so the steps around the products run in XLA.
"""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_fp4._backend import serve
from jax_fp4._fusion.expressions import Built, Unfusable
from jax_fp4._fusion.groups import Products
from jax_fp4._primitive import operation as primitive
from jax_fp4._primitive.rules import place_like
from jax_fp4._primitive.signature import Labels, Result, Signature, Split, common_pieces
from jax_fp4._reference import expression
from jax_fp4_kernels.core.expression import Expression
from jax_fp4_kernels.core.problem import Matmul

_K = "k"
_shards_p = primitive.define("fp4_fused_shards")

# The label and size of each axis that is longer than 1.
_Axes = list[tuple[str, int]]


@dataclass(frozen=True, eq=False)
class OnShards(primitive.Operation):
    """The operation of `fp4_fused_shards`. Its operands are the group's `inputs`.

    Attributes:
        problem: the group's problem. It stands for the group in the compilation cache's key.
        renamed: for each product, the common label of each of its own labels.
    """

    group: Products = dataclasses.field(repr=False)
    problem: Matmul
    described: Signature
    renamed: tuple[dict[Any, str], ...]

    def __call__(self, *operands: jax.Array) -> list[jax.Array]:
        results = primitive.bind(_shards_p, self, *operands)
        return [place_like(x, v.aval) for x, v in zip(results, self.group.outputs, strict=True)]

    def signature(self, *operands: Any) -> Signature:
        return self.described

    def compute(self, platform: str, split: Split, *shards: jax.Array) -> list[jax.Array]:
        def shard_shape(shape: Sequence[int], labels: Sequence[Any]) -> tuple[int, ...]:
            counts = (lax.axis_size(split[label]) if label in split else 1 for label in labels)
            return tuple(n // count for n, count in zip(shape, counts, strict=True))

        shapes = []
        for eqn, renamed in zip(self.group.eqns, self.renamed, strict=True):
            labels = (*eqn.params["operation"].product.axes.a, _K)
            shapes.append(shard_shape(eqn.invars[0].aval.shape, list(map(renamed.get, labels))))
        problem, buffers = self.group.describe(shards, shapes)
        outputs = None if _K in split else serve.if_any_kernel(problem, buffers, platform)
        if outputs is None:
            found = self._in_steps(platform, split, shards, shapes, problem)
        else:
            found = [outputs[buffer.name] for buffer in problem.outputs]
        pairs = zip(found, self.described.results, strict=True)
        return [x.reshape(shard_shape(r.shape, r.labels)).astype(r.dtype) for x, r in pairs]

    def _in_steps(
        self, platform: str, split: Split, shards: Sequence[Any], shapes: list[Any], p: Matmul
    ) -> list[jax.Array]:
        before, weights, after = self.group.partition(shards)
        a, saved = before[0], list[jax.Array]()
        if p.prologue is not None:
            given = [x.reshape(b.shape) for x, b in zip(before, p.prologue_inputs, strict=True)]
            a, saved = expression.apply_prologue(p.prologue, given, (p.m, p.k), split.get(_K, ()))
            a = a.astype(p.a.dtype)
        sums = []
        for eqn, renamed, shape, leaves in zip(
            self.group.eqns, self.renamed, shapes, weights, strict=True
        ):
            own = {label: split[common] for label, common in renamed.items() if common in split}
            (y,) = eqn.params["operation"].compute(platform, own, a.reshape(shape), *leaves)
            sums.append(y.reshape(p.m, -1).astype(jnp.float32))
        if p.epilogue.function is not None:
            given = [x.reshape(b.shape) for x, b in zip(after, p.epilogue_inputs, strict=True)]
            sums = [expression.apply_function(p.epilogue.function, jnp.hstack(sums), given)]
        elif after:
            pairs = zip(sums, after, strict=True)
            sums = [y + bias.reshape(1, -1).astype(y.dtype) for y, bias in pairs]
        return sums + saved


def on_shards(group: Products, devices: int) -> OnShards:
    """The group as an operation that can be sharded among that many devices.

    Raises:
        Unfusable: if the axes of some array do not correspond to those of the products.
    """
    problem = group.problem
    if problem.grouped or (problem.epilogue.is_gated and not problem.parts):
        raise Unfusable("a shard would need the rows or the columns of others")
    *outer, k = group.eqns[0].invars[0].aval.shape
    rows = [(f"row{i}", n) for i, n in enumerate(outer) if n != 1]
    renamed, weights, columns, cuts = [], [], [], []
    pieces: dict[str, int] = {}
    for eqn in group.eqns:
        own = eqn.params["operation"].signature(*(v.aval for v in eqn.invars))
        (result,) = own.results
        sizes = zip(result.labels, result.shape, strict=True)
        kept = [n for label, n in sizes if label not in own.operands[0] and n != 1]
        columns.append([(f"column{i}", n) for i, n in enumerate(kept)])
        labels = _labels(eqn.invars[0], [*rows, (_K, k)]) + _labels(
            eqn.outvars[0], rows + columns[-1]
        )
        pairs = zip(own.operands[0] + result.labels, labels, strict=True)
        renamed.append({label: common for label, common in pairs if common is not None})
        weights += [tuple(map(renamed[-1].get, labels)) for labels in own.operands[1:]]
        counts = {renamed[-1][label]: n for label, n in own.pieces.items() if label in renamed[-1]}
        pieces = common_pieces(pieces, counts)
        cuts.append([math.gcd(n, counts.get(label, 0), devices) for label, n in columns[-1]])
    # The products' columns are sharded together, so one must not stop another from being cut.
    if any(own != cuts[0] for own in cuts) or (group.function and columns[0] != columns[-1]):
        raise Unfusable("the products' columns cannot be sharded alike")

    if isinstance(group.activations, Built):
        prologue, operands, _ = group.activations
        before = _input_labels(prologue, operands[: len(prologue.inputs)], rows, [(_K, k)])
        if prologue.rotation:
            before.append((None, None))
            pieces = common_pieces(pieces, {_K: k // prologue.rotation})
    else:
        before = [_labels(group.activations, [*rows, (_K, k)])]
    if group.function is not None:
        after = _input_labels(group.function.expression, group.operands, rows, columns[0])
    else:
        after = list(map(_labels, group.operands, columns))
    results = tuple(
        Result(v.aval.shape, v.aval.dtype, _labels(v, rows + own))
        for v, own in [
            *zip(group.results, columns, strict=False),
            *((v, [(_K, k)]) for v in group.saved),
        ]
    )
    # A saved value keeps K in the results, which must not let K take a mesh axis from the rows.
    first = rows[0][0] if group.saved and rows else None
    signature = Signature((*before, *weights, *after), results, pieces, first)
    types = primitive.result_types(signature, *(v.aval for v in group.inputs))
    if any(
        any(t.sharding.spec) and t.sharding != v.aval.sharding
        for t, v in zip(types, group.outputs, strict=True)
    ):
        raise Unfusable("the results are sharded otherwise along an explicit mesh axis")
    return OnShards(group, problem, signature, tuple(renamed))


def _input_labels(
    described: Expression, operands: Sequence[Any], rows: _Axes, columns: _Axes
) -> list[Labels]:
    return [
        _labels(v, rows * x.varies_by_row + columns * x.varies_by_column)
        for v, x in zip(operands, described.inputs, strict=True)
    ]


def _labels(v: Any, axes: _Axes) -> Labels:
    """The labels of a variable that has these axes, and perhaps others of size 1."""
    if [n for n in v.aval.shape if n != 1] != [n for _, n in axes if n != 1]:
        raise Unfusable("an array is reshaped on its way to or from a sharded product")
    labels = (label for label, n in axes if n != 1)
    return tuple(None if n == 1 else next(labels) for n in v.aval.shape)
