"""The backward products in FP4, which `quantize_grad` asks for."""

import jax

from jax_fp4._ops.matmul.arguments import Arguments
from jax_fp4._ops.matmul.product import Product


def attach(
    out: jax.Array, product: Product, arguments: Arguments, k_was_last: tuple[bool, bool]
) -> jax.Array:
    """`out`, which has no gradient in `a` or `b`, with gradients to them through FP4 products."""
    raise NotImplementedError("`quantize_grad` is not supported.")
