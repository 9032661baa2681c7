"""`dot_general` and `ragged_dot` with a `Weight`, as calls of the FP4 products."""

import dataclasses
import functools
import math
import string
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn

from jax_fp4._arrays.formats import DENSE_DTYPES
from jax_fp4._models.intercept.views import Marks, Packed, Weight, conformed, spread
from jax_fp4._ops.matmul.einsum import einsum
from jax_fp4._ops.matmul.grouped import grouped_matmul
from jax_fp4._ops.quantize.quantize import Quantizer
from jax_fp4._primitive.partitioning import reshard

PRODUCTS = ("dot_general", "ragged_dot_general")

# Called as observe(name, x, matrices, columns, group_sizes): see `observing`.
Observer = Callable[[str, jax.Array, jax.Array, jax.Array, jax.Array | None], None]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Context:
    """What a product needs to know of its surroundings.

    Attributes:
        quantizers: keywords for the products, such as "quantize_a".
        derivative: whether it computes tangents or cotangents, and so must stay linear.
    """

    quantizers: dict[str, Quantizer]
    derivative: bool = dataclasses.field(default=False, metadata={"static": True})

    def fold_in(self, number: Any) -> "Context":
        """The context of one equation, or one step of a loop, with random bits of its own."""
        folded = {
            name: dataclasses.replace(q, key=jax.random.fold_in(q.key, number))
            for name, q in self.quantizers.items()
            if q.key is not None
        }
        return Context(self.quantizers | folded, self.derivative) if folded else self

    def options(self, w: Weight, other: Any) -> dict[str, Quantizer]:
        """The quantisers that apply to the product of `w` and `other`."""
        if self.derivative or not w.quantized:
            return {}
        packed = {"quantize_a": isinstance(other, Weight), "quantize_b": w.dense is None}
        return {name: q for name, q in self.quantizers.items() if not packed.get(name)}


class Letters(NamedTuple):
    """A product as an einsum. For `ragged_dot`, the result lacks the letter of the groups."""

    x: str
    w: str
    out: str

    @property
    def summed(self) -> list[int]:
        """The axes of the weight that are contracted."""
        return [i for i, letter in enumerate(self.w) if letter in self.x and letter not in self.out]

    @property
    def undone(self) -> "Letters":
        """The product of which this one is the transpose."""
        return Letters(self.out, self.w, self.x)


def letters(eqn: JaxprEqn, side: int) -> Letters:
    """The einsum of `eqn`, in which the weight is operand number `side`."""
    ragged = eqn.params.get("ragged_dot_dimension_numbers")
    summed, batch = ragged.dot_dimension_numbers if ragged else eqn.params["dimension_numbers"]
    ranks = [v.aval.ndim for v in eqn.invars[:2]]  # type: ignore[attr-defined]
    left, right = string.ascii_lowercase[: ranks[0]], list(string.ascii_uppercase[: ranks[1]])
    for i, j in zip((*summed[0], *batch[0]), (*summed[1], *batch[1]), strict=True):
        right[j] = left[i]
    groups = [right[j] for j in ragged.rhs_group_dimensions] if ragged else []
    free = [c for c in (*left, *right) if (c in left) != (c in right) and c not in groups]
    operands = left, "".join(right)
    return Letters(operands[1 - side], operands[side], "".join([left[i] for i in batch[0]] + free))


def weight_side(looked_up: Sequence[bool | None]) -> int:
    """Which operand is the weight, given whether each was looked up, or None for an activation."""
    return max((0, 1), key=lambda i: (looked_up[i] is not None, not looked_up[i], i))


def why_not(eqn: JaxprEqn, side: int) -> str | None:
    """Why no FP4 product can stand for `eqn`, wherever the blocks lie."""
    types = [v.aval for v in (*eqn.invars[:2], *eqn.outvars)]
    if odd := [t.dtype for t in types if t.dtype.name not in DENSE_DTYPES]:  # type: ignore[attr-defined]
        return f"no kernel takes {odd[0]}"
    named = letters(eqn, side)
    if not named.summed:
        return "it sums over no axis"
    ragged = eqn.params.get("ragged_dot_dimension_numbers")
    if ragged and (
        (side, *map(len, named), len(ragged.rhs_group_dimensions)) != (1, 2, 3, 2, 1)
        or eqn.params["group_offset"] is not None
    ):
        return "it is not rows `[M, K]` by experts `[G, K, N]`"
    return None


def blocks_fit(named: Letters, w: Weight, out: Any) -> bool:
    """Whether the product `named`, of type `out`, can leave `w` packed.

    It must sum along the blocks; axes of size 1 do not matter. It may sum over other axes too, such
    as a token's experts, as long as its partial sums are no larger than the dense weight.
    """
    if not isinstance(w.view, Packed):
        return True
    shape, blocked, summed = w.aval.shape, set(w.view.block_axes), set(named.summed)
    if all(shape[i] == 1 for i in summed ^ blocked):
        return True
    rows = math.prod(size for c, size in zip(named.out, out.shape, strict=True) if c not in named.w)
    k = math.prod(shape[i] for i in blocked)
    return blocked < summed and not jax.export.is_symbolic_dim(rows) and rows <= k


