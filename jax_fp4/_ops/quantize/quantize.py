"""`quantize`, and `Quantizer`, which carries its options."""

import dataclasses
import functools
import math
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import PartitionSpec
from jax.tree_util import GetAttrKey
from jax.typing import ArrayLike

from jax_fp4._arrays import compiled, parts
from jax_fp4._arrays.array import FP4Array, assemble
from jax_fp4._arrays.formats import check_format, dense_array
from jax_fp4._ops.quantize.quantize_primitive import QuantizeOperation, quantize_p
from jax_fp4._primitive import operation as primitive
from jax_fp4._primitive.partitioning import gathered
from jax_fp4_kernels.core.format import FORMATS

_SQUARES_SHARE_ROWS = (
    "`square_blocks` shares scales between rows, so `global_scale` cannot differ between them. "
    "Leave it out, or give one for each matrix."
)


@jax.tree_util.register_pytree_with_keys_class
@dataclasses.dataclass(frozen=True, eq=False)
class Quantizer:
    """The options of `quantize`, for a product's `quantize_a`, `quantize_b` and `quantize_grad`.

    A pytree whose leaves are the key and a numeric global scale, so both may be traced. For
    `quantize_a` and `quantize_b`, `format` may also be "fp8", which has no options.

    Attributes:
        format, scale_rule, global_scale, key, square_blocks: as in `quantize`.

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
    square_blocks: bool = False

    def __post_init__(self) -> None:
        _check_options("Quantizer", **vars(self))
        if isinstance(self.global_scale, list | tuple):  # Otherwise each number would be a leaf.
            object.__setattr__(self, "global_scale", np.asarray(self.global_scale, np.float32))

    @property
    def rule(self) -> str | None:
        """`scale_rule`, or its default for this format and way of rounding."""
        if self.format not in FORMATS:
            return None
        return scale_rule_for(self.format, self.scale_rule, self.key is not None)

    @property
    def has_default_global_scale(self) -> bool:
        """Whether the format needs a global scale, and `global_scale` does not say which."""
        is_fp4 = self.format in FORMATS
        return is_fp4 and FORMATS[self.format].has_global_scale and self.global_scale is None

    @property
    def fuses(self) -> bool:
        """Whether a product's kernel can apply it to the activations itself."""
        return self.key is None and not self.square_blocks

    def tree_flatten_with_keys(self) -> tuple[Any, Any]:
        by_row = isinstance(self.global_scale, str)
        leaves = {"global_scale": None if by_row else self.global_scale, "key": self.key}
        keyed = [(GetAttrKey(name), leaf) for name, leaf in leaves.items()]
        return keyed, (self.format, self.scale_rule, by_row, self.square_blocks)

    @classmethod
    def tree_unflatten(cls, static: Any, leaves: Any) -> "Quantizer":
        (format, scale_rule, by_row, square_blocks), (global_scale, key) = static, leaves
        unchecked = object.__new__(cls)  # Transformations put any object in the leaves.
        vars(unchecked).update(
            format=format,
            scale_rule=scale_rule,
            global_scale="row" if by_row else global_scale,
            key=key,
            square_blocks=square_blocks,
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
    square_blocks: bool = False,
) -> FP4Array:
    """Rounds a dense array to FP4, in blocks along `axis`.

    Every device gives the same bits. A block that holds NaN or Inf decodes to NaN.

    Args:
        x: bfloat16, float16 or float32 of any shape, such as `[K, N]` with `axis=0`.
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
        square_blocks: one scale for each 16 x 16 tile of a matrix (MXFP4: 32 x 32), so that it has
            the same values whichever of its axes is `axis`. The error is larger, and the result is
            stored as any other.

    Returns:
        An `FP4Array` of `x`'s shape.

    Example:
        >>> import jax.numpy as jnp, jax_fp4
        >>> jax_fp4.quantize(jnp.array([0.3, -1.4, 5.5]), "mxfp4").dequantize().tolist()
        [0.5, -1.5, 6.0]
    """
    check_format("quantize", format)
    _check_options("quantize", format, scale_rule, global_scale, key, square_blocks)
    if not isinstance(global_scale, str | None):  # As a static argument, each would be compiled.
        global_scale = jnp.asarray(global_scale, jnp.float32)
    return compiled.call(
        _quantize_array, x, format, axis, scale_rule, global_scale, key, square_blocks
    )


def _quantize_array(
    x: Any, format: str, axis: Any, rule: Any, global_scale: Any, key: Any, square_blocks: bool
) -> FP4Array:
    if isinstance(x, FP4Array):
        raise TypeError(f"quantize: `x` is already {x}. To requantize, pass x.dequantize().")
    if isinstance(x, Mapping):
        raise TypeError(
            f"quantize: `x` must be an array; got {type(x).__name__}. For a tree of parameters, "
            "use jax_fp4.quantize_tree."
        )
    x = dense_array("quantize", "x", x)
    quantizer = Quantizer(
        format, scale_rule=rule, global_scale=global_scale, key=key, square_blocks=square_blocks
    )
    return apply_quantizer(quantizer, x, axis)


