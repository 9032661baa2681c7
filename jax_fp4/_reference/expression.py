"""Evaluates fused prologues and epilogues in plain XLA."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from jax_fp4_kernels.core.expression import Expression, Function


def _evaluate(
    expression: Expression,
    inputs: Sequence[jax.Array],
    products: Sequence[jax.Array] = (),
    mesh_axes: tuple[str, ...] = (),
) -> list[jax.Array]:
    """The float32 value of each node, for matrices that broadcast against one another."""
    values: list[jax.Array] = []
    for node in expression.nodes:
        operands = jnp.broadcast_arrays(*(values[i] for i in node.operands))
        if node.op == "constant":
            value = jnp.float32(node.constant)
        elif node.op in ("input", "product"):
            value = (inputs if node.op == "input" else products)[node.number]
        elif node.op == "sum":
            value = operands[0].sum(-1, keepdims=True)
            value = lax.psum(value, mesh_axes) if mesh_axes else value
        elif node.op == "select_n":
            value = lax.select_n(operands[0] != 0, *operands[1:])
        else:
            value = getattr(lax, node.op)(*operands)
        values.append(value.astype(jnp.float32))
    return values


def apply_prologue(
    prologue: Expression,
    inputs: Sequence[jax.Array],
    shape: tuple[int, int],
    mesh_axes: tuple[str, ...] = (),
    rotates_in_tf32: bool = False,
) -> tuple[jax.Array, list[jax.Array]]:
    """The float32 result of a prologue and the values that it saves, each of that `shape`.

    Args:
        inputs: those of the expression, and then its rotation if it has one.
        mesh_axes: those that shard the columns. Sums are taken across them.
        rotates_in_tf32: whether to round the rotation's operands, as NVIDIA's tensor cores do.
    """
    values = _evaluate(prologue, inputs, mesh_axes=mesh_axes)
    result = jnp.broadcast_to(values[-1], shape)
    if prologue.rotation:
        operands = [result.reshape(-1, prologue.rotation), inputs[-1]]
        if rotates_in_tf32:
            operands = [lax.reduce_precision(x, 8, 10) for x in operands]
        result = jnp.matmul(*operands, precision="highest").reshape(shape)
    return result, [jnp.broadcast_to(values[i], shape).astype(dtype) for i, dtype in prologue.saved]


def apply_function(
    function: Function, product: jax.Array, inputs: Sequence[jax.Array]
) -> jax.Array:
    """The float32 result of an epilogue's function, for `product [rows, N]`."""

    def side(x: jax.Array, which: int | None) -> jax.Array:
        if which is None:
            return x
        if function.pairing == "halves":
            return jnp.split(x, 2, -1)[which]
        return x.reshape(x.shape[0], x.shape[1] // 2, 2)[..., which]

    described = zip(inputs, function.expression.inputs, strict=True)
    sides = [side(product, which) for which in ((0, 1) if function.pairing else (None,))]
    result = _evaluate(function.expression, [side(x, i.side) for x, i in described], sides)[-1]
    return jnp.broadcast_to(result, sides[0].shape)
