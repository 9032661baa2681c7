"""Computes one shard of an MLP or expert layer as two separate products."""

import dataclasses
import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jax_fp4._backend import serve
from jax_fp4._ops.matmul import activations, contraction, grouped
from jax_fp4._ops.matmul.activations import Activation
from jax_fp4._ops.matmul.arguments import Arguments
from jax_fp4._ops.matmul.product import EXPERT, Axes, Names, Product
from jax_fp4._primitive.signature import Split
from jax_fp4._reference import routing
from jax_fp4._reference.expression import apply_function
from jax_fp4_kernels.core.expression import Function

HIDDEN = "f"  # The label of the columns of `gate_up` and the rows of `down`.

_DENSE = Axes(("m", "sum"), ("sum", "n"), ("m", "n"))


class LayerInputs(NamedTuple):
    """The arrays of a layer. Its two products' `Arguments` have no `a` and no group sizes.

    Attributes:
        activation_inputs: the inputs of an activation that is a `Function`. Each has one row.
    """

    x: Any
    gate_up: Arguments
    down: Arguments
    experts: Any = None
    weights: Any = None
    activation_inputs: tuple[Any, ...] = ()


@dataclass(frozen=True)
class Layer:
    """The static part of a layer.

    Attributes:
        activation: a `Function` that kernels can fuse, or else the user's own function.
        exact: whether float32 activations keep all their bits on a GPU.
    """

    caller: str
    activation: Function | Activation
    out_dtype: str
    kernel: str | None
    exact: bool

    def local_function(self, split: Split) -> Function | None:
        """The activation, if it is a `Function` that needs no columns from other shards."""
        if not isinstance(self.activation, Function):
            return None
        return None if HIDDEN in split and self.activation.pairing == "halves" else self.activation


def summed_axes(split: Split) -> Names:
    """The mesh axes over which the shards' results are added."""
    return (*split.get(HIDDEN, ()), *split.get(EXPERT, ()))


def own_share(inputs: LayerInputs, split: Split) -> LayerInputs:
    """Turns a shard into a whole smaller layer, with a row for each token.

    The results of these layers add up to that of the sharded layer.
    """
    x, gate_up, down, experts, weights, activation_inputs = inputs
    tokens = math.prod(x.shape[:-1])
    x, experts, weights = jax.tree.map(
        lambda each: each.reshape(tokens, each.shape[-1]), (x, experts, weights)
    )
    if EXPERT in split:
        experts = jnp.maximum(experts, -1) - gate_up.b.shape[0] * lax.axis_index(split[EXPERT])
    if HIDDEN in split:  # Only one of the shards that are summed may add the extras.
        is_first = lax.axis_index(split[HIDDEN]) == 0

        def once(x: jax.Array) -> jax.Array:
            return jnp.where(is_first, x, 0)

        update = down.b_update and down.b_update.map_offset_product(once)
        down = down._replace(extras=jax.tree.map(once, down.extras), b_update=update)
    if split:
        gate_up, down = (_with_own_key(given, split) for given in (gate_up, down))
    return LayerInputs(x, gate_up, down, experts, weights, activation_inputs)


def _with_own_key(given: Arguments, split: Split) -> Arguments:
    """Gives each shard its own random bits for stochastic rounding."""
    if given.quantize_a is None or given.quantize_a.key is None:
        return given
    shard = lax.axis_index(tuple(axis for axes in split.values() for axis in axes))
    key = jax.random.fold_in(given.quantize_a.key, shard)
    return given._replace(quantize_a=dataclasses.replace(given.quantize_a, key=key))


