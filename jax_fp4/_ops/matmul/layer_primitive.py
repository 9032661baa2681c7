"""The primitive `fp4_gated_mlp`, behind `mlp` and `moe`.

It lowers to one kernel's call where a kernel takes the whole layer, and otherwise to the
composition of two products. Derivatives are those of the composition, which keeps the values
between the products for the backward pass.
"""

from dataclasses import dataclass
from typing import Any

import jax
from jax.interpreters import ad, batching

from jax_fp4._arrays.operand import as_operand
from jax_fp4._arrays.shardings import leaf_labels, leaf_pieces
from jax_fp4._backend import serve
from jax_fp4._ops.matmul import composition
from jax_fp4._ops.matmul.arguments import Arguments
from jax_fp4._ops.matmul.composition import HIDDEN, Layer, LayerInputs
from jax_fp4._ops.matmul.product import EXPERT
from jax_fp4._primitive import operation as primitive
from jax_fp4._primitive.partitioning import reshard
from jax_fp4._primitive.rules import jvp_of, lift, mapped_size
from jax_fp4._primitive.signature import Labels, Result, Signature, Split, common_pieces
from jax_fp4_kernels.core.problem import GatedMlp, Routing

layer_p = primitive.define("fp4_gated_mlp")


def apply_layer(layer: Layer, inputs: LayerInputs) -> jax.Array:
    # A function may close over traced or changing values, so it is called now and never cached.
    return (_apply if callable(layer.activation) else _apply_jitted)(layer, inputs)


def _apply(layer: Layer, inputs: LayerInputs) -> jax.Array:
    leaves, tree = jax.tree.flatten(inputs)
    operation = LayerOperation(layer, tree)
    needs_composing = callable(layer.activation) or any(
        given.b_update is not None or not (given.quantize_a is None or given.quantize_a.fuses)
        for given in (inputs.gate_up, inputs.down)
    )
    out = (
        operation.composed(*leaves)
        if needs_composing
        else primitive.bind(layer_p, operation, *leaves)[0]
    )
    # If the tokens were gathered for the experts, the result is sharded again as they were.
    placed = jax.typeof(out).sharding.spec
    return out if any(placed) else reshard(out, jax.P(*jax.typeof(inputs.x).sharding.spec[:-1]))


_apply_jitted = jax.jit(_apply, static_argnums=0, inline=True)


