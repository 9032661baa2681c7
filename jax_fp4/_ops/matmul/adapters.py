"""The one place where products take a `lora.Adapted` or `Transformed` weight.

`take_apart` splits such a weight into its bare base and an `Update`, which lists the wrappers from
the outside in. `multiply` then applies each of them around the product with the base.
"""

import dataclasses
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_fp4._arrays.adapted import Adapted, DenseWeight
from jax_fp4._arrays.array import FP4Array
from jax_fp4._arrays.methods import block_axes
from jax_fp4._arrays.pytrees import static
from jax_fp4._arrays.shardings import mesh_axes
from jax_fp4._arrays.transformed import Transformed
from jax_fp4._ops.matmul import unquantized
from jax_fp4._ops.matmul.extras import NO_EXTRAS, Extras
from jax_fp4._ops.matmul.product import EXPERT, ROW, Axes, Names, Product, arrange
from jax_fp4._primitive.partitioning import gathered, reshard
from jax_fp4._primitive.rules import add_terms
from jax_fp4._primitive.signature import Labels
from jax_fp4._reference.groups import expert_of_rows


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _LowRank:
    """An `Adapted` weight without its base. Both factors start with `batch_rank` batch axes."""

    lora_a: Any
    lora_b: Any
    scale: float = static()
    batch_rank: int = static()

    def labels(self, outer: Labels, k: str | None) -> list[Labels]:
        batch, rows = outer[: self.batch_rank], outer[self.batch_rank :]
        return [(*batch, k, None), (*batch, None, *rows)]

    def term(self, product: Product, axes: Axes, x: jax.Array, sizes: Any) -> jax.Array:
        """The product of `x`, which has the labels `axes.a`, with the update."""
        cut, down, up = self.batch_rank, self.lora_a, self.lora_b
        if axes.grouped and cut == 0:  # The experts share their first factor.
            cut, down, up = 1, lax.broadcast(down, up.shape[1:2]), up.swapaxes(0, 1)
        matrices, rows = axes.b[:cut], axes.b[cut:]
        down = lax.collapse(down, cut, down.ndim - 1).astype(x.dtype)
        up = (self.scale * up).astype(x.dtype)
        low = (*(label for label in axes.out if label in axes.a + matrices), "rank")

        first = Axes((*axes.a, "k"), (*matrices, "k", "rank"), low)
        second = Axes(low, (*matrices, "rank", *rows), axes.out)
        x = unquantized.dot(Product(first, x.dtype.name, exact=product.exact), x, down, sizes)
        return unquantized.dot(dataclasses.replace(product, axes=second), x, up, sizes)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Transform:
    """A `Transformed` weight without its base. Its arrays start with `batch_rank` batch axes.

    `offset_product` is None beside an offset if the weight has been cut along K.
    """

    input_scale: Any
    rotation: Any
    input_offset: Any
    offset_product: Any
    batch_rank: int = static()

    def labels(self, outer: Labels, k: str | None) -> list[Labels]:
        batch = outer[: self.batch_rank]
        parts = self.input_scale, self.rotation, self.input_offset, self.offset_product
        labels = (*batch, k), (*batch, None, None), (*batch, k), outer
        return [own for x, own in zip(parts, labels, strict=True) if x is not None]

    def without_offset(self) -> "_Transform":
        return dataclasses.replace(self, input_offset=None, offset_product=None)

    def apply(self, axes: Axes, x: jax.Array, sizes: Any, exact: bool) -> tuple[jax.Array, Names]:
        """The transformed `x` and its labels. It gains any batch axis of the transform it lacks."""
        parts = self.input_offset, self.input_scale, self.rotation
        parts = jax.tree.map(lambda p: reshard(p, jax.P()), parts)
        matrices = axes.b[: self.batch_rank]
        if EXPERT in matrices:
            experts = expert_of_rows(reshard(sizes, jax.P()), x.shape[0])
            parts = jax.tree.map(lambda p: jnp.take(p, experts, 0, mode="clip"), parts)
            matrices = (ROW, *matrices[1:])
        labels = (*axes.a, *(label for label in matrices if label not in axes.a))
        (offset, scale, rotation), dtype, own, k = parts, x.dtype, axes.a, x.shape[-1]
        for operation, vector in (operator.sub, offset), (operator.mul, scale):
            if vector is not None:
                extents = dict.fromkeys(labels, 1) | dict(zip(matrices, vector.shape, strict=False))
                vector = arrange(lax.collapse(vector, len(matrices)), matrices, labels, extents)
                x, own = operation(lax.expand_dims(x, range(len(own), len(labels))), vector), labels
        if rotation is not None:
            size, sharding = rotation.shape[-1], jax.typeof(x).sharding
            if any(k // size % sharding.mesh.shape[name] for name in mesh_axes(sharding.spec[-1])):
                x = gathered(x, [x.ndim - 1])
            runs = Axes((*own, "run", "old"), (*matrices, "old", "new"), (*labels, "run", "new"))
            x = x.reshape(*x.shape[:-1], k // size, size)
            x = unquantized.dot(Product(runs, dtype.name, exact=exact), x, rotation)
            x, own = lax.collapse(x, x.ndim - 2), labels
        return x.astype(dtype), own


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Update:
    """What was taken off a weight, outermost first, and the axes that it expects to be summed."""

    steps: tuple[_LowRank | _Transform, ...]
    axes: tuple[int, ...] = static()

    def labels(self, outer: Labels, k: str | None) -> list[Labels]:
        """The labels of each leaf, given those of the weight's outer axes and of its one K axis."""
        return [labels for step in self.steps for labels in step.labels(outer, k)]

    @property
    def rotation_size(self) -> int:
        """How many adjacent channels are mixed, so that K cannot be sharded between them."""
        rotations = (step.rotation for step in self.steps if isinstance(step, _Transform))
        return next((x.shape[-1] for x in rotations if x is not None), 1)

    def map_offset_product(self, function: Callable[[jax.Array], jax.Array]) -> "Update":
        """The update with `function` applied to the one term that is already summed over K."""
        steps = (
            dataclasses.replace(step, offset_product=jax.tree.map(function, step.offset_product))
            if isinstance(step, _Transform)
            else step
            for step in self.steps
        )
        return Update(tuple(steps), self.axes)


def take_apart(caller: str, name: str, x: Any) -> tuple[Any, Update | None]:
    """The bare base and the update of an adapted or transformed weight, or else `x` and None."""
    steps: list[_LowRank | _Transform] = []
    while isinstance(x, Adapted | Transformed):
        if isinstance(x, Transformed):
            x.check_shapes()
            x = x.with_frozen_parts()
            known = None if x.is_cut else x.offset_product
            steps.append(_Transform(x.input_scale, x.rotation, x.input_offset, known, x.batch_rank))
        else:
            _check_factors(caller, name, x)
            steps.append(_LowRank(x.lora_a, x.lora_b, x.scale, x.batch_rank))
        x = x.base
    if not steps:
        return x, None
    return x.values if isinstance(x, DenseWeight) else x, Update(tuple(steps), block_axes(x))


def _check_factors(caller: str, name: str, x: Adapted) -> None:
    if x.base is None:
        raise TypeError(
            f"{caller}: `{name}` is an adapter without its weight. Undo jax_fp4.partition with "
            "jax_fp4.combine first."
        )
    shapes = x.lora_a.shape, x.lora_b.shape
    expected = x.factor_axes(x.shape, shapes[0][-1])
    if shapes != expected:
        raise ValueError(
            f"{caller}: the factors of `{name}` must have shapes {expected[0]} and {expected[1]} "
            f"for {x.base}; got {shapes[0]} and {shapes[1]}. Make them with jax_fp4.lora.add. "
            "vmap and scan can slice an adapted weight only along a leading axis that counts its "
            "matrices. For another axis, map w.dequantize(), or call the function through "
            "jax_fp4.intercept."
        )


def along(x: Any, update: Update | None, own: Names, summed: Names) -> tuple[Any, Update | None]:
    """An operand and its update, for a product that sums over the labels `summed`.

    A dense base can be summed along other axes than its adapter expects. The update is then merged.
    """
    if update is None or tuple(own.index(n) - len(own) for n in summed) == update.axes:
        return x, update
    (step,) = update.steps
    assert isinstance(step, _LowRank)
    whole = Adapted(DenseWeight(x, update.axes), step.lora_a, step.lora_b, step.scale)
    return whole.dequantize(x.dtype), None


def multiply(
    of_base: Callable[[Product, Any], jax.Array], product: Product, arguments: Any
) -> jax.Array:
    """The product with the whole weight, given that with its base. K is the operands' last axis."""
    swapped = arguments.a_update is not None
    field, other = ("a_update", "b") if swapped else ("b_update", "a")
    update = getattr(arguments, field)
    if update is None:
        return of_base(product, arguments)
    step, *inner = update.steps
    rest = arguments._replace(**{field: Update(tuple(inner), update.axes) if inner else None})
    axes, x = product.axes.swapped() if swapped else product.axes, getattr(arguments, other)
    if isinstance(x, FP4Array):
        x = x.dequantize(product.out_dtype if isinstance(step, _LowRank) else "float32")
    if isinstance(step, _LowRank):
        out = multiply(of_base, product, rest)
        return add_terms([out, step.term(product, axes, x, arguments.group_sizes)], out)
    # An offset serves only to make the input's rounding errors smaller.
    if (arguments.quantize_b if swapped else arguments.quantize_a) is None:
        step = step.without_offset()
    if step.input_offset is not None:
        term = step.offset_product
        if term is None:
            term = _offset_product(of_base, arguments, len(axes.b))
        rest = rest._replace(extras=_with_added_bias(rest.extras, term, axes.b))
    x, labels = step.apply(axes, x, arguments.group_sizes, product.exact)
    axes = dataclasses.replace(product.axes, **{other: labels})
    return multiply(of_base, dataclasses.replace(product, axes=axes), rest._replace(**{other: x}))


def _offset_product(
    of_base: Callable[[Product, Any], jax.Array], arguments: Any, outer_rank: int
) -> jax.Array:
    """The product of the offset with the weight, whose outermost step is its transform."""
    swapped = arguments.a_update is not None
    step = (arguments.a_update or arguments.b_update).steps[0]
    outer = tuple(f"outer{i}" for i in range(outer_rank))  # Experts are a plain stack here.
    axes = Axes(outer[: step.batch_rank], outer, outer)
    offset = {"b" if swapped else "a": lax.collapse(step.input_offset, step.batch_rank)}
    unset = dict.fromkeys(["quantize_a", "quantize_b", "quantize_grad", "group_sizes"])
    plain = Product(axes.swapped() if swapped else axes, "float32", exact=True)
    return multiply(of_base, plain, arguments._replace(extras=NO_EXTRAS, **offset, **unset))


def _with_added_bias(extras: Extras, term: jax.Array, labels: Names) -> Extras:
    """`extras`, with `term` added to the bias. The axes of `term` have these `labels`."""
    terms = {name: (x, own) for name, x, own in extras}
    if "bias" in terms:
        bias, own = terms["bias"]
        sizes = dict(zip(own + labels, bias.shape + term.shape, strict=True))
        both = tuple(sizes)
        term, labels = arrange(term, labels, both, sizes) + arrange(bias, own, both, sizes), both
    terms["bias"] = term, labels
    arrays, each = zip(*terms.values(), strict=True)
    return dataclasses.replace(extras, arrays=arrays, names=tuple(terms), labels=each)