def compose(layer: Layer, inputs: LayerInputs, split: Split, fuse: bool) -> jax.Array:
    """The result for `own_share`'s inputs, in float32 if a sum over the mesh must follow.

    Args:
        fuse: make the activation the first product's epilogue, which has no derivative.
    """
    x, route, axes = inputs.x, None, _DENSE
    if inputs.experts is not None:
        route, axes = routing.route(inputs.experts, inputs.gate_up.b.shape[0]), grouped.AXES
        x = routing.dispatch(x, route)

    def multiply(given: Arguments, a: jax.Array, dtype: str, **options: Any) -> jax.Array:
        if route is not None:
            sizes = route.group_sizes
            quantizer = grouped.for_rows(
                layer.caller, "quantize_a", given.quantize_a, sizes, a.shape[0]
            )
            given = given._replace(quantize_a=quantizer, group_sizes=sizes)
        product = Product(axes, dtype, layer.kernel, layer.exact, **options)
        return contraction.multiply(layer.caller, product, given._replace(a=a))

    if fuse and (function := layer.local_function(split)):
        hidden = multiply(with_activation(inputs, function), x, x.dtype.name)
    else:
        hidden = multiply(inputs.gate_up, x, "float32", tangent_dtype=x.dtype.name)
        hidden = _activate(layer, hidden, inputs, split).astype(x.dtype)

    dtype = "float32" if summed_axes(split) else layer.out_dtype
    options = {"tangent_dtype": layer.out_dtype, "k_axes": split.get(HIDDEN, ())}
    if route is None:
        return multiply(inputs.down, hidden, dtype, **options)
    rows = multiply(inputs.down, hidden, "float32", **options)
    return routing.combine(rows, inputs.weights, route).astype(dtype)


def with_activation(inputs: LayerInputs, function: Function) -> Arguments:
    """The arguments of the first product, with the activation as its epilogue."""
    extras = dataclasses.replace(
        inputs.gate_up.extras, function=function, function_inputs=inputs.activation_inputs
    )
    return inputs.gate_up._replace(extras=extras)


def _activate(layer: Layer, hidden: jax.Array, inputs: LayerInputs, split: Split) -> jax.Array:
    """Applies the activation in XLA, and returns the columns that this shard's `down` takes."""
    activation, mesh_axes = layer.activation, split.get(HIDDEN, ())
    if isinstance(activation, Function):
        given = inputs.activation_inputs
        if not layer.local_function(split):
            hidden = _pair_up(hidden, mesh_axes)
            given = tuple(
                x if kind.side is None else _pair_up(x, mesh_axes)
                for x, kind in zip(given, activation.expression.inputs, strict=True)
            )
        return apply_function(activation, hidden, given)
    width = inputs.down.b.shape[-2]
    if not mesh_axes:
        return activations.call(layer.caller, activation, width, hidden)
    # Any column of the result may depend on any column of the input.
    whole = lax.all_gather(hidden, mesh_axes, axis=1, tiled=True)
    out = activations.call(layer.caller, activation, width * lax.axis_size(mesh_axes), whole)
    return lax.dynamic_slice_in_dim(out, width * lax.axis_index(mesh_axes), width, axis=1)


def total(layer: Layer, partial: jax.Array, x: jax.Array, split: Split) -> jax.Array:
    """The sum of the shards' results, with the leading axes of `x`."""
    out = serve.all_reduce(partial, summed_axes(split)).astype(layer.out_dtype)
    return out.reshape(*x.shape[:-1], out.shape[-1])


def _pair_up(hidden: jax.Array, mesh_axes: Names) -> jax.Array:
    """Exchanges columns until each shard has the gate and up columns for its rows of `down`.

    Of P shards, shard i holds pieces 2 i and 2 i + 1 of the columns, and needs i and P + i. In each
    of two rounds, every shard sends one piece and receives one.
    """
    count, own = lax.axis_size(mesh_axes), lax.axis_index(mesh_axes)
    if len(mesh_axes) > 1:  # `ppermute` would number the shards in the mesh's order, not in ours.
        whole = lax.all_gather(hidden, mesh_axes, axis=1, tiled=True)
        whole = whole.reshape(hidden.shape[0], 2, count, hidden.shape[1] // 2)
        return whole[:, :, own].reshape(hidden.shape)
    # With an even count, shards i and i + P / 2 feed the same two shards, so they take turns.
    turns = [count % 2 == 0 and 2 * i >= count for i in range(count)]
    halves = jnp.split(hidden, 2, axis=-1)
    received: list[jax.Array] = []
    for step in 0, 1:
        pieces = [2 * i + (turn != step) for i, turn in enumerate(turns)]
        sent = jnp.where(jnp.array(pieces)[own] % 2 == 0, *halves)
        moves = [(i, piece % count) for i, piece in enumerate(pieces)]
        received.append(lax.ppermute(sent, mesh_axes, moves))
    # The pieces of the last round tell which shards got their gate in it.
    gate_is_last = jnp.array([i in pieces for i in range(count)])[own]
    first, last = received
    gate, up = jnp.where(gate_is_last, last, first), jnp.where(gate_is_last, first, last)
    return jnp.concatenate([gate, up], axis=-1)
