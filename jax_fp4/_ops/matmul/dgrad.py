"""A cotangent times frozen weights, on one device.

It sums along N, across the blocks, which no FP4 kernel can do. So the weights are dequantised to
the narrowest type that holds them exactly, without their global scale, for a dense dot.
"""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.interpreters import ad

from jax_fp4._arrays.array import FP4Array
from jax_fp4._backend import dispatch
from jax_fp4._ops.matmul.stacking import Axes, Names, arrange
from jax_fp4._ops.quantize import dequantize
from jax_fp4._reference.matmul import scaled_dot
from jax_fp4_kernels.core.problem import Quantization, ScaledDot


def kernel_for_tangents(kernel: str | None) -> str | None:
    """A tangent is never quantised, so the kernel that was forced may not take it."""
    return kernel if kernel == "reference" else None


def check_linear(a: Any, bias: Any, quantize: Quantization | None) -> None:
    if not ad.is_undefined_primal(a) or bias is not None or quantize is not None:
        raise TypeError(
            "An FP4 product is linear only in a dense operand, without `bias` or a quantiser. "
            "Use jax.vjp in place of jax.linear_transpose."
        )


def dense_dot(
    x: jax.Array, x_labels: Names, y: jax.Array, y_labels: Names, out: Names, **options: Any
) -> jax.Array:
    """An einsum over labels of any length."""
    number = {label: i for i, label in enumerate(dict.fromkeys(x_labels + y_labels))}
    x_axes, y_axes, out_axes = ([number[n] for n in labels] for labels in (x_labels, y_labels, out))
    return jnp.einsum(x, x_axes, y, y_axes, out_axes, **options)


def tied(cotangent: jax.Array, b: FP4Array, platform: str) -> tuple[jax.Array, FP4Array]:
    """Makes `b` wait for the cotangent, or XLA might make every layer's weights dense at once."""
    if platform != "cpu" or cotangent.size == 0:
        return lax.optimization_barrier((cotangent, b))
    # The CPU's scheduler ignores barriers. This is always zero, which XLA cannot tell.
    first = lax.bitcast_convert_type(cotangent.ravel()[0].astype(jnp.float32), jnp.uint32)
    zero = (lax.population_count(first) >> 6).astype(jnp.uint8)
    return cotangent, dataclasses.replace(b, data=b.data | zero, scales=b.scales | zero)


def pull_back(
    cotangent: jax.Array, b: FP4Array, axes: Axes, dtype: str, platform: str, kernel: str | None
) -> jax.Array:
    """The cotangent of `a`, in `dtype`."""
    sizes = dict(zip(axes.out, cotangent.shape, strict=True))
    if 0 in (cotangent.size, b.shape[-1]):
        return jnp.zeros((*(sizes[label] for label in axes.a), b.shape[-1]), dtype)
    scale = b.global_scale
    covered = () if scale is None else axes.b[: scale.ndim]
    if scale is not None and any(n not in axes.a and sizes[n] != 1 for n in covered):
        # It varies along the sum, so it cannot wait until afterwards.
        factor = arrange(scale, covered, axes.out, sizes)
        cotangent, scale = cotangent.astype(jnp.float32) * factor, None

    on_gpu = platform in dispatch.GPU_PLATFORMS
    narrow = cotangent.dtype.name
    if not on_gpu or (narrow, b.format) == ("float16", "mxfp4"):  # E8M0 outranges float16.
        narrow = "float32"
    unscaled = dataclasses.replace(b, global_scale=None)
    weights = dequantize.on_one_device(unscaled, narrow, platform, kernel_for_tangents(kernel))
    is_one_matmul = axes.out == axes.a + axes.b
    if (
        is_one_matmul
        and scale is not None
        and scale.size == 1
        and dtype == narrow == "bfloat16"
        and kernel != "reference"
    ):
        summed = math.prod(weights.shape[:-1])
        problem = ScaledDot(cotangent.size // summed, b.shape[-1], summed)
        given = zip(problem.inputs, (cotangent, weights, scale), strict=True)
        inputs = {buffer.name: jnp.reshape(x, buffer.shape) for buffer, x in given}
        out = dispatch.run(problem, inputs, platform, scaled_dot)["out"]
        return out.reshape(*(sizes[label] for label in axes.a), b.shape[-1])
    out = dense_dot(
        cotangent.astype(narrow),
        axes.out,
        weights,
        (*axes.b, "k"),
        (*axes.a, "k"),
        precision=None if on_gpu else lax.Precision.HIGHEST,
        preferred_element_type=dtype if scale is None and dtype == narrow else jnp.float32,
    )
    if scale is not None:
        kept = tuple(label for label in covered if label in axes.a)
        scale = scale.reshape([sizes[label] for label in kept])
        out *= arrange(scale, kept, (*axes.a, "k"), sizes | {"k": b.shape[-1]})
    return out.astype(dtype)
