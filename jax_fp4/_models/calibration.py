"""`calibrate`: passes over the batches, each of which finishes as many matrices as fit."""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding
from tqdm.auto import tqdm

from jax_fp4._arrays import paths
from jax_fp4._arrays.adapted import Adapted
from jax_fp4._arrays.array import FP4Array, assemble
from jax_fp4._arrays.formats import check_format
from jax_fp4._arrays.paths import Filter
from jax_fp4._arrays.shardings import shardings
from jax_fp4._backend.verify import NO_TUNING
from jax_fp4._models import gptq, hessians
from jax_fp4._models.hessians import NO_SLOT, Pool
from jax_fp4._models.intercept.api import choose_weights, rounded
from jax_fp4._models.intercept.jaxprs import is_array
from jax_fp4._models.intercept.uses import Blocking
from jax_fp4._models.tree import placed_as
from jax_fp4._primitive.partitioning import reshard
from jax_fp4._reference.quantize import global_scale
from jax_fp4_kernels.core.problem import ceil_div

_LEAST_BUDGET = 128 << 20  # Bytes of Hessians. Below this, more passes save nothing worth having.
_HESSIANS_AT_ONCE = 4
# Matrices are fitted together up to this many elements: a CPU's cache, and enough to fill a GPU.
_FITTED_AT_ONCE = (2**20, 2**26)


def calibrate(
    f: Callable[..., Any],
    params: Any,
    batches: Iterable[tuple[Any, ...]],
    *,
    format: str,
    include: Filter = None,
    exclude: Filter = None,
    activation_scales: bool = False,
    max_bytes: int | None = None,
    progress: bool = True,
) -> Any:
    """As `quantize_for`, with each weight rounded to suit the inputs that it really meets.

    It runs `f(params, *batch)` on the dense weights, and rounds each matrix by GPTQ against the
    Hessian of its inputs. Every layer of a `scan` and every expert has its own. A matrix that saw
    few tokens, or none, comes out much as under `scale_rule="mse"`.

    Args:
        batches: tuples of the other arguments of `f`. Thousands of tokens in all are enough. Each
            new shape compiles the model again.
        format, include, exclude: as in `quantize_for`.
        activation_scales: also return, by each weight's path, the static NVFP4 global scale of its
            inputs. It has an entry for each layer or expert.
        max_bytes: about how much memory the Hessians of one pass over the batches may take. By
            default four of the largest, or 128 MiB if that is more. More makes fewer passes.
        progress: whether to show a progress bar.

    Returns:
        `params` with ordinary `FP4Array`s; with `activation_scales`, that and a dict.

    Example:
        >>> import jax, jax.numpy as jnp, jax_fp4
        >>> w, *xs = jax.random.normal(jax.random.key(0), (3, 64, 64))
        >>> def model(params, x):
        ...     return x @ params["w"]
        >>> jax_fp4.calibrate(model, {"w": w}, [(x,) for x in xs], format="nvfp4", progress=False)
        {'w': FP4Array(nvfp4[64, 64], axis=-2)}
    """
    check_format("calibrate", format)
    batches = _checked(batches)
    if max_bytes is not None and not (isinstance(max_bytes, int | np.integer) and max_bytes > 0):
        raise ValueError(f"calibrate: `max_bytes` must be a positive integer; got {max_bytes!r}.")
    chosen = choose_weights("calibrate", f, params, batches[0], include, exclude)
    names, leaves, structure = paths.flatten(params, FP4Array, Adapted)
    params = jax.tree.map(lambda x: jnp.asarray(x) if is_array(x) else x, params)
    weights = dict(zip(*paths.flatten(params, FP4Array, Adapted)[:2], strict=True))
    for name, blocking in chosen.items():  # A shard that cuts a block is refused before the work.
        if isinstance(sharding := weights[name].sharding, NamedSharding):
            with paths.naming("calibrate", name):
                shardings(rounded.eval_shape(weights[name], blocking, format), sharding)
    accumulate = hessians.accumulator(f, chosen)
    slots, passes = _plan(chosen, max_bytes)

    fitted: dict[str, list[Any]] = {name: [] for name in chosen}
    total = sum(blocking.size(blocking.stacked) for blocking in chosen.values())
    with tqdm(total=total, desc="calibrate", unit="matrix", disable=not progress) as bar:
        for tables in passes:
            pools = {k: Pool.empty(count, k) for k, count in slots.items()}
            for i, batch in enumerate(batches):
                bar.set_postfix_str(f"batch {i + 1} of {len(batches)}")
                pools = accumulate(pools, tables, (params, *batch))
            for name, blocking in chosen.items():
                pool = pools[blocking.size(blocking.axes)]
                for part in _fit_all(name, weights[name], blocking, format, pool, tables[name]):
                    fitted[name].append(part)
                    bar.update(len(part[0]))
            del pools, pool  # Before the next pass makes its own.

    scales = {}
    for i, name in enumerate(names):
        if name in chosen:
            w, scales[name] = _joined(fitted.pop(name), chosen[name], format)
            leaves[i] = placed_as(w, leaves[i])
    result = structure.unflatten(leaves)
    return (result, scales) if activation_scales else result


