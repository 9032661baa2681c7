"""`matmul`, with the shapes of `jax.numpy.matmul`."""

import functools
from typing import Any

import jax
from jax.lax import PrecisionLike
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import ArrayLike, DTypeLike

from jax_fp4._arrays import compiled
from jax_fp4._ops.matmul.arguments import Arguments, Factor, checked
from jax_fp4._ops.matmul.contraction import contract
from jax_fp4._ops.matmul.extras import Extras
from jax_fp4._ops.matmul.product import Axes
from jax_fp4._ops.quantize.quantize import Quantizer


def matmul(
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
    """Computes `a @ b` where either operand, or both, is block-scaled FP4.

    Products are exact and sums are in float32. The global scales come next, then the bias, then
    one rounding. Gradients flow to dense operands and the bias, straight through any quantiser.
    `jax_fp4.explain` reports which kernel runs and why.

    Args:
        a: `[..., M, K]` or `[K]`; dense, or an `FP4Array` with blocks along K.
        b: `[..., K, N]` or `[K]`; dense, or an `FP4Array` with blocks along K. Batch axes
            broadcast without a copy of `b`. Either operand may be a `Transformed` or `lora.Adapted`
            weight.
        bias: `[N]`.
        quantize_a: "mxfp4", "nvfp4", "fp8" or a `Quantizer`, to quantise a dense `a` inside the
            call. Each row gets its own global scale unless one is given.
        quantize_b: "mxfp4", "nvfp4" or a `Quantizer`, to quantise a dense `b`, matrix by matrix.
            For an FP4 `b`, "fp8" together with `quantize_a="fp8"` allows a kernel to round the
            weights to E4M3's precision, so that NVFP4 can use the FP8 tensor cores. They stay
            packed in memory, and a kernel that gains nothing by rounding keeps them exact.
        quantize_grad: a `Quantizer` with a key, to run both backward products in FP4.
        out_dtype: bfloat16, float16 or float32. By default that of the dense operands, promoted,
            or bfloat16 if there is none.
        kernel: forces one kernel by its name, or a family: "reference", "cpu", "hopper", "triton",
            "cute", "cublaslt", "blas", "aiter", "hipblaslt" or "ampere". On Hopper, "ampere" runs
            the code that an A100 would run.
        precision: as in JAX, and by default `jax.default_matmul_precision`. "highest" keeps every
            bit of a float32 operand on a GPU, where the default keeps TF32's. It has no effect on
            other operands.
        preferred_element_type: JAX's name for `out_dtype`.
        out_sharding: the result's sharding along explicit mesh axes.

    Returns:
        `[..., M, N]`, without M or N where an operand is a vector.

    Example:
        >>> import jax.numpy as jnp, jax_fp4
        >>> w = jax_fp4.quantize(jnp.full((64, 2), 1.5), "mxfp4", axis=0)
        >>> jax_fp4.matmul(jnp.ones((1, 64)), w, bias=jnp.array([0.0, 4.0])).tolist()
        [[96.0, 100.0]]
    """
    options = out_dtype, preferred_element_type, kernel, precision, out_sharding
    return compiled.call(_matmul, options, a, b, bias, quantize_a, quantize_b, quantize_grad)


def plain_matmul(a: Any, b: Any) -> jax.Array:
    """`a @ b`. It is the commonest call outside `jit`, so it skips the sorting of arguments."""
    is_traced = compiled.is_traced(a.__class__) and compiled.is_traced(b.__class__)
    return _without_options(a, b) if is_traced else matmul(a, b)


@functools.partial(jax.jit, inline=True)
def _without_options(a: Factor, b: Factor) -> jax.Array:
    return matmul(a, b)


def _matmul(options: tuple[Any, ...], a: Any, b: Any, bias: Any, *quantizers: Any) -> jax.Array:
    call, arguments = checked(
        "matmul", Arguments(a, b, Extras.of(bias=bias), *quantizers), *options
    )
    a_shape, b_shape = arguments.a.shape, arguments.b.shape
    for name, shape in ("a", a_shape), ("b", b_shape):
        if not shape:
            raise ValueError(f"matmul: `{name}` must have at least one axis; got a scalar.")
    a_batch, b_batch = (
        tuple(f"batch{i}" for i in range(len(shape) - 2, 0, -1)) for shape in (a_shape, b_shape)
    )
    m, n = ("m",) * (len(a_shape) > 1), ("n",) * (len(b_shape) > 1)
    columns = b_shape[-1] if n else 1
    for name, x in arguments.extras.buffers.items():
        if x.shape != (columns,):
            raise ValueError(
                f"matmul: `{name}` must have shape ({columns},), one for each column of `b`; got "
                f"{x.shape}. Add an array of any other shape to the result yourself."
            )
    if not n:
        arguments = arguments._replace(extras=jax.tree.map(lambda x: x[0], arguments.extras))
    out = (*max(a_batch, b_batch, key=len), *m, *n)
    labels = Axes((*a_batch, *m, "sum"), (*b_batch, "sum", *n), out)
    return contract(call, arguments, labels)
