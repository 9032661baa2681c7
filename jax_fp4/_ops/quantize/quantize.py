"""`quantize`, and `Quantizer`, which carries its options."""

import dataclasses
import functools
import math
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.tree_util import GetAttrKey
from jax.typing import ArrayLike

from jax_fp4._arrays import parts
from jax_fp4._arrays.array import FP4Array, assemble
from jax_fp4._arrays.formats import check_format, dense_array
from jax_fp4._ops.quantize.quantize_primitive import QuantizeOperation, quantize_p
from jax_fp4._primitive import operation as primitive

# The first of each is the default.
RULES = {"mxfp4": ("floor", "rceil", "even", "mse"), "nvfp4": ("nearest", "mse"), "fp8": ()}


@jax.tree_util.register_pytree_with_keys_class
@dataclasses.dataclass(frozen=True, eq=False)
class Quantizer:
    """The options of `quantize`, for `matmul`'s `quantize_a` and `quantize_b`.

    A pytree whose leaves are the key and a numeric global scale, so both may be traced. For
    `quantize_a`, `format` may also be "fp8", which has no options.

    Example:
        >>> import jax.numpy as jnp, jax_fp4
        >>> even = jax_fp4.Quantizer("mxfp4", scale_rule="even")
        >>> jax_fp4.matmul(jnp.ones((1, 64)), jnp.ones((64, 2)), quantize_b=even).tolist()
        [[64.0, 64.0]]
    """

    format: str
    _: dataclasses.KW_ONLY
    scale_rule: str | None = None
    global_scale: Any = None
    key: Any = None

    def __post_init__(self) -> None:
        _check_options("Quantizer", self.format, self.scale_rule, self.global_scale, self.key)

    @property
    def rule(self) -> str | None:
        """`scale_rule`, or its default for this format and way of rounding."""
        return _rule(self.format, self.scale_rule, self.key) if RULES[self.format] else None

    def tree_flatten_with_keys(self) -> tuple[Any, Any]:
        by_row = isinstance(self.global_scale, str)
        leaves = {"global_scale": None if by_row else self.global_scale, "key": self.key}
        keyed = [(GetAttrKey(name), leaf) for name, leaf in leaves.items()]
        return keyed, (self.format, self.scale_rule, by_row)

    @classmethod
    def tree_unflatten(cls, static: Any, leaves: Any) -> "Quantizer":
        (format, scale_rule, by_row), (global_scale, key) = static, leaves
        unchecked = object.__new__(cls)  # Transformations put any object in the leaves.
        vars(unchecked).update(
            format=format,
            scale_rule=scale_rule,
            global_scale="row" if by_row else global_scale,
            key=key,
        )
        return unchecked


def quantize(
    x: ArrayLike,
    format: str,
    *,
    axis: int | Sequence[int] = -1,
    scale_rule: str | None = None,
    global_scale: ArrayLike | str | None = None,
    key: jax.Array | None = None,
) -> FP4Array:
    """Rounds a dense array to FP4, in blocks along `axis`.

    Every device gives the same bits. A block that holds NaN or Inf decodes to NaN.

    Args:
        x: bfloat16, float16 or float32.
        format: "mxfp4" (blocks of 32, power-of-two scales) or "nvfp4" (blocks of 16, E4M3 scales
            and a float32 global scale).
        axis: the axis that products will contract, or a tuple of adjacent axes to block as one.
        scale_rule: for MXFP4, "floor" (OCP; the default), "rceil" (NVIDIA), "even" (aiter) or
            "mse". For NVFP4, "nearest" (the default) or "mse". "mse" picks the nearby scale with
            the least squared error.
        global_scale: for NVFP4, None for one per matrix, "row" for one per row, or the value. A
            matrix is the block axis and the axes after it, or the last two if the block axis is
            last.
        key: a PRNG key, for unbiased stochastic rounding. Scales then round up.

    Example:
        >>> import jax.numpy as jnp, jax_fp4
        >>> jax_fp4.quantize(jnp.array([0.3, -1.4, 5.5]), "mxfp4").dequantize().tolist()
        [0.5, -1.5, 6.0]
    """
    check_format("quantize", format)
    _check_options("quantize", format, scale_rule, global_scale, key)
    if isinstance(x, FP4Array):
        raise TypeError(f"quantize: `x` is already {x}. To requantize, pass x.dequantize().")
    if isinstance(x, Mapping):
        raise TypeError(
            f"quantize: `x` must be an array; got {type(x).__name__}. For a tree of parameters, "
            "use jax_fp4.quantize_tree."
        )
    x = dense_array("quantize", "x", x)
    axes = _block_axes(axis, x.shape)
    outer = tuple(size for i, size in enumerate(x.shape, -x.ndim) if i not in axes)
    batch_rank = max(len(outer) - max(-1 - axes[-1], 1), 0)

    given, global_rank = None, None
    if isinstance(global_scale, str):
        global_rank = len(outer)
    elif global_scale is not None:
        given = parts.given_global_scale("quantize", global_scale, format, outer, batch_rank)
        global_rank = given.ndim
    elif format == "nvfp4":
        global_rank = batch_rank
    rule = _rule(format, scale_rule, key)
    operation = QuantizeOperation(format, rule, global_rank, given is not None, key is not None)
    return _quantize(x, given, key, axes, operation)


