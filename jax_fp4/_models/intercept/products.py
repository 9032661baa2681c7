"""`dot_general` and `ragged_dot` with a `Weight`, as calls of the FP4 products."""

import dataclasses
import functools
import math
import string
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn

from jax_fp4._arrays.formats import DENSE_DTYPES
from jax_fp4._models.intercept.views import Packed, Weight, conformed, spread
from jax_fp4._ops.matmul.arguments import is_fp8
from jax_fp4._ops.matmul.einsum import einsum
from jax_fp4._ops.matmul.grouped import grouped_matmul
from jax_fp4._ops.quantize.quantize import Quantizer

PRODUCTS = ("dot_general", "ragged_dot_general")


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Context:
    """What a product needs to know of its surroundings.

    Attributes:
        quantizers: keyed by an option's name, such as "quantize_a", and a number. The number
            distinguishes the values that different weights have for that option.
        derivative: whether the product computes tangents or cotangents, and so must stay linear.
    """

    quantizers: dict[tuple[str, int], Quantizer]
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
        """The quantisers that apply to the product of `w` and `other`, by keyword."""
        if self.derivative:
            return {}
        found = {option: self.quantizers[option, number] for option, number in w.options}
        # An FP4 weight can be rounded only to FP8, and a dense one only to FP4.
        if "quantize_b" in found and is_fp8(found["quantize_b"]) != w.is_fp4:
            del found["quantize_b"]
        if isinstance(other, Weight):
            found.pop("quantize_a", None)
        if is_fp8(found.get("quantize_b")) and not is_fp8(found.get("quantize_a")):
            del found["quantize_b"]
        return found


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
    """The reason why no FP4 product can replace `eqn`, wherever the blocks lie, or None."""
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

    It must sum over the block axes, ignoring any of size 1. It may sum over other axes too, such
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
        order, view = groups_first(named), w.view
        experts = (
            view.transpose(order).in_order()
            if isinstance(view, Packed)
            else w.values().transpose(order)
        )
        options = _with_static_scale(options, w, named.w, {named.w[order[0]]: experts.shape[0]})
        return grouped_matmul(rows_first(named, x), experts, *rest, **options)

    dropped = ""
    if set(named.summed) != set(blocked):
        dropped = "".join(c for c, size in zip(named.w, w.aval.shape, strict=True) if size == 1)
        options["out_sharding"] = None
    (x, x_letters), (b, b_letters) = _operand(x, named.x, dropped), _operand(w, named.w, dropped)
    y_letters = "".join(c for c in named.out if c not in dropped)
    rows = {c: size for c, size in zip(x_letters, x.shape, strict=True) if c in y_letters}
    options = _with_static_scale(options, w, named.w, rows)
    y = einsum(f"{x_letters},{b_letters}->{y_letters}", x, b, **options)
    return conformed(y.reshape(out.shape), out) if dropped else y


def dgrad(
    named: Letters, precision: Any, out: Any, g: jax.Array, w: Weight, rest: Sequence[Any]
) -> jax.Array:
    """The transpose of an FP4 product: a cotangent `g` times the weight, across its blocks."""
    kind = jax.typeof(g)
    _, transposed = jax.vjp(
        lambda x: conformed(forward(named.undone, precision, kind, x, w, rest, {}), kind),
        conformed(jnp.zeros(out.shape, out.dtype), out),
    )
    return transposed(g)[0]


def _with_static_scale(options: Any, w: Weight, own: str, sizes: dict[str, int]) -> Any:
    """`options`, with the input scale from the marks of `w`, whose axes have the letters `own`.

    The scale is spread over the axes `sizes`. Matrices that share one input take their largest.
    """
    if "quantize_a" not in options or not w.marks.arrays:
        return options
    (scale,), (axes,) = w.marks.arrays, w.marks.own_axes
    scale = scale.max([i for i, axis in enumerate(axes) if own[axis] not in sizes])
    if places := [list(sizes).index(own[axis]) for axis in axes if own[axis] in sizes]:
        scale = spread(scale, places, range(len(sizes)), tuple(sizes.values()))
    return options | {"quantize_a": dataclasses.replace(options["quantize_a"], global_scale=scale)}


def groups_first(named: Letters) -> list[int]:
    """The axes `[G, K, N]` of the experts."""
    return sorted(range(3), key=lambda i: (named.w[i] in named.x) + 2 * (named.w[i] in named.out))


def rows_first(named: Letters, x: jax.Array) -> jax.Array:
    return x if named.x[0] in named.out else x.T


def _operand(x: Any, own: str, dropped: str) -> tuple[Any, str]:
    """`x` as an operand of `einsum`, and its letters, without the axes of size 1 in `dropped`."""
    shape = x.aval.shape if isinstance(x, Weight) else x.shape
    kept = {c: size for c, size in zip(own, shape, strict=True) if c not in dropped}
    if isinstance(x, Weight) and isinstance(x.view, Packed):
        view = x.view.reshape(shape, tuple(kept.values()))
        return view.array, "".join(view.stored(list(kept)))
    x = x.dense if isinstance(x, Weight) else x
    return x.reshape(*kept.values()) if dropped else x, "".join(kept)
