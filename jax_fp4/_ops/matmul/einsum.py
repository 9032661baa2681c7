"""`dot_general` and `einsum`: the product for weights with more axes than a matrix."""

import operator
from collections.abc import Sequence
from typing import Any

import jax
from jax.lax import PrecisionLike
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import ArrayLike, DTypeLike
from opt_einsum.parser import parse_einsum_input

from jax_fp4._arrays import compiled
from jax_fp4._ops.matmul.arguments import Arguments, Factor, checked
from jax_fp4._ops.matmul.contraction import contract
from jax_fp4._ops.matmul.extras import Extras
from jax_fp4._ops.matmul.product import Axes
from jax_fp4._ops.quantize.quantize import Quantizer

_Pair = tuple[Sequence[int], Sequence[int]]


def dot_general(
    a: Factor,
    b: Factor,
    dimension_numbers: tuple[_Pair, _Pair],
    precision: PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    *,
    bias: ArrayLike | None = None,
    quantize_a: Quantizer | str | None = None,
    quantize_b: Quantizer | str | None = None,
    quantize_grad: Quantizer | None = None,
    out_dtype: DTypeLike | None = None,
    kernel: str | None = None,
    out_sharding: NamedSharding | PartitionSpec | None = None,
) -> jax.Array:
    """`jax.lax.dot_general` with FP4 operands, whose block axes must be the contracted ones.

    Args:
        a, b: dense arrays or FP4 weights, as in `matmul`. The result has the shape that JAX's
            function gives.
        dimension_numbers: `((a's contracted axes, b's), (a's batch axes, b's))`.
        bias: has the shape of the result's last axes.

    The other arguments, and the numerics, are those of `jax_fp4.matmul`.

    Example:
        >>> import jax.numpy as jnp, jax_fp4
        >>> w = jax_fp4.quantize(jnp.ones((64, 4, 8)), "nvfp4", axis=0)
        >>> jax_fp4.dot_general(jnp.ones((3, 64)), w, (((1,), (0,)), ((), ()))).shape
        (3, 4, 8)
    """
    options = out_dtype, preferred_element_type, kernel, precision, out_sharding
    quantizers = quantize_a, quantize_b, quantize_grad
    return compiled.call(_dot_general, dimension_numbers, options, a, b, bias, *quantizers)


def _dot_general(
    dimension_numbers: Any, options: tuple[Any, ...], a: Any, b: Any, bias: Any, *quantizers: Any
) -> jax.Array:
    given = Arguments(a, b, Extras.of(bias=bias), *quantizers)
    call, arguments = checked("dot_general", given, *options)
    shapes = arguments.a.shape, arguments.b.shape
    try:
        (a_summed, b_summed), (a_batch, b_batch) = dimension_numbers
        pairs = [*zip(a_batch, b_batch, strict=True), *zip(a_summed, b_summed, strict=True)]
        sides = [[operator.index(pair[side]) for pair in pairs] for side in (0, 1)]
        valid = all(
            len(set(axes) & set(range(len(shape)))) == len(axes)
            for axes, shape in zip(sides, shapes, strict=True)
        )
    except (TypeError, ValueError):
        valid = False
    if not valid:
        raise ValueError(
            "dot_general: `dimension_numbers` must be ((a's contracted axes, b's), (a's batch "
            "axes, b's)), which pair distinct axes counted from 0; got "
            f"{dimension_numbers!r} for shapes {shapes[0]} and {shapes[1]}."
        )
    a_labels, b_labels = (
        tuple(f"pair{axes.index(i)}" if i in axes else f"{name}{i}" for i in range(len(shape)))
        for name, axes, shape in zip("ab", sides, shapes, strict=True)
    )
    free = (label for label in a_labels + b_labels if not label.startswith("pair"))
    out = (*(f"pair{i}" for i in range(len(a_batch))), *free)
    return contract(call, arguments, Axes(a_labels, b_labels, out))


def einsum(
    spec: str,
    a: Factor,
    b: Factor,
    *,
    bias: ArrayLike | None = None,
    quantize_a: Quantizer | str | None = None,
    quantize_b: Quantizer | str | None = None,
    quantize_grad: Quantizer | None = None,
    out_dtype: DTypeLike | None = None,
    kernel: str | None = None,
    precision: PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    out_sharding: NamedSharding | PartitionSpec | None = None,
) -> jax.Array:
    """`jax.numpy.einsum` of two operands, where an FP4 one has its blocks along the summed axes.

    Args:
        spec: such as "btd,dhk->bthk". It may use "..." and may leave the result out. No letter may
            be repeated within an operand, or be summed in only one.
        a, b: dense arrays or FP4 weights, as in `matmul`, with an axis for each of their letters.
        bias: has the shape of the result's last axes.

    The other arguments, and the numerics, are those of `jax_fp4.matmul`.

    Example:
        >>> import jax.numpy as jnp, jax_fp4
        >>> w = jax_fp4.quantize(jnp.ones((4, 16, 8)), "nvfp4", axis=(0, 1))
        >>> jax_fp4.einsum("thk,hkd->td", jnp.ones((3, 4, 16)), w).shape
        (3, 8)
    """
    options = out_dtype, preferred_element_type, kernel, precision, out_sharding
    return compiled.call(_einsum, spec, options, a, b, bias, quantize_a, quantize_b, quantize_grad)


def _einsum(
    spec: str, options: tuple[Any, ...], a: Any, b: Any, bias: Any, *quantizers: Any
) -> jax.Array:
    given = Arguments(a, b, Extras.of(bias=bias), *quantizers)
    call, arguments = checked("einsum", given, *options)
    labels = _parse(spec, arguments.a.shape, arguments.b.shape)
    return contract(call, arguments, labels)


def _parse(spec: str, a_shape: tuple[int, ...], b_shape: tuple[int, ...]) -> Axes:
    given = f"got {spec!r} for shapes {a_shape} and {b_shape}"
    if not isinstance(spec, str):
        raise TypeError(f"einsum: `spec` must be a string such as 'td,dh->th'; {given}.")
    try:
        inputs, out, _ = parse_einsum_input((spec, a_shape, b_shape), shapes=True)
        a, b = inputs.split(",")
    except (ValueError, IndexError) as error:
        raise ValueError(
            f"einsum: `spec` is not an einsum of two operands; {given}. {error}"
        ) from None
    if (len(a), len(b)) != (len(a_shape), len(b_shape)):
        raise ValueError(f"einsum: `spec` must have a letter for each axis; {given}.")
    if any(len(set(letters)) < len(letters) for letters in (a, b, out)):
        raise ValueError(
            f"einsum: `spec` must not repeat a letter within an operand or the result; {given}. "
            "Take the diagonal first."
        )
    if alone := sorted((set(a) ^ set(b)) - set(out)):
        raise ValueError(
            f"einsum: `spec` sums over {alone[0]!r}, which only one operand has; {given}. "
            "Keep that axis in the result, and sum it afterwards."
        )
    return Axes(*(tuple(f"letter{ord(c)}" for c in letters) for letters in (a, b, out)))