@functools.partial(jax.jit, static_argnums=(3, 4), inline=True)
def _quantize(
    x: jax.Array,
    given: jax.Array | None,
    key: jax.Array | None,
    axes: tuple[int, ...],
    operation: QuantizeOperation,
) -> FP4Array:
    moved = jnp.moveaxis(x, axes, range(-len(axes), 0))
    stored = moved.reshape(*moved.shape[: -len(axes)], math.prod(moved.shape[-len(axes) :]))
    operands = [stored]
    if given is not None:
        given = lax.stop_gradient(given)
        operands.append(given)
    if key is not None:
        sharding = jax.typeof(stored).sharding
        placed = sharding if any(sharding.spec) else None
        operands.append(jax.random.uniform(key, stored.shape, jnp.float32, out_sharding=placed))
    data, scales, *computed = primitive.bind(quantize_p, operation, *operands)
    factor = computed[0] if computed else given
    return assemble(data, scales, factor, operation.format, x.shape, axes)


def _rule(format: str, scale_rule: str | None, key: Any) -> str:
    return scale_rule or ("rceil" if key is not None and format == "mxfp4" else RULES[format][0])


def _check_options(caller: str, format: str, scale_rule: Any, global_scale: Any, key: Any) -> None:
    if not isinstance(format, str) or format not in RULES:
        raise ValueError(
            f"{caller}: `format` must be 'mxfp4', 'nvfp4' or, for `quantize_a`, 'fp8'; "
            f"got {format!r}."
        )
    if format == "fp8" and any(option is not None for option in (scale_rule, global_scale, key)):
        raise ValueError(f"{caller}: 'fp8' takes no `scale_rule`, `global_scale` or `key`.")
    if scale_rule is not None and scale_rule not in RULES[format]:
        raise ValueError(
            f"{caller}: `scale_rule` for {format!r} must be one of {RULES[format]}; "
            f"got {scale_rule!r}."
        )
    if isinstance(global_scale, str) and global_scale != "row":
        raise ValueError(
            f"{caller}: `global_scale` must be None, 'row' or a value; got {global_scale!r}."
        )
    if global_scale is not None:
        parts.check_global_scale(
            caller, 1 if isinstance(global_scale, str) else global_scale, format
        )
    if key is None:
        return
    dtype = getattr(key, "dtype", None)
    if dtype is None or not (jnp.issubdtype(dtype, jax.dtypes.prng_key) or dtype == jnp.uint32):
        raise TypeError(f"{caller}: `key` must come from jax.random.key(seed); got {key!r}.")
    if scale_rule not in (None, "rceil"):
        raise ValueError(
            f"{caller}: `scale_rule` {scale_rule!r} can clip, which would bias the stochastic "
            "rounding that `key` asks for. Leave `scale_rule` out, and scales round up."
        )


def _block_axes(axis: int | Sequence[int], shape: tuple[int, ...]) -> tuple[int, ...]:
    """`axis` as a tuple counted from the end."""
    rank = len(shape)
    try:
        given = [operator.index(i) for i in (axis if isinstance(axis, Sequence) else [axis])]
    except TypeError:
        given = []
    axes = tuple(i - rank if i >= 0 else i for i in given)
    in_range = axes and all(-rank <= i < rank for i in given)
    if not in_range or axes != tuple(range(axes[0], axes[0] + len(axes))):
        raise ValueError(
            "quantize: `axis` must be an axis of `x`, or a tuple of adjacent ones in rising "
            f"order; got axis={axis!r} for shape {shape}."
        )
    if 0 in (shape[i] for i in axes[1:]):
        raise ValueError(
            f"quantize: only the first of axis={axis!r} may be empty; got shape {shape}. "
            "Reshape those axes into one."
        )
    return axes