@dataclass(frozen=True)
class LayerOperation(primitive.Operation):
    """The operation of `fp4_gated_mlp`. Its operands are the leaves of `LayerInputs`."""

    layer: Layer
    tree: Any

    def signature(self, *leaves: Any) -> Signature:
        x, gate_up, down, experts, _ = self.tree.unflatten(leaves)
        tokens = tuple(f"token{i}" for i in range(x.ndim - 1))
        stack = () if experts is None else (EXPERT,)
        labels: list[Labels] = [(*tokens, None)]
        labels += _labels(gate_up, stack, None, HIDDEN) + _labels(down, stack, HIDDEN, "d")
        labels += [(*tokens, None)] * 2 * len(stack)
        pieces = common_pieces(
            leaf_pieces(gate_up.b, (*stack, HIDDEN)), leaf_pieces(down.b, (*stack, "d"), HIDDEN)
        )
        if down.quantize_a is not None:
            blocks = serve.pieces(down.quantize_a.format, down.b.shape[-2])
            pieces = common_pieces(pieces, {HIDDEN: blocks})
        result = Result((*x.shape[:-1], down.b.shape[-1]), self.layer.out_dtype, (*tokens, "d"))
        return Signature(tuple(labels), (result,), pieces, first=EXPERT)

    def problem(self, *leaves: jax.Array) -> GatedMlp | None:
        return self._for_kernel(composition.own_share(self.tree.unflatten(leaves), {}), {})[0]

    def in_steps(self, *leaves: jax.Array) -> jax.Array:
        """The products that one device runs where no kernel takes `problem`."""
        own = composition.own_share(self.tree.unflatten(leaves), {})
        return composition.compose(self.layer, own, {}, fuse=True)

    def _for_kernel(self, own: LayerInputs, split: Split) -> tuple[GatedMlp | None, dict[str, Any]]:
        """The layer as one problem, if it can be, and its buffers."""
        x, gate_up, down, experts, weights = own
        layer, buffers = self.layer, {"x": x, "experts": experts, "weights": weights}
        if gate_up.quantize_a or down.quantize_a or not layer.has_its_pairs(split):
            return None, {}
        if layer.exact and x.dtype == "float32":  # Only single products keep more than TF32's bits.
            return None, {}
        fields: dict[str, Any] = {}
        for name, given in ("gate_up", gate_up), ("down", down):
            fields[name], parts = as_operand(given.b, name, given.b.ndim - 2)
            fields |= {f"{name}_{extra}": dtype for extra, dtype in given.extras.dtypes.items()}
            buffers |= parts | {f"{name}_{extra}": x for extra, x in given.extras.buffers.items()}
        if experts is not None:
            fields["routing"] = Routing(down.b.shape[0], experts.shape[1], weights.dtype.name)
        fields["out_dtype"] = "float32" if composition.summed_axes(split) else layer.out_dtype
        assert isinstance(layer.activation, str)
        (m, k), (f, d) = x.shape, down.b.shape[-2:]
        return GatedMlp(m, k, f, d, x.dtype.name, activation=layer.activation, **fields), buffers

    def compute(self, platform: str, split: Split, *leaves: jax.Array) -> list[jax.Array]:
        own = composition.own_share(self.tree.unflatten(leaves), split)
        problem, buffers = self._for_kernel(own, split)
        out = None
        if problem is not None:
            out = (serve.if_any_kernel(problem, buffers, platform, self.layer.kernel) or {}).get(
                "out"
            )
        if out is None:
            out = composition.compose(self.layer, own, split, fuse=True)
        return [composition.total(self.layer, out, leaves[0], split)]

    def composed(self, *leaves: Any) -> jax.Array:
        """The result from ordinary products, which any transformation can take."""

        def on_shard(split: Split, *shards: jax.Array) -> list[jax.Array]:
            own = composition.own_share(self.tree.unflatten(shards), split)
            out = composition.compose(self.layer, own, split, fuse=False)
            return [composition.total(self.layer, out, shards[0], split)]

        return primitive.trace_on_shards(on_shard, self.signature(*leaves), *leaves)[0]


def _labels(given: Arguments, stack: Labels, k: str | None, n: str) -> list[Labels]:
    """The labels of each leaf of one product's arguments."""
    labels: list[Labels] = leaf_labels(given.b, (*stack, n), k)
    labels += [(*stack, n)] * len(given.extras.arrays)
    if given.quantize_a is not None:
        scale, key = given.quantize_a.global_scale, given.quantize_a.key
        labels += [] if isinstance(scale, str | None) else [stack[: scale.ndim]]
        labels += [] if key is None else [(None,) * key.ndim]
    if given.b_update is not None:
        batch, rows = stack[: given.b_update.batch_rank], stack[given.b_update.batch_rank :]
        labels += [(*batch, k, None), (*batch, None, *rows, n), ()]
    return labels


def _jvp(primals: Any, tangents: Any, *, operation: LayerOperation) -> Any:
    return jvp_of(lambda *leaves: [operation.composed(*leaves)], primals, tangents)


def _batch(leaves: Any, dims: Any, *, operation: LayerOperation) -> Any:
    """Treats a mapped axis as more tokens. With mapped weights, the products' own rules apply."""
    inputs, size = operation.tree.unflatten(leaves), mapped_size(leaves, dims)
    marked = operation.tree.unflatten([-1 if dim is None else dim for dim in dims])
    if max(jax.tree.leaves((marked.gate_up, marked.down))) >= 0:
        return [jax.vmap(operation.composed, tuple(dims))(*leaves)], [0]
    names = ("x", "experts", "weights")
    inputs = inputs._replace(
        **{n: lift(getattr(inputs, n), getattr(marked, n), size) for n in names}
    )
    return primitive.bind(layer_p, operation, *jax.tree.leaves(inputs)), [0]


ad.primitive_jvps[layer_p] = _jvp
batching.primitive_batchers[layer_p] = _batch
