"""Helpers for the primitives' batching and differentiation rules."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.interpreters import ad
from jax.sharding import NamedSharding

from jax_fp4._arrays.array import FP4Array
from jax_fp4._arrays.methods import frozen_weight_error
from jax_fp4._primitive.partitioning import reshard


def is_zero(tangent: Any) -> bool:
    return isinstance(tangent, ad.Zero | jax.custom_derivatives.SymbolicZero)


def check_frozen(*tangents: Any) -> None:
    """Refuses a derivative with respect to the global scale of any `FP4Array` among `tangents`.

    A zero would be right, but an optimiser would then apply weight decay to the frozen scale.
    """
    scales = (x.global_scale for x in tangents if isinstance(x, FP4Array))
    if not all(scale is None or is_zero(scale) for scale in scales):
        raise frozen_weight_error()


def jvp_of(function: Callable[..., Any], primals: Sequence[Any], tangents: Sequence[Any]) -> Any:
    """`jax.jvp`, holding constant the operands whose tangents are symbolic zeros."""
    moving = {i: tangent for i, tangent in enumerate(tangents) if not is_zero(tangent)}

    def of_moving(values: dict[int, jax.Array]) -> Any:
        return function(*(values.get(*pair) for pair in enumerate(primals)))

    return jax.jvp(of_moving, ({i: primals[i] for i in moving},), (moving,))


def add_terms(terms: Sequence[jax.Array], out: jax.Array) -> Any:
    """The sum of `terms` with the type of `out`, or its zero tangent if there are none."""
    kind = jax.typeof(out)
    if not terms:
        return ad.Zero(kind.to_tangent_aval())
    return functools.reduce(
        operator.add, (place_like(term.astype(kind.dtype), kind) for term in terms)
    )


def explicit_sharding(x: jax.Array) -> NamedSharding | None:
    """The sharding in the type of `x`, for an `out_sharding` argument."""
    sharding = jax.typeof(x).sharding
    return sharding if sharding.mesh.explicit_axes else None


def place_like(x: jax.Array, kind: Any) -> jax.Array:
    """`x` with the explicit sharding and the varying axes of the type `kind`."""
    own = jax.typeof(x)
    if missing := kind.manual_axis_type.varying - own.manual_axis_type.varying:
        x = lax.pcast(x, tuple(sorted(missing)), to="varying")
    if own.sharding.spec == kind.sharding.spec:
        return x
    mesh = own.sharding.mesh if kind.sharding.mesh.empty else kind.sharding.mesh
    return reshard(x, kind.sharding.spec, mesh)


def mapped_size(operands: Sequence[jax.Array], dims: Sequence[int | None]) -> int:
    return next(x.shape[dim] for x, dim in zip(operands, dims, strict=True) if dim is not None)


def mapped_first(operands: Sequence[jax.Array], dims: Sequence[int | None]) -> list[jax.Array]:
    """Each operand with the mapped axis first, broadcast if it has none."""
    size = mapped_size(operands, dims)
    return [
        jnp.broadcast_to(x, (size, *x.shape)) if dim is None else jnp.moveaxis(x, dim, 0)
        for x, dim in zip(operands, dims, strict=True)
    ]


def lift(tree: Any, dims: Any, size: int) -> Any:
    """Gives every leaf the mapped axis first. `dims` has -1 where a leaf has none.

    An unmapped scalar stays a scalar, since it is a global scale and applies to every matrix.
    """

    def one(x: jax.Array, dim: int) -> jax.Array:
        if dim >= 0:
            return jnp.moveaxis(x, dim, 0)
        return lax.broadcast(x, (size,)) if jnp.ndim(x) else x

    return jax.tree.map(one, tree, dims)
