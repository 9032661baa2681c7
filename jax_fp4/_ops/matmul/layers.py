"""`mlp` and `moe`: whole layers in one call, so that kernels can fuse their steps."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from jax_fp4._arrays.adapted import Adapted
from jax_fp4._arrays.array import FP4Array
from jax_fp4._arrays.formats import dense_dtype
from jax_fp4._arrays.transformed import Transformed
from jax_fp4._backend.dispatch import check_kernel_name
from jax_fp4._backend.serve import check_sizes
from jax_fp4._ops.matmul import activations, arguments
from jax_fp4._ops.matmul.activations import Activation
from jax_fp4._ops.matmul.adapters import take_apart
from jax_fp4._ops.matmul.composition import Layer, LayerInputs
from jax_fp4._ops.matmul.extras import Extras
from jax_fp4._ops.matmul.layer_primitive import apply_layer
from jax_fp4._ops.quantize.quantize import Quantizer

_Quantizers = Quantizer | str | tuple[Quantizer | str | None, Quantizer | str | None] | None


def mlp(
    x: ArrayLike,
    gate_up: FP4Array | Transformed | Adapted,
    down: FP4Array | Transformed | Adapted,
    *,
    activation: str | Activation = "silu",
    gate_up_bias: ArrayLike | None = None,
    down_bias: ArrayLike | None = None,
    quantize_a: _Quantizers = None,
    quantize_b: _Quantizers = None,
    out_dtype: DTypeLike | None = None,
    kernel: str | None = None,
) -> jax.Array:
    """Computes `activation(x @ gate_up + gate_up_bias) @ down + down_bias`.

    Each product has the numerics of `jax_fp4.matmul`. The activation is computed in float32 and
    rounded once, to `x`'s dtype. Gradients flow to `x`, the biases, any adapters, and any values
    that `activation` closes over.

    Args:
        x: `[..., K]`.
        gate_up: `[K, N]`, with blocks along K. N is 2 F for a gated layer, whose two weights
            `jax_fp4.concatenate` joins, and F for a plain one.
        down: `[F, D]`, with blocks along F.
        activation: a function from float32 `[..., N]` to `[..., F]` that treats each token
            separately, or the name of a gated one. "silu" and "gelu" (the tanh form) take the gate
            `g` from the first F columns and `u` from the rest, and give `f(g) * u`. "gpt_oss" takes
            `g` from the even columns and gives `g * sigmoid(1.702 g) * (u + 1)`, with `g` at most 7
            and `u` within ±7.
        gate_up_bias: `[N]`.
        down_bias: `[D]`.
        quantize_a: as in `matmul`, for the input of both products; or a pair, with one for each.
        quantize_b: "fp8", as in `matmul`, for both weights; or a pair, with one for each.
        out_dtype: by default that of `x`.
        kernel: as in `matmul`.

    Returns:
        `[..., D]`.

    Example:
        >>> import jax.numpy as jnp, jax_fp4
        >>> gate_up = jax_fp4.quantize(jnp.ones((32, 64)), "mxfp4", axis=0)
        >>> down = jax_fp4.quantize(jnp.ones((32, 2)), "mxfp4", axis=0)
        >>> jax_fp4.mlp(jnp.ones(32), gate_up, down).tolist()
        [32768.0, 32768.0]
        >>> up = jax_fp4.quantize(jnp.ones((32, 32)), "mxfp4", axis=0)
        >>> jax_fp4.mlp(jnp.ones(32), up, down, activation=jnp.abs).tolist()
        [1024.0, 1024.0]
    """
    inputs = _checked(
        "mlp", x, (gate_up, down), (gate_up_bias, down_bias), quantize_a, quantize_b, 2
    )
    return apply_layer(_layer("mlp", inputs, activation, out_dtype, kernel), inputs)


def moe(
    x: ArrayLike,
    gate_up: FP4Array | Transformed | Adapted,
    down: FP4Array | Transformed | Adapted,
    experts: ArrayLike,
    weights: ArrayLike,
    *,
    activation: str | Activation = "silu",
    gate_up_bias: ArrayLike | None = None,
    down_bias: ArrayLike | None = None,
    quantize_a: _Quantizers = None,
    quantize_b: _Quantizers = None,
    out_dtype: DTypeLike | None = None,
    kernel: str | None = None,
) -> jax.Array:
    """A mixture of experts: for each token, the weighted sum of the `mlp`s that it chose.

    The sum is in float32, in the order of the choices, and is rounded once. Gradients also flow to
    `weights`, and so to the router.

    Args:
        x: `[..., K]`.
        gate_up: `[E, K, N]`.
        down: `[E, F, D]`.
        experts: `[..., choices]` integers. An id may repeat. One outside `range(E)` adds nothing,
            so use -1 for padding or for an expert that another shard holds.
        weights: `[..., choices]`, the factor of each choice's result.
        gate_up_bias: `[E, N]`.
        down_bias: `[E, D]`.
        quantize_a: as in `mlp`. A `global_scale` of shape `[E]` holds one for each expert.

    The other arguments are those of `jax_fp4.mlp`.

    Returns:
        `[..., D]`.

    Example:
        >>> import jax.numpy as jnp, jax_fp4
        >>> gate_up = jax_fp4.quantize(jnp.ones((4, 32, 64)), "mxfp4", axis=1)
        >>> down = jax_fp4.quantize(jnp.ones((4, 32, 1)), "mxfp4", axis=1)
        >>> ids, weights = jnp.array([[0, 3], [2, -1]]), jnp.full((2, 2), 0.5)
        >>> jax_fp4.moe(jnp.ones((2, 32)), gate_up, down, ids, weights).tolist()
        [[32768.0], [16384.0]]
    """
    inputs = _checked(
        "moe", x, (gate_up, down), (gate_up_bias, down_bias), quantize_a, quantize_b, 3
    )
    ids = arguments.integers("moe", "experts", experts)
    factors, tokens = arguments.dense("moe", "weights", weights), inputs.x.shape[:-1]
    if ids.ndim == 0 or ids.shape[:-1] != tokens:
        raise ValueError(
            f"moe: `experts` must be [..., choices] with the leading axes of `x`, {tokens}; got "
            f"shape {ids.shape}. For one choice for each token, pass experts[..., None]."
        )
    if factors.shape != ids.shape:
        raise ValueError(
            f"moe: `weights` must have the shape of `experts`, {ids.shape}; got {factors.shape}. "
            "Pass only the chosen experts' weights, as jax.lax.top_k gives them."
        )
    check_sizes("moe", "the number of `experts` ids", (ids.size,))
    inputs = inputs._replace(experts=ids, weights=factors)
    return apply_layer(_layer("moe", inputs, activation, out_dtype, kernel), inputs)


def _layer(
    caller: str,
    inputs: LayerInputs,
    activation: str | Activation,
    out_dtype: Any,
    kernel: str | None,
) -> Layer:
    check_kernel_name(caller, kernel)
    width, f = inputs.gate_up.b.shape[-1], inputs.down.b.shape[-2]
    if not callable(activation):
        _check_named_activation(caller, activation, width, f)
    if out_dtype is None:
        out_dtype = jax.dtypes.canonicalize_dtype(inputs.x.dtype)
    dtype = dense_dtype(caller, "out_dtype", out_dtype)
    function = activation if callable(activation) else activations.named_epilogue(activation)
    return Layer(caller, function, dtype, kernel, arguments.is_exact(caller, None))


def _check_named_activation(caller: str, activation: Any, width: int, f: int) -> None:
    if not isinstance(activation, str) or activation not in activations.NAMED:
        raise ValueError(
            f"{caller}: `activation` must be one of {tuple(activations.NAMED)}, or a function "
            f"such as jax.nn.relu; got {activation!r}."
        )
    advice = (
        "Join gate and up with jax_fp4.concatenate([gate, up], axis=-1). For a layer without a "
        "gate, pass a function as `activation`."
    )
    if width % 2:
        raise ValueError(
            f"{caller}: `gate_up` must have an even number of columns for `activation="
            f"{activation!r}`, half gate and half up; got {width}. {advice}"
        )
    if 2 * f != width:
        raise ValueError(
            f"{caller}: `down` must have F = {width // 2} rows for `activation={activation!r}`, "
            f"half the columns of `gate_up`; got {f}. {advice}"
        )


def _checked(
    caller: str,
    x: Any,
    weights: tuple[Any, Any],
    biases: tuple[Any, Any],
    quantize_a: Any,
    quantize_b: Any,
    rank: int,
) -> LayerInputs:
    x = arguments.dense(caller, "x", x)
    for_a, for_b = _pair(caller, "quantize_a", quantize_a), _pair(caller, "quantize_b", quantize_b)
    first, second = (
        _product(caller, name, weights[i], biases[i], for_a[i], for_b[i], rank)
        for i, name in enumerate(("gate_up", "down"))
    )
    (*count, k, _), (*down_count, _, _) = first.b.shape, second.b.shape
    shapes = f"The shapes are {first.b.shape} and {second.b.shape}."
    if x.shape[-1:] != (k,):
        raise ValueError(
            f"{caller}: `x` must be [..., {k}], as `gate_up` {first.b.shape} has K = {k}; got "
            f"shape {x.shape}. A weight stored as [N, K] is used as `w.mT`."
        )
    if count != down_count:
        raise ValueError(
            f"{caller}: `gate_up` has {count[0]} experts and `down` has {down_count[0]}. {shapes} "
            "Pass the same experts of both."
        )
    check_sizes(caller, "the tokens of `x`", (math.prod(x.shape[:-1]),))
    return LayerInputs(x, first, second)


def _pair(caller: str, name: str, given: Any) -> Sequence[Any]:
    """A quantiser for each of the two products. They do not share a key."""
    if isinstance(given, Quantizer) and given.key is not None:
        return [dataclasses.replace(given, key=key) for key in jax.random.split(given.key)]
    pair = given if isinstance(given, tuple | list) else (given, given)
    if len(pair) != 2:
        raise ValueError(
            f"{caller}: `{name}` must be one quantiser, or a pair for `gate_up` and `down`; got "
            f"{len(pair)}."
        )
    return pair


def _product(
    caller: str, name: str, given: Any, bias: Any, quantize_a: Any, quantize_b: Any, rank: int
) -> arguments.Arguments:
    """The arguments of one of the two products, without its input."""
    w, update = take_apart(caller, name, given)
    if not isinstance(w, FP4Array):
        raise TypeError(
            f"{caller}: `{name}` must be an FP4Array; got {type(w).__name__}. Quantize it with "
            "jax_fp4.quantize(w, 'nvfp4', axis=-2)."
        )
    if w.ndim != rank:
        other = "For a stack of experts, use moe." if rank == 2 else "For one matrix, use mlp."
        raise ValueError(f"{caller}: `{name}` must have {rank} axes; got {w}. {other}")
    if w.axis != -2:
        raise ValueError(
            f"{caller}: `{name}` must have its blocks along the contracted axis, -2; got {w}. "
            "A weight stored with that axis last is used as `w.mT`."
        )
    check_sizes(caller, f"the shape of `{name}`", w.shape)
    count = w.shape[:-2]
    if bias is not None:
        bias = arguments.dense(caller, f"{name}_bias", bias)
        if bias.shape != (*count, w.shape[-1]):
            raise ValueError(
                f"{caller}: `{name}_bias` must have shape {(*count, w.shape[-1])}, one for each "
                f"column of `{name}`; got {bias.shape}."
            )
    quantizer, quantize_b = arguments.quantizers(caller, name, None, w, quantize_a, quantize_b)
    if quantizer is not None and not isinstance(quantizer.global_scale, str | None):
        scale = jnp.asarray(quantizer.global_scale, jnp.float32)
        if scale.size != 1 and scale.shape not in (count, (*count, 1, 1)):
            raise ValueError(
                f"{caller}: `quantize_a`'s `global_scale` must be a scalar"
                f"{f', or {count}, one for each expert' * bool(count)}; got shape {scale.shape}. "
                "Leave it out for one computed for each token."
            )
        scale = scale.reshape(() if scale.size == 1 else count)
        quantizer = dataclasses.replace(quantizer, global_scale=scale)
    return arguments.Arguments(
        None, w, Extras.of(bias=bias), quantizer, quantize_b, b_update=update
    )
