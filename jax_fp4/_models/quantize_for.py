"""`quantize_for`, and the choice of weights and global scales that `calibrate` shares with it."""

import collections
import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jax_fp4._arrays import paths
from jax_fp4._arrays.array import FP4Array
from jax_fp4._arrays.formats import check_format
from jax_fp4._arrays.graph import Graph, is_nnx
from jax_fp4._arrays.paths import Filter
from jax_fp4._arrays.weights import WEIGHTS
from jax_fp4._models import global_scales
from jax_fp4._models.intercept import uses
from jax_fp4._models.intercept.call import Call, check_callable, is_dense_weight
from jax_fp4._models.intercept.uses import Blocking
from jax_fp4._models.tree import is_float, placed_as
from jax_fp4._ops.quantize.quantize import Quantizer, quantize
from jax_fp4_kernels.core.format import FORMATS


@dataclasses.dataclass(frozen=True)
class Group:
    """Weights that multiply the same inputs and get the same format, such as q, k and v."""

    format: str
    blockings: dict[str, Blocking]


def quantize_for(
    f: Callable[..., Any],
    params: Any,
    *args: Any,
    format: str | Mapping[str, str | None],
    scale_rule: str | None = "mse",
    include: Filter = None,
    exclude: Filter = None,
) -> Any:
    """Quantises each weight that `f(params, *args)` multiplies, along the axes that it sums over.

    `f` is only traced, so `args` may be `jax.ShapeDtypeStruct`s. The weights are converted one at a
    time and keep their sharding. `jax_fp4.summary` shows the outcome, and `intercept` runs it.

    Args:
        format: "mxfp4" or "nvfp4", or a dict from path patterns to formats. The first match wins,
            and a weight that no pattern matches stays dense.
        scale_rule: as in `quantize`, whose standard recipe None selects. Under "mse", NVFP4's
            global scales are powers of two, and weights that multiply the same input share one, so
            that an engine can join them without changing a value.
        include, exclude: as in `quantize_tree`. These stay dense unless `include` names them:
            routers, tables that are looked up, Flax's caches and statistics, weights that are
            summed along different axes in different places, and weights whose summed axes are
            shorter than a block. A pattern such as "layers", which matches the same text in other
            weights' paths, does not name them.

    Returns:
        A copy of `params` with `FP4Array`s in place of those weights.

    Example:
        >>> import jax.numpy as jnp, jax_fp4
        >>> def model(p, ids):
        ...     return jnp.einsum("td,hdk->thk", p["embed"][ids], p["query"])
        >>> params = {"embed": jnp.ones((10, 32)), "query": jnp.ones((4, 32, 8))}
        >>> jax_fp4.quantize_for(model, params, jnp.arange(3), format="nvfp4")["query"]
        FP4Array(nvfp4[4, 32, 8], axis=-2)
    """
    for name in checked_formats("quantize_for", format):
        Quantizer(name, scale_rule=scale_rule)  # Refuses a wrong rule before the model is traced.
    groups = choose_weights("quantize_for", f, params, args, format, include, exclude)
    graph = Graph(params, *WEIGHTS)
    dense, packed = dict(zip(graph.paths, graph.leaves, strict=True)), {}
    for group in groups:
        scales = dict.fromkeys(group.blockings)
        is_abstract = any(isinstance(dense[name], jax.ShapeDtypeStruct) for name in scales)
        if scale_rule == "mse" and FORMATS[group.format].has_global_scale and not is_abstract:
            own = [_global_scale(dense[name], b) for name, b in group.blockings.items()]
            scales = dict(zip(scales, global_scales.shared(own), strict=True))
        for name, blocking in group.blockings.items():
            x, options = dense[name], (blocking, group.format, scale_rule, scales[name])
            with paths.naming("quantize_for", name):
                if isinstance(x, jax.ShapeDtypeStruct):
                    packed[name] = rounded.eval_shape(x, *options)
                else:
                    packed[name] = placed_as(rounded(x, *options), x)
    return graph.unflatten(map(packed.get, graph.paths, graph.leaves))


def checked_formats(caller: str, format: Any) -> list[str]:
    """The formats that a `format` argument names."""
    is_dict = isinstance(format, Mapping)
    names = [name for name in format.values() if name is not None] if is_dict else [format]
    for name in names or [format]:
        check_format(caller, name)
    return names


