"""The one place where products take a `lora.Adapted` weight."""

import dataclasses
from typing import TYPE_CHECKING, Any

import jax
from jax import lax

from jax_fp4._arrays.adapted import Adapted
from jax_fp4._arrays.array import FP4Array
from jax_fp4._ops.matmul import unquantized
from jax_fp4._ops.matmul.product import Axes, Product
from jax_fp4._primitive.rules import add_terms

if TYPE_CHECKING:
    from jax_fp4._ops.matmul.arguments import Arguments


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Update:
    """An `Adapted` weight without its base. Both factors start with `batch_rank` batch axes."""

    lora_a: Any
    lora_b: Any
    scale: Any
    batch_rank: int = dataclasses.field(metadata={"static": True})


def take_apart(caller: str, name: str, x: Any) -> tuple[Any, Update | None]:
    """The base and the update of an adapted weight, or else `x` and None."""
    if not isinstance(x, Adapted):
        return x, None
    shapes = x.lora_a.shape, x.lora_b.shape
    expected = x.factor_axes(x.shape, shapes[0][-1])
    if shapes != expected:
        raise ValueError(
            f"{caller}: the factors of `{name}` must have shapes {expected[0]} and {expected[1]} "
            f"for {x.base}; got {shapes[0]} and {shapes[1]}. Make them with "
            "jax_fp4.lora.add."
        )
    return x.base, Update(x.lora_a, x.lora_b, x.scale, x.batch_rank)


def add_updates(out: jax.Array, product: Product, arguments: "Arguments") -> jax.Array:
    """`out`, the product with the base, plus that with the update. K is the operands' last axis."""
    axes, x, update = product.axes, arguments.a, arguments.b_update
    if arguments.a_update is not None:
        axes, x, update = axes.swapped(), arguments.b, arguments.a_update
    if update is None:
        return out
    if isinstance(x, FP4Array):
        x = x.dequantize(product.out_dtype)
    cut, down, up = update.batch_rank, update.lora_a, update.lora_b
    if axes.grouped and cut == 0:  # The experts share their first factor.
        cut, down, up = 1, lax.broadcast(down, up.shape[1:2]), up.swapaxes(0, 1)
    matrices, rows = axes.b[:cut], axes.b[cut:]
    down = lax.collapse(down, cut, down.ndim - 1).astype(x.dtype)
    up = (update.scale * up).astype(x.dtype)
    low = (*(label for label in axes.out if label in axes.a + matrices), "rank")

    first = Axes((*axes.a, "k"), (*matrices, "k", "rank"), low)
    second = Axes(low, (*matrices, "rank", *rows), axes.out)
    sizes = arguments.group_sizes
    x = unquantized.dot(Product(first, x.dtype.name, exact=product.exact), x, down, sizes)
    x = unquantized.dot(dataclasses.replace(product, axes=second), x, up, sizes)
    return add_terms([out, x], out)