def apply_quantizer(
    quantizer: Quantizer, x: jax.Array, axis: int | Sequence[int], hadamard: bool = False
) -> FP4Array:
    """Applies `quantizer` to a dense array that has already been checked.

    Args:
        hadamard: round the Hadamard transform of each run of 16 along `axis`, whose size must be a
            multiple of the block size. The global scale must cover a matrix.
    """
    format, global_scale = quantizer.format, quantizer.global_scale
    axes = _block_axes(axis, x.shape)
    outer = tuple(size for i, size in enumerate(x.shape, -x.ndim) if i not in axes)
    trailing = -1 - axes[-1]
    batch_rank = max(len(outer) - max(trailing, 1), 0)

    given, global_rank = None, None
    if isinstance(global_scale, str):
        global_rank = len(outer)
    elif global_scale is not None:
        given = parts.shaped_global_scale("quantize", global_scale, outer, batch_rank)
        global_rank = given.ndim
    elif quantizer.has_default_global_scale:
        global_rank = batch_rank
    by_matrix = global_rank in (None, batch_rank)
    if quantizer.square_blocks and not by_matrix:
        raise ValueError(f"quantize: {_SQUARES_SHARE_ROWS}")
    operation = QuantizeOperation(
        format,
        scale_rule_for(format, quantizer.scale_rule, quantizer.key is not None),
        global_rank,
        given is not None,
        quantizer.key is not None,
        trailing if by_matrix else 0,
        hadamard,
        quantizer.square_blocks and bool(outer),  # A vector has no rows to share scales with.
    )
    return _quantize(x, given, quantizer.key, axes, operation)


@functools.partial(jax.jit, static_argnums=(3, 4), inline=True)
def _quantize(
    x: jax.Array,
    given: jax.Array | None,
    key: jax.Array | None,
    axes: tuple[int, ...],
    operation: QuantizeOperation,
) -> FP4Array:
    end = x.ndim - operation.trailing
    at = end - len(axes)
    moved = jnp.moveaxis(gathered(x, axes[1:]), axes, range(at, end))
    before, after = moved.shape[:at], moved.shape[end:]
    merged = moved.reshape(*before, math.prod(moved.shape[at:end]), *after)
    operands = [merged]
    if given is not None:
        given = lax.stop_gradient(given)
        operands.append(given)
    if key is not None:
        sharding = jax.typeof(merged).sharding
        spec = [entry for i, entry in enumerate(sharding.spec) if i != at]
        placed = sharding.update(spec=PartitionSpec(*spec)) if any(spec) else None
        seeds = jax.random.bits(key, (*before, *after), jnp.uint32, out_sharding=placed)
        operands.append(lax.bitcast_convert_type(seeds, jnp.int32))
    data, scales, *computed = primitive.bind(quantize_p, operation, *operands)
    factor = computed[0] if computed else given
    return assemble(data, scales, factor, operation.format, x.shape, axes)


def scale_rule_for(format: str, given: str | None, stochastic: bool) -> str:
    """The rule that was given, or the default. Stochastic rounding needs one that never clips."""
    rules = FORMATS[format].scale_rules
    return given or ("rceil" if stochastic and "rceil" in rules else rules[0])


def _check_options(
    caller: str, format: str, scale_rule: Any, global_scale: Any, key: Any, square_blocks: Any
) -> None:
    if not isinstance(format, str) or format not in (*FORMATS, "fp8"):
        raise ValueError(
            f"{caller}: `format` must be 'mxfp4', 'nvfp4' or, in a product, 'fp8'; got {format!r}."
        )
    if format == "fp8" and any(option is not None for option in (scale_rule, global_scale, key)):
        raise ValueError(f"{caller}: 'fp8' takes no `scale_rule`, `global_scale` or `key`.")
    if not isinstance(square_blocks, bool):
        raise TypeError(f"{caller}: `square_blocks` must be True or False; got {square_blocks!r}.")
    if square_blocks and format == "fp8":
        raise ValueError(f"{caller}: 'fp8' has no blocks, so takes no `square_blocks`.")
    if square_blocks and isinstance(global_scale, str):
        raise ValueError(f"{caller}: {_SQUARES_SHARE_ROWS}")
    if scale_rule is not None and scale_rule not in FORMATS[format].scale_rules:
        raise ValueError(
            f"{caller}: `scale_rule` for {format!r} must be one of "
            f"{FORMATS[format].scale_rules}; got {scale_rule!r}."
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