def _checked(batches: Any) -> list[tuple[Any, ...]]:
    fix = "Pass a list of tuples of the arguments after `params`, such as [(x,) for x in inputs]."
    if not isinstance(batches, Iterable):
        raise TypeError(f"calibrate: `batches` is {type(batches).__name__}. {fix}")
    batches = list(batches)
    if not batches:
        raise ValueError(f"calibrate: `batches` is empty. {fix}")
    for i, batch in enumerate(batches):
        if not isinstance(batch, tuple | list):
            raise TypeError(f"calibrate: `batches[{i}]` is {type(batch).__name__}. {fix}")
        for x in jax.tree.leaves(batch):
            is_float = is_array(x) and jnp.issubdtype(x.dtype, jnp.floating)
            if is_float and not jnp.isfinite(x).all():
                raise ValueError(
                    f"calibrate: `batches[{i}]` is not finite: it holds NaN or Inf. Leave that "
                    "batch out, or replace those values; a mask can use a large finite number."
                )
    return batches


def _plan(
    chosen: Mapping[str, Blocking], max_bytes: int | None
) -> tuple[dict[int, int], list[dict[str, np.ndarray]]]:
    """The slots of each K's pool, and for each pass the slots of each weight's matrices."""
    counts = {name: blocking.size(blocking.stacked) for name, blocking in chosen.items()}
    totals: dict[int, int] = {}
    places = {}
    for name, blocking in chosen.items():
        k = blocking.size(blocking.axes)
        places[name] = k, totals.get(k, 0) + np.arange(counts[name], dtype=np.int32)
        totals[k] = totals.get(k, 0) + counts[name]
    budget = max_bytes or max(_LEAST_BUDGET, _HESSIANS_AT_ONCE * 4 * max(totals) ** 2)
    needed = ceil_div(sum(4 * k * k * total for k, total in totals.items()), budget)
    slots = {k: ceil_div(total, needed) for k, total in totals.items()}
    return slots, [
        {n: np.where(at // slots[k] == i, at % slots[k], NO_SLOT) for n, (k, at) in places.items()}
        for i in range(max(ceil_div(totals[k], slots[k]) for k in totals))
    ]


def _fit_all(
    name: str, w: jax.Array, blocking: Blocking, format: str, pool: Pool, table: np.ndarray
) -> Iterator[Any]:
    """The results of `_fit` for the matrices that have a slot, in order."""
    (matrices,), k = np.nonzero(table != NO_SLOT), pool.hessians.shape[-1]
    if not np.asarray(_are_finite(pool.hessians))[table[matrices]].all():
        raise ValueError(
            f"calibrate: on `batches`, the inputs of {name!r} are not finite, or their squares "
            "overflow. Check that `f` gives finite results for these `params` and `batches`."
        )
    limit = _FITTED_AT_ONCE[jax.default_backend() != "cpu"] // (k * k + w.size // len(table))
    at_once = max(min(limit, len(table), len(pool.tokens)), 1)
    for start in range(0, len(matrices), at_once):
        own = matrices[start : start + at_once]
        padded = np.resize(own, at_once)  # One shape, so one compilation.
        parts = _fit(w, pool, padded, table[padded], blocking, format)
        yield [None if x is None else x[: len(own)] for x in parts]


@jax.jit
def _are_finite(hessians: jax.Array) -> jax.Array:
    return jnp.isfinite(jnp.diagonal(hessians, axis1=1, axis2=2).sum(1))


@functools.partial(jax.jit, static_argnames=("blocking", "format"), compiler_options=NO_TUNING)
def _fit(
    w: jax.Array, pool: Pool, matrices: Any, slots: Any, blocking: Blocking, format: str
) -> Sequence[Any]:
    """Data, scales, global scales and the largest inputs."""
    own = jax.tree.map(lambda x: x[slots], pool)
    weights = blocking.matrices(reshard(w, jax.P()))[matrices].mT
    parts = jax.vmap(functools.partial(gptq.fit, format=format))(weights, own.hessians, own.tokens)
    return *parts, own.largest


@functools.partial(jax.jit, static_argnames=("blocking", "format"))
def _joined(parts: Sequence[Any], blocking: Blocking, format: str) -> tuple[FP4Array, jax.Array]:
    """The whole weight, and its activation scales."""
    data, scales, factor, largest = jax.tree.map(lambda *xs: jnp.concatenate(xs), *parts)
    shape = len(data), blocking.size(blocking.axes), data.shape[1]
    w = blocking.restore(assemble(data, scales, factor, format, shape, -2))
    largest = jnp.where(largest > 0, largest, largest.max())  # An idle expert takes the widest.
    static = global_scale(largest[:, None], "nvfp4", 1)
    return w, static.reshape([blocking.shape[i] for i in blocking.stacked])