@functools.partial(jax.jit, static_argnums=(0, 1, 2), inline=True)
def forward(
    named: Letters, precision: Any, out: Any, x: Any, w: Weight, rest: Sequence[Any], options: Any
) -> jax.Array:
    """The product `named`, of type `out`. `x` is an array, or a `Weight` whose blocks fit too."""
    blocked = w.view.block_axes if isinstance(w.view, Packed) else named.summed
    if later := [i for i in named.summed if i not in blocked and w.aval.shape[i] != 1]:
        kept = named._replace(out="".join(named.w[i] for i in later) + named.out)
        partial = out.update(
            shape=(*(w.aval.shape[i] for i in later), *out.shape),
            dtype=jnp.dtype(jnp.float32),
            sharding=out.sharding.update(spec=jax.P(*[None] * len(later), *out.sharding.spec)),
        )
        sums = forward(kept, precision, partial, x, w, rest, options)
        return conformed(sums.sum(range(len(later))), out)

    options = {
        **options,
        "out_dtype": out.dtype,
        "precision": precision,
        "out_sharding": out.sharding if out.sharding.mesh.explicit_axes else None,
    }
    if rest:
        order, view = _groups_first(named), w.view
        experts = (
            view.transpose(order).in_order()
            if isinstance(view, Packed)
            else w.values().transpose(order)
        )
        return grouped_matmul(_rows_first(named, x), experts, *rest, **options)

    dropped = ""
    if set(named.summed) != set(blocked):
        dropped = "".join(c for c, size in zip(named.w, w.aval.shape, strict=True) if size == 1)
        options["out_sharding"] = None
    (x, x_letters), (b, b_letters) = _operand(x, named.x, dropped), _operand(w, named.w, dropped)
    y_letters = "".join(c for c in named.out if c not in dropped)
    y = einsum(f"{x_letters},{b_letters}->{y_letters}", x, b, **options)
    return conformed(y.reshape(out.shape), out) if dropped else y


def dgrad(
    named: Letters, precision: Any, out: Any, g: jax.Array, w: Weight, rest: Sequence[Any]
) -> jax.Array:
    """A cotangent `g` times the weight, across its blocks: the transpose of an FP4 product."""
    kind = jax.typeof(g)
    _, transposed = jax.vjp(
        lambda x: conformed(forward(named.undone, precision, kind, x, w, rest, {}), kind),
        conformed(jnp.zeros(out.shape, out.dtype), out),
    )
    return transposed(g)[0]


def report(observe: Observer, named: Letters, x: jax.Array, w: Weight, rest: Sequence[Any]) -> None:
    """Shows `observe` the activations, and which matrices and columns of `w` they meet."""
    assert isinstance(w.view, Marks)
    (matrices, columns), (matrix_axes, column_axes) = w.view.arrays, w.view.own_axes
    shape = w.aval.shape
    # A sum over matrices, such as a token's experts, still gives each its own inputs.
    summed = [i for i in named.summed if i in column_axes or i not in matrix_axes]
    if any(shape[i] > 1 for i in {*column_axes} - {*summed} | {*matrix_axes} & {*summed}):
        return
    x, matrices, columns, rest = jax.tree.map(
        lambda y: reshard(lax.stop_gradient(y), jax.P()), (x, matrices, columns, rest)
    )
    columns = spread(columns, column_axes, summed, shape).ravel()
    shared = [i for i, letter in enumerate(named.w) if letter in named.x and i not in summed]
    if rest:
        shared, x = _groups_first(named)[:1], _rows_first(named, x)
    else:
        first, last = ([named.x.index(named.w[i]) for i in axes] for axes in (shared, summed))
        x = x.transpose(*first, *(i for i in range(x.ndim) if i not in first + last), *last)
        x = x.reshape(math.prod(x.shape[: len(first)]), -1, columns.size)
    others = [i for i in matrix_axes if i not in shared]
    matrices = spread(matrices, matrix_axes, others + shared, shape)
    for row in matrices.reshape(-1, math.prod(shape[i] for i in shared)):
        observe(w.name, x, row, columns, rest[0] if rest else None)


def _groups_first(named: Letters) -> list[int]:
    """The axes `[G, K, N]` of the experts."""
    return sorted(range(3), key=lambda i: (named.w[i] in named.x) + 2 * (named.w[i] in named.out))


def _rows_first(named: Letters, x: jax.Array) -> jax.Array:
    return x if named.x[0] in named.out else x.T


def _operand(x: Any, own: str, dropped: str) -> tuple[Any, str]:
    """What `einsum` takes for `x`, and its letters, without the axes of size 1 in `dropped`."""
    shape = x.aval.shape if isinstance(x, Weight) else x.shape
    kept = {c: size for c, size in zip(own, shape, strict=True) if c not in dropped}
    if isinstance(x, Weight) and isinstance(x.view, Packed):
        view = x.view.reshape(shape, tuple(kept.values()))
        return view.array, "".join(view.stored(list(kept)))
    x = x.dense if isinstance(x, Weight) else x
    return x.reshape(*kept.values()) if dropped else x, "".join(kept)
