"""Lowers a computation on shards to the whole mesh."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.core import ShapedArray
from jax.interpreters import mlir
from jax.sharding import AbstractMesh

from jax_fp4._ops.signature import Signature, Split


def lower(
    ctx: mlir.LoweringRuleContext,
    values: Sequence[Any],
    compute: Callable[..., Sequence[jax.Array]],
    signature: Signature,
    mesh: AbstractMesh,
    split: Split,
    identity: Any,
) -> Any:
    plain = ctx.replace(avals_in=[ShapedArray(t.shape, t.dtype) for t in ctx.avals_in])
    return mlir.lower_fun(functools.partial(compute, {}))(plain, *values)
