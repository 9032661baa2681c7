"""`matmul`, with the shapes of `jax.numpy.matmul`."""

import jax
from jax.typing import ArrayLike, DTypeLike

from jax_fp4._arrays.array import FP4Array
from jax_fp4._ops.matmul.arguments import checked
from jax_fp4._ops.matmul.contraction import Labelled, contract
from jax_fp4._ops.quantize.quantize import Quantizer


def matmul(
    a: ArrayLike | FP4Array,
    b: ArrayLike | FP4Array,
    *,
    bias: ArrayLike | None = None,
    quantize_a: Quantizer | str | None = None,
    quantize_b: Quantizer | str | None = None,
    out_dtype: DTypeLike | None = None,
    kernel: str | None = None,
) -> jax.Array:
    """Computes `a @ b` where either operand, or both, is block-scaled FP4.

    Products are exact and sums are in float32. The global scales come next, then the bias, then
    one rounding. Gradients flow to dense operands and the bias, straight through any quantiser.
    `jax_fp4.explain` reports which kernel runs and why.

    Args:
        a: `[..., M, K]` or `[K]`; dense, or an `FP4Array` with blocks along K.
        b: `[..., K, N]` or `[K]`, likewise. Batch axes broadcast without a copy of `b`.
        bias: `[N]`.
        quantize_a: "mxfp4", "nvfp4", "fp8" or a `Quantizer`, to quantise a dense `a` inside the
            call. Each row gets its own global scale unless one is given.
        quantize_b: "mxfp4", "nvfp4" or a `Quantizer`, to quantise a dense `b`, matrix by matrix.
        out_dtype: bfloat16, float16 or float32. By default that of the dense operands, promoted,
            or bfloat16 if there is none.
        kernel: forces "reference", "cpu", "hopper", "triton", "cute", "cublaslt" or "aiter".

    Returns:
        `[..., M, N]`, without M or N where an operand is a vector.

    Example:
        >>> import jax.numpy as jnp, jax_fp4
        >>> w = jax_fp4.quantize(jnp.full((64, 2), 1.5), "mxfp4", axis=0)
        >>> jax_fp4.matmul(jnp.ones((1, 64)), w, bias=jnp.array([0.0, 4.0])).tolist()
        [[96.0, 100.0]]
    """
    arguments, dtype = checked("matmul", a, b, bias, quantize_a, quantize_b, out_dtype, kernel)
    a_shape, b_shape = arguments.a.shape, arguments.b.shape
    for name, shape in ("a", a_shape), ("b", b_shape):
        if not shape:
            raise ValueError(f"matmul: `{name}` must have at least one axis; got a scalar.")
    a_batch, b_batch = (
        tuple(f"batch{i}" for i in range(len(shape) - 2, 0, -1)) for shape in (a_shape, b_shape)
    )
    m, n = ("m",) * (len(a_shape) > 1), ("n",) * (len(b_shape) > 1)
    if arguments.bias is not None:
        columns = b_shape[-1] if n else 1
        if arguments.bias.shape != (columns,):
            raise ValueError(
                f"matmul: `bias` must have shape ({columns},), one for each column of `b`; got "
                f"{arguments.bias.shape}. Add any other to the result yourself."
            )
        if not n:
            arguments = arguments._replace(bias=arguments.bias[0])
    out = (*max(a_batch, b_batch, key=len), *m, *n)
    labels = Labelled((*a_batch, *m, "sum"), (*b_batch, "sum", *n), out)
    return contract("matmul", arguments, labels, dtype, kernel)