def choose_weights(
    caller: str,
    f: Callable[..., Any],
    params: Any,
    args: Sequence[Any],
    format: Any,
    include: Filter,
    exclude: Filter,
) -> list[Group]:
    """The dense weights to convert, by their paths in `params`, in the order of their first use."""
    _check_model(caller, f, params)
    call = Call(f, (params, *args), {}, None, is_dense_weight)
    found = {n: use for n, use in call.uses().items() if is_dense_weight(call.params.get(n), True)}
    if not found and any(isinstance(x, WEIGHTS) for x in call.params.values()):
        raise ValueError(f"{caller}: `params` is already quantised. Pass the dense original.")
    ordinary = {name: use.is_ordinary for name, use in found.items()}
    chosen = uses.choose(caller, ordinary, list(call.params), include, exclude)
    what = "weights to quantise (routers and tables count only if `include` names them)"
    formats = paths.by_pattern(caller, "format", what, [n for n in found if n in chosen], format)
    blockings = {name: found[name].blocking(call.params[name].shape) for name in formats}
    # The padding of a weight that is narrower than a block can take more memory than FP4 saves.
    narrow = {name for name, own in formats.items() if blockings[name].k < FORMATS[own].block_size}
    skipped = narrow - paths.named(list(formats), narrow, include)
    groups: dict[Any, Group] = {}
    for name, blocking in blockings.items():
        if name in skipped:
            continue
        own = formats[name]
        key = tuple(found[name].inputs) or name, own, blocking.k, blocking.stack_shape
        groups.setdefault(key, Group(own, {})).blockings[name] = blocking
    if not groups:
        raise ValueError(
            f"{caller}: no weight is chosen. Each of {list(formats)} is narrower than a block, and "
            "stays dense unless `include` names it."
        )
    return list(groups.values())


def _check_model(caller: str, f: Any, params: Any) -> None:
    check_callable(caller, f)
    if is_nnx(f) or (dataclasses.is_dataclass(f) and any(map(is_float, jax.tree.leaves(f)))):
        raise TypeError(
            f"{caller}: `f` must be a function of the weights, and {type(f).__name__} holds its "
            f"own. Pass the model as `params`, as in {caller}(lambda m, x: m(x), model, ...)."
        )
    counts = collections.Counter(Graph(params, *WEIGHTS).paths)
    if repeated := [path for path, count in counts.items() if count > 1]:
        raise ValueError(
            f"{caller}: two leaves of `params` have the path {repeated[0]!r}, because paths join "
            "keys with '/'. Rename one of them."
        )


def _matrices_first(x: jax.Array, blocking: Blocking) -> tuple[jax.Array, list[int], range]:
    """`x` with its stacked axes before its block axes, that order, and the block axes there."""
    last = max(blocking.axes + blocking.stacked)
    leading = [i for i in range(last + 1) if i not in blocking.axes]
    order = [*leading, *blocking.axes, *range(last + 1, x.ndim)]
    return x.transpose(order), order, range(len(leading), last + 1)


@functools.partial(jax.jit, static_argnums=1)
def _global_scale(x: jax.Array, blocking: Blocking) -> jax.Array:
    """A power of two for each matrix, in the shape that `rounded` takes."""
    x, _, axes = _matrices_first(jax.lax.stop_gradient(x), blocking)
    batch_rank = max(axes.start - (axes.stop == x.ndim), 0)
    sizes = jnp.abs(x).astype(jnp.float32)
    largest = jnp.where(jnp.isfinite(sizes), sizes, 0).max(range(batch_rank, x.ndim), initial=0)
    return global_scales.power_of_two(largest)


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def rounded(
    x: jax.Array, blocking: Blocking, format: str, rule: str | None, global_scale: Any
) -> FP4Array:
    """`x` in FP4. Each layer and expert gets a global scale of its own, wherever its axis lies."""
    x, order, axes = _matrices_first(x, blocking)
    w = quantize(x, format, axis=axes, scale_rule=rule, global_scale=global_scale)
    return w.transpose([order.index(i) for i in range(x.ndim)])
