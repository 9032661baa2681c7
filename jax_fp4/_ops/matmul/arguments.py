"""Checks the arguments that all products share, while tracing."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jax_fp4._arrays.array import FP4Array
from jax_fp4._arrays.formats import dense_array, dense_dtype
from jax_fp4._backend.dispatch import check_kernel_name
from jax_fp4._backend.serve import check_sizes
from jax_fp4._ops.quantize.quantize import Quantizer


class Arguments(NamedTuple):
    """The arrays of a call. Dense ones have a dtype that kernels take."""

    a: Any
    b: Any
    bias: Any
    quantize_a: Quantizer | None
    quantize_b: Quantizer | None


def checked(
    caller: str,
    a: Any,
    b: Any,
    bias: Any,
    quantize_a: Quantizer | str | None,
    quantize_b: Quantizer | str | None,
    out_dtype: DTypeLike | None,
    kernel: str | None,
) -> tuple[Arguments, str]:
    """The arguments in their usual types, and the result's dtype."""
    check_kernel_name(caller, kernel)
    a, b = (
        x if isinstance(x, FP4Array) else _dense(caller, name, x)
        for name, x in (("a", a), ("b", b))
    )
    for name, x in ("a", a), ("b", b):
        check_sizes(caller, f"the shape of `{name}`", x.shape)
    arguments = Arguments(
        a,
        b,
        None if bias is None else _dense(caller, "bias", bias),
        _quantizer(caller, "a", a, quantize_a, ("mxfp4", "nvfp4", "fp8")),
        _quantizer(caller, "b", b, quantize_b, ("mxfp4", "nvfp4")),
    )
    dense = [jax.dtypes.canonicalize_dtype(x.dtype) for x in (a, b) if not isinstance(x, FP4Array)]
    if len(dense) == 2 and quantize_a is None and quantize_b is None:
        raise TypeError(
            f"{caller}: `a` and `b` are both dense ({dense[0]} and {dense[1]}), and there is "
            "nothing to quantise. Pass an FP4Array from jax_fp4.quantize, or `quantize_b='nvfp4'`, "
            "or use jax.numpy for a dense product."
        )
    if out_dtype is None:
        # Any two different ones of the three promote to float32.
        out_dtype = jnp.bfloat16 if not dense else dense[0] if len(set(dense)) == 1 else jnp.float32
    return arguments, dense_dtype(caller, "out_dtype", out_dtype)


def _dense(caller: str, name: str, x: Any) -> Any:
    if isinstance(x, FP4Array):
        raise TypeError(f"{caller}: `{name}` must be dense; got {x}. Pass its .dequantize().")
    return dense_array(caller, name, x)


def _quantizer(
    caller: str, name: str, x: Any, given: Quantizer | str | None, formats: tuple[str, ...]
) -> Quantizer | None:
    if given is None:
        return None
    format = given.format if isinstance(given, Quantizer) else given
    if not isinstance(format, str) or format not in formats:
        raise ValueError(
            f"{caller}: `quantize_{name}` must be one of {formats}, or a Quantizer for one; "
            f"got {format!r}."
        )
    if isinstance(x, FP4Array):
        raise ValueError(
            f"{caller}: `quantize_{name}` was given, but `{name}` is already {x}. Leave it out."
        )
    return given if isinstance(given, Quantizer) else Quantizer(given)
