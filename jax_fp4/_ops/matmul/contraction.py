"""The product behind every public function, on operands with labelled axes."""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_fp4._arrays.array import FP4Array, block_axes
from jax_fp4._backend.serve import check_sizes
from jax_fp4._fusion.rewrite import fuse
from jax_fp4._ops.matmul import adapters, fp4_grad, straight_through
from jax_fp4._ops.matmul.arguments import Arguments, Call, is_fp8
from jax_fp4._ops.matmul.product import EXPERT, Axes, Names, Product
from jax_fp4._ops.quantize.quantize import Quantizer
from jax_fp4._primitive.partitioning import gathered


@functools.partial(jax.jit, static_argnums=(0, 2), inline=True)
def contract(call: Call, arguments: Arguments, labels: Axes) -> jax.Array:
    """Computes the product that a public function has checked and labelled."""
    product = Product(labels, call.out_dtype, call.kernel, call.exact)
    run = functools.partial(multiply, call.caller, product, arguments)
    # The steps of an input transform or an adapter can run inside the product's launch.
    out = run() if arguments.a_update is arguments.b_update is None else fuse(run)()
    return out if call.out_sharding is None else jax.sharding.reshard(out, call.out_sharding)


def multiply(caller: str, product: Product, arguments: Arguments) -> jax.Array:
    """Computes a product whose `axes` label every axis. Labels not in the result are contracted.

    Every label of an operand is in the result or in the other operand, and none is repeated.
    """
    if is_fp8(arguments.quantize_b):  # The weight stays FP4, and only a kernel can round it.
        product = dataclasses.replace(product, round_b_to_fp8=True)
        arguments = arguments._replace(quantize_b=None)
    a, b = arguments.a, arguments.b
    labels, summed, spare = _match_sizes(caller, a, b, product.axes)
    summed = _block_order(caller, a, b, labels, summed)
    sizes = labels.sizes(a, b)
    check_sizes(caller, "K", (math.prod(sizes[label] for label in summed),))
    # In a grouped product, the extras have a row for each expert and not for each row of `a`.
    covered = (EXPERT, *labels.out[1:]) if labels.grouped else labels.out
    a, a_update = adapters.along(a, arguments.a_update, labels.a, summed)
    b, b_update = adapters.along(b, arguments.b_update, labels.b, summed)
    arguments = arguments._replace(
        a=_k_last(a, labels.a, summed),
        b=_k_last(b, labels.b, summed),
        a_update=a_update,
        b_update=b_update,
        extras=arguments.extras.labelled(caller, covered, sizes),
    )
    a_labels, b_labels = (tuple(n for n in own if n not in summed) for own in (labels.a, labels.b))
    product = dataclasses.replace(product, axes=Axes(a_labels, b_labels, spare + labels.out))

    def of_base(product: Product, given: Arguments) -> jax.Array:
        weights = given.b
        if given.quantize_b is not None and given.b is arguments.b:
            weights = _frozen_weights(b, labels.b, summed, given.quantize_b)
        elif given.quantize_b is not None:  # `b` is the input of `a`, which has transformed it.
            weights = straight_through.frozen(given.b, given.quantize_b)
        if given.quantize_grad is None:
            return straight_through.multiply(caller, product, given, weights)
        fixed_a, fixed_b, weights = lax.stop_gradient((given.a, given.b, weights))
        fixed = given._replace(a=fixed_a, b=fixed_b)
        out = straight_through.multiply(caller, product, fixed, weights)
        k_was_last = labels.a[-1] in summed, labels.b[-1] in summed
        return fp4_grad.attach(out, product, given, k_was_last)

    return lax.squeeze(adapters.multiply(of_base, product, arguments), range(len(spare)))


def _match_sizes(caller: str, a: Any, b: Any, labels: Axes) -> tuple[Axes, Names, Names]:
    """Checks that shared labels have equal sizes. Returns all, contracted and spare labels.

    An axis of size 1 that broadcasts gets a spare label of its own. The result carries that axis
    until it is squeezed away, so no operand is ever copied in order to broadcast it.
    """
    own = {"a": list(labels.a), "b": list(labels.b)}
    summed = tuple(label for label in labels.b if label not in (*labels.out, EXPERT))
    spare = []
    for label in (label for label in labels.a if label in labels.b):
        i, j = labels.a.index(label), labels.b.index(label)
        if a.shape[i] == b.shape[j]:
            continue
        if label in summed or 1 not in (a.shape[i], b.shape[j]):
            need = (
                "contracted, so must be equal" if label in summed else "batch axes, so must match"
            )
            raise ValueError(
                f"{caller}: axis {i} of `a` has size {a.shape[i]} and axis {j} of `b` has size "
                f"{b.shape[j]}, but they are {need}. The shapes are {a.shape} and {b.shape}."
                + (" A weight stored as [N, K] is used as `w.T`." if label in summed else "")
            )
        name, axis = ("a", i) if a.shape[i] == 1 else ("b", j)
        own[name][axis] = f"{label}_spare"
        spare.append(own[name][axis])
    return Axes(tuple(own["a"]), tuple(own["b"]), labels.out), summed, tuple(spare)


def _block_order(caller: str, a: Any, b: Any, labels: Axes, summed: Names) -> Names:
    """The contracted labels in the order in which the FP4 operands join them into K."""
    if not summed:
        raise ValueError(
            f"{caller}: no axis is contracted. An FP4 product sums along the block axis; for an "
            "outer or elementwise product, use .dequantize()."
        )
    orders = set()
    for name, x, own in ("b", b, labels.b), ("a", a, labels.a):
        if not isinstance(x, FP4Array):
            continue
        wanted = tuple(i - x.ndim for i, label in enumerate(own) if label in summed)
        if wanted != block_axes(x):
            axis = wanted[0] if len(wanted) == 1 else wanted
            adjacent = wanted[-1] - wanted[0] < len(wanted)
            raise ValueError(
                f"{caller}: `{name}` must have its blocks along the contracted axis, {axis}; got "
                f"axis={x.axis} for shape {x.shape}. "
                + (
                    f"Quantize the dense array with jax_fp4.quantize(w, {x.format!r}, axis={axis})."
                    if adjacent
                    else "Transpose the dense weights so that those axes are adjacent, and pass "
                    "them to jax_fp4.quantize as `axis`."
                )
            )
        orders.add(tuple(own[i] for i in wanted))
    if len(orders) > 1:
        raise ValueError(
            f"{caller}: `a` and `b` have their contracted axes in different orders. Transpose one "
            "of them before quantising it."
        )
    return orders.pop() if orders else summed


def _k_last(x: Any, own: Names, summed: Names) -> Any:
    """`x` with the contracted axes merged and last."""
    if isinstance(x, FP4Array):
        return straight_through.stored(x)
    positions = [own.index(label) for label in summed]
    x = jnp.moveaxis(gathered(x, positions[1:]), positions, range(-len(summed), 0))
    return lax.collapse(x, x.ndim - len(summed))


def _frozen_weights(b: jax.Array, own: Names, summed: Names, quantizer: Quantizer) -> FP4Array:
    """Quantises `b` with K in the place of its first contracted axis.

    That place decides which axes form one matrix, and so what a global scale covers.
    """
    positions = [own.index(label) for label in summed]
    adjacent = range(min(positions), min(positions) + len(summed))
    b = jnp.moveaxis(gathered(b, positions[1:]), positions, adjacent)
    return straight_through.frozen(b, quantizer, tuple(adjacent))
