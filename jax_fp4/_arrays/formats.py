"""The bit patterns of MXFP4 and NVFP4, and their values."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from jax_fp4_kernels.core.format import FORMATS

DENSE_DTYPES = ("bfloat16", "float16", "float32")


def check_format(caller: str, format: object) -> None:
    if not isinstance(format, str) or format not in FORMATS:
        raise ValueError(f"{caller}: `format` must be 'mxfp4' or 'nvfp4'; got {format!r}.")


def dense_dtype(
    caller: str, argument: str, dtype: DTypeLike, fix: str = "Cast the result afterwards."
) -> str:
    """The name of `dtype`, which must be one that kernels read and write."""
    try:
        name = np.dtype(dtype).name
    except TypeError:
        name, fix = repr(dtype), "Pass a dtype such as jnp.bfloat16."
    if name not in DENSE_DTYPES:
        raise TypeError(
            f"{caller}: `{argument}` must be bfloat16, float16 or float32; got {name}. {fix}"
        )
    return name


def dense_array(caller: str, argument: str, x: Any) -> Any:
    """`x` as a JAX or NumPy array of a dtype that kernels read."""
    if not isinstance(x, jax.Array | np.ndarray):
        try:
            x = jnp.asarray(x)
        except (TypeError, ValueError) as error:
            raise TypeError(
                f"{caller}: `{argument}` must be an array; got {type(x).__name__}."
            ) from error
    dtype = jax.dtypes.canonicalize_dtype(x.dtype)
    dense_dtype(caller, argument, dtype, fix="Cast with .astype(jnp.float32).")
    return x


def pad_to(x: jax.Array, *sizes: int, fill: int = 0) -> jax.Array:
    """`x` with its last axes extended to `sizes`."""
    shape = (*x.shape[: x.ndim - len(sizes)], *sizes)
    if shape == x.shape:
        return x
    widths = [(0, new - old, 0) for old, new in zip(x.shape, shape, strict=True)]
    return lax.pad(x, np.array(fill, x.dtype), widths)


def pack(codes: jax.Array) -> jax.Array:
    """uint8 codes `[..., K]` to bytes `[..., K/2]`, low nibble first."""
    pairs = codes.reshape(*codes.shape[:-1], codes.shape[-1] // 2, 2)
    return pairs[..., 0] | (pairs[..., 1] << 4)


def unpack(data: jax.Array) -> jax.Array:
    """Undoes `pack`."""
    codes = (data[..., None] >> np.array([0, 4], np.uint8).reshape(*[1] * data.ndim, 2)) & 15
    return codes.reshape(*data.shape[:-1], 2 * data.shape[-1])


def element_values(codes: jax.Array) -> jax.Array:
    """Unpacked E2M1 codes as float32. XLA fuses this bit arithmetic, but not a table look-up."""
    codes = codes.astype(jnp.uint32)
    size = codes & 7
    # From 1.0 up, a code is a float32's low exponent bits and first fraction bit.
    half = 0x3F000000
    bits = jnp.where(size < 2, size * half, (size << 22) + half)
    return lax.bitcast_convert_type(bits | ((codes & 8) << 28), jnp.float32)


def scale_values(scales: jax.Array, format: str) -> jax.Array:
    """Scale bytes as float32. E4M3's sign bit is ignored, as Blackwell's tensor cores have none."""
    if FORMATS[format].scale_dtype == "float8_e4m3fn":
        return lax.bitcast_convert_type(scales & 0x7F, jnp.float8_e4m3fn).astype(jnp.float32)
    # Shifting E8M0's first and last codes, 2^-127 and NaN, into a float32's exponent would give
    # zero and infinity. Setting the first fraction bit corrects both.
    ends = ((scales == 0) | (scales == 0xFF)).astype(jnp.uint32)
    return lax.bitcast_convert_type((scales.astype(jnp.uint32) << 23) | (ends << 22), jnp.float32)
