"""Works out which of `intercept`'s quantisers apply to each weight."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp

from jax_fp4._arrays import paths
from jax_fp4._arrays.array import FP4Array
from jax_fp4._arrays.paths import Filter
from jax_fp4._arrays.weights import WEIGHTS, base_of
from jax_fp4._models.intercept import jaxprs, uses
from jax_fp4._models.intercept.products import Context
from jax_fp4._models.intercept.views import Marks, Options
from jax_fp4._ops.quantize.quantize import Quantizer


def as_quantizers(given: Any) -> Any:
    """An option as a `Quantizer` or None, or as a dict of them.

    In a dict, an array stands for NVFP4 with that global scale, which is what `calibrate` returns.
    """

    def one(x: Any) -> Quantizer | None:
        return x if x is None or isinstance(x, Quantizer) else Quantizer(x)

    if not isinstance(given, Mapping):
        return one(given)
    return {
        pattern: Quantizer("nvfp4", global_scale=x) if jaxprs.is_array(x) else one(x)
        for pattern, x in given.items()
    }


def resolve(
    given: Mapping[str, Any],
    params: Mapping[str, Any],
    found: Mapping[str, uses.Use],
    include: Filter,
    exclude: Filter,
) -> tuple[Context, dict[str, tuple[Options, Marks]]]:
    """The distinct quantisers, and for each weight which of them apply and its static input scale.

    A static scale travels with its weight, so that each layer of a `scan` gets its own entry. The
    weights' other options are then equal, and a layer that is called many times is traced once.
    """
    ordinary = {name: use.is_ordinary for name, use in found.items() if name in params}
    ordinary |= {name: True for name, x in params.items() if isinstance(x, WEIGHTS)}
    chosen = uses.choose("intercept", ordinary, list(params), include, exclude)
    names, what = [name for name in params if name in chosen], "weights that can be quantised"
    quantizers: dict[tuple[str, int], Quantizer] = {}
    numbers: dict[Any, int] = {}
    result: dict[str, tuple[Options, Marks]] = {}
    by_option = {o: paths.by_pattern("intercept", o, what, names, v) for o, v in given.items()}
    if include is None and isinstance(given.get("quantize_a"), Quantizer):
        for name in _left_dense(params, by_option.get("quantize_b", {})):
            by_option["quantize_a"].pop(name, None)
    for option, value in given.items():
        for name, q in by_option[option].items():
            options, marks = result.get(name, ((), Marks()))
            if option == "quantize_a" and isinstance(value, Mapping) and name in found:
                q, marks = _with_scale_apart(q, found[name], params[name].shape)
            identity = q.format, q.scale_rule, q.square_blocks, id(q.global_scale), id(q.key)
            number = numbers.setdefault(identity, len(numbers))
            quantizers[option, number] = q
            result[name] = (*options, (option, number)), marks
    fp8 = {option for (option, _), q in quantizers.items() if q.format == "fp8"}
    if "quantize_b" in fp8 and "quantize_a" not in fp8:
        raise ValueError(
            "intercept: `quantize_b='fp8'` needs `quantize_a='fp8'`, because the FP8 tensor cores "
            "take both operands in FP8. Pass both, or leave `quantize_b` out."
        )
    return Context(quantizers), result


def _left_dense(params: Mapping[str, Any], quantize_b: Mapping[str, Quantizer]) -> set[str]:
    """The weights that stay dense in a model with FP4 weights, such as its output layer.

    Quantising their inputs would cost accuracy and gain no speed.
    """
    in_fp4 = {name for name, x in params.items() if isinstance(base_of(x), FP4Array)}
    if not in_fp4:
        return set()
    return set(params) - in_fp4 - {name for name, q in quantize_b.items() if q.format != "fp8"}


def _with_scale_apart(
    q: Quantizer, use: uses.Use, shape: tuple[int, ...]
) -> tuple[Quantizer, Marks]:
    """Moves a global scale into `Marks`, if it is a scalar or has one entry for each matrix."""
    if isinstance(q.global_scale, str | None):
        return q, Marks()
    scale = jnp.asarray(q.global_scale, jnp.float32)
    stacked = use.blocking(shape).stacked if scale.ndim else ()
    if scale.shape != tuple(shape[i] for i in stacked):
        return q, Marks()
    return dataclasses.replace(q, global_scale=None), Marks((scale,), (stacked,))
