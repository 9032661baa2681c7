"""`calibrate`: runs a model on sample batches, and rounds its weights to suit their inputs.

Each pass over the batches collects as many Hessians as fit in memory, and rounds their matrices.
"""

import functools
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import psutil
from jax import lax
from jax.sharding import NamedSharding
from tqdm.auto import tqdm

from jax_fp4._arrays import paths
from jax_fp4._arrays.graph import Graph
from jax_fp4._arrays.paths import Filter
from jax_fp4._arrays.shardings import shardings
from jax_fp4._arrays.weights import WEIGHTS
from jax_fp4._backend.verify import NO_TUNING
from jax_fp4._models import input_transform, rounding
from jax_fp4._models.hessians import NO_SLOT, Accumulator, Pool
from jax_fp4._models.intercept.jaxprs import is_array
from jax_fp4._models.intercept.options import as_quantizers
from jax_fp4._models.intercept.uses import Blocking
from jax_fp4._models.quantize_for import Group, checked_formats, choose_weights, rounded
from jax_fp4._models.tree import placed_as
from jax_fp4._ops.quantize.quantize import Quantizer
from jax_fp4._primitive.partitioning import reshard
from jax_fp4._reference.quantize import global_scale
from jax_fp4_kernels.core.problem import ceil_div

# The most bytes of Hessians on a CPU, where a container may have less memory than the host reports.
_MOST_ON_A_CPU = 8 << 30
# One call fits several small matrices, up to this many elements on a CPU and on a GPU.
_FITTED_AT_ONCE = (2**20, 2**26)
# The bars predict no time, since their first steps are mostly compilation.
_BAR = "{l_bar}{bar}| {n_fmt}/{total_fmt} {unit} [{elapsed}]"


def calibrate(
    f: Callable[..., Any],
    params: Any,
    batches: Iterable[tuple[Any, ...]],
    *,
    format: str | Mapping[str, str | None],
    quantize_a: Quantizer | str | Mapping[str, Any] | None = None,
    include: Filter = None,
    exclude: Filter = None,
    activation_scales: bool = False,
    max_bytes: int | None = None,
    progress: bool = True,
) -> Any:
    """As `quantize_for`, but each weight is rounded to suit the inputs that it really gets.

    It runs `f(params, *batch)` on the dense weights, and rounds each matrix by GPTQ against the
    Hessian of its inputs. Every layer of a `scan` and every expert has its own. A matrix that saw
    few tokens, or none, is rounded almost as by `scale_rule="mse"`.

    Args:
        f: the model, called as `f(params, *batch)`.
        params: a pytree of dense weights, such as `[K, N]`.
        batches: tuples of the other arguments of `f`. Thousands of tokens in all are enough. Each
            new shape compiles the model again.
        format, include, exclude: as in `quantize_for`.
        quantize_a: the option that `intercept` will be given, if activations are to be quantised
            too. Each weight is then corrected for that rounding. It comes back as `Transformed` if
            centring, scaling or rotating its input lowers the error.
        activation_scales: also return, by each weight's path, the static NVFP4 global scale of its
            inputs. It has an entry for each layer or expert. `intercept` takes this dict as its
            `quantize_a`.
        max_bytes: about how much memory the Hessians of one pass over the batches may take. By
            default a quarter of the device's free memory, and on a CPU at most 8 GiB.
        progress: whether to show progress bars.

    Returns:
        A copy of `params` with FP4 weights; with `activation_scales`, that and a dict.

    Example:
        >>> import jax, jax.numpy as jnp, jax_fp4
        >>> w, *xs = jax.random.normal(jax.random.key(0), (3, 64, 64))
        >>> def model(params, x):
        ...     return x @ params["w"]
        >>> jax_fp4.calibrate(model, {"w": w}, [(x,) for x in xs], format="nvfp4", progress=False)
        {'w': FP4Array(nvfp4[64, 64], axis=-2)}
    """
    checked_formats("calibrate", format)
    batches, quantize_a = _checked(batches), as_quantizers(quantize_a)
    if max_bytes is not None and not (isinstance(max_bytes, int | np.integer) and max_bytes > 0):
        raise ValueError(f"calibrate: `max_bytes` must be a positive integer; got {max_bytes!r}.")
    graph = Graph(params, *WEIGHTS)
    on_device = [jnp.asarray(x) if is_array(x) else x for x in graph.leaves]
    params, dense = graph.unflatten(on_device), dict(zip(graph.paths, on_device, strict=True))
    chosen = choose_weights("calibrate", f, params, batches[0], format, include, exclude)
    groups, quantizers = _by_quantizer(chosen, quantize_a)
    for group in groups.values():
        _check_shards(group, dense)

    # The weights of a group have the same inputs, so only the first of each is watched.
    blockings = {name: group.blockings[name] for name, group in groups.items()}
    sample_rows = input_transform.SAMPLE_ROWS if quantizers else 0
    slots, passes = _plan(blockings, sample_rows, max_bytes or _free_bytes() // 4)
    accumulator = Accumulator(f, params, blockings, slots, sample_rows, batches[0])
    fitted: dict[str, list[Any]] = {name: [] for name in groups}
    for number, tables in enumerate(passes, 1):
        title = "calibrate" + f", pass {number} of {len(passes)}" * (len(passes) > 1)
        bar = functools.partial(tqdm, disable=not progress, bar_format=_BAR)
        for batch in bar(batches, f"{title}: running the model", unit="batches"):
            accumulator.add(tables, batch)
        total = sum(_matrix_size(groups[n]) * int((t != NO_SLOT).sum()) for n, t in tables.items())
        with bar(desc=f"{title}: rounding", total=total, unit="weights", unit_scale=True) as done:
            for name, group in groups.items():
                pool, quantizer = accumulator.pools[blockings[name].k], quantizers.get(name)
                for part in _fit_all(group, dense, quantizer, pool, tables[name]):
                    fitted[name].append(part)
                    done.update(_matrix_size(group) * len(part[-1]))
        accumulator.clear()
    del accumulator, pool

    packed, scales = {}, {}
    for name, group in groups.items():
        bases, transform, static = _joined(fitted.pop(name), tuple(group.blockings.values()))
        if not dense[name].committed and len(static.devices()) == 1:
            # Whatever is computed from a ref is committed to its device. Unlike the dense weights,
            # it could then not meet a sharded batch. A copy from the host is not committed.
            bases, transform, static = jax.device_put(jax.device_get((bases, transform, static)))
        weights = rounding.with_transform(bases, transform)
        for path, w in zip(group.blockings, weights, strict=True):
            with paths.naming("calibrate", path):
                packed[path], scales[path] = placed_as(w, dense[path]), static
    result = graph.unflatten(map(packed.get, graph.paths, graph.leaves))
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


def _by_quantizer(
    groups: Sequence[Group], quantize_a: Any
) -> tuple[dict[str, Group], dict[str, Quantizer]]:
    """The groups and their activations' quantisers, by their first weights' paths.

    A group is split where its weights need different transforms, or shapes of one.
    """
    names = [name for group in groups for name in group.blockings]
    given = paths.by_pattern("calibrate", "quantize_a", "weights to quantise", names, quantize_a)
    split: dict[Any, Group] = {}
    quantizers = {}
    for number, group in enumerate(groups):
        for name, b in group.blockings.items():
            q = given.get(name) if b.stack_leads else None
            key = number, q and (q.format, q.rule, *(b.shape[i] for i in b.axes))
            if key not in split and q is not None:
                quantizers[name] = Quantizer(q.format, scale_rule=q.rule)
            split.setdefault(key, Group(group.format, {})).blockings[name] = b
    return {next(iter(group.blockings)): group for group in split.values()}, quantizers


def _check_shards(group: Group, dense: Mapping[str, jax.Array]) -> None:
    """Refuses a shard that would cut a block, before the work is done."""
    for name, blocking in group.blockings.items():
        if isinstance(sharding := dense[name].sharding, NamedSharding):
            with paths.naming("calibrate", name):
                packed = rounded.eval_shape(dense[name], blocking, group.format, None, None)
                shardings(packed, sharding)


def _free_bytes() -> int:
    memory = jax.local_devices()[0].memory_stats() or {}
    if "bytes_limit" in memory:
        return memory["bytes_limit"] - memory["bytes_in_use"]
    return min(psutil.virtual_memory().available, 4 * _MOST_ON_A_CPU)


def _matrix_size(group: Group) -> int:
    """The elements in one matrix of each weight of the group together."""
    return sum(b.size(range(len(b.shape))) // b.size(b.stacked) for b in group.blockings.values())


def _plan(
    blockings: Mapping[str, Blocking], sample_rows: int, budget: int
) -> tuple[dict[int, int], list[dict[str, np.ndarray]]]:
    """The number of slots in each K's pool, and for each pass the slot of each matrix."""
    totals: dict[int, int] = {}
    places = {}
    for name, blocking in blockings.items():
        k, count = blocking.k, blocking.size(blocking.stacked)
        places[name] = k, totals.get(k, 0) + np.arange(count, dtype=np.int32)
        totals[k] = totals.get(k, 0) + count
    size = sum(4 * k * (k + sample_rows) * total for k, total in totals.items())
    slots = {k: ceil_div(total, ceil_div(size, max(budget, 1))) for k, total in totals.items()}
    return slots, [
        {n: np.where(at // slots[k] == i, at % slots[k], NO_SLOT) for n, (k, at) in places.items()}
        for i in range(max(ceil_div(totals[k], slots[k]) for k in totals))
    ]


def _fit_all(
    group: Group, dense: Mapping[str, Any], quantizer: Any, pool: Pool, table: np.ndarray
) -> Iterator[Any]:
    """The results of `_fit` for the matrices that have a slot, a few at a time and in order."""
    (matrices,), (slots, k, _) = np.nonzero(table != NO_SLOT), pool.hessians.shape
    limit = _FITTED_AT_ONCE[jax.default_backend() != "cpu"] // (k * k + _matrix_size(group))
    at_once = max(min(limit, len(table), slots), 1)
    weights, blockings = [dense[n] for n in group.blockings], tuple(group.blockings.values())
    for start in range(0, len(matrices), at_once):
        own = matrices[start : start + at_once]
        padded = np.resize(own, at_once)  # Every call has one shape, so it is compiled once.
        part, finite = _fit(
            weights, pool, padded, table[padded], quantizer, blockings, group.format
        )
        if not finite:
            raise ValueError(
                f"calibrate: on `batches`, the inputs of {next(iter(group.blockings))!r} are not "
                "finite, or their squares overflow. Check that `f` gives finite results for these "
                "`params` and `batches`."
            )
        yield (
            part
            if len(own) == at_once
            else jax.tree.map(operator.itemgetter(slice(len(own))), part)
        )


@functools.partial(jax.jit, static_argnums=(5, 6), compiler_options=NO_TUNING)
def _fit(
    weights: Sequence[jax.Array],
    pool: Pool,
    matrices: Any,
    slots: Any,
    quantizer: Quantizer | None,
    blockings: Sequence[Blocking],
    format: str,
) -> tuple[Any, jax.Array]:
    """The weights, transform and largest input of some matrices, and whether inputs were finite."""

    def one(weights: Sequence[jax.Array], own: Pool) -> Any:
        inputs = rounding.Inputs(own.hessians, own.tokens, own.sums, own.sample)
        bases, transform = rounding.fit(weights, inputs, quantizer, format)
        return bases, transform, input_transform.largest_input(own.largest, transform)

    own = jax.tree.map(lambda ref: ref[slots], pool)
    pairs = zip(weights, blockings, strict=True)
    chosen = [b.matrices(reshard(w, jax.P()))[matrices].mT for w, b in pairs]
    finite = jnp.isfinite(jnp.trace(own.hessians, axis1=1, axis2=2)).all()
    if jax.default_backend() != "cpu":
        return jax.vmap(one)(chosen, own), finite
    # A batched LAPACK call waits for XLA's thread pool. It would deadlock if the devices of a mesh,
    # which all run this program, occupied every thread.
    return lax.map(lambda pair: one(*pair), (chosen, own)), finite


@functools.partial(jax.jit, static_argnums=1)
def _joined(parts: Sequence[Any], blockings: Sequence[Blocking]) -> tuple[Any, Any, jax.Array]:
    """A group's whole weights, the transform of its input, and its static activation scales."""
    bases, transform, largest = jax.tree.map(lambda *xs: jnp.concatenate(xs), *parts)
    first = blockings[0]
    if transform is not None:
        scale, rotation, offset = transform
        channels = (*first.stack_shape, *(first.shape[i] for i in first.axes))
        rotation = rotation.reshape(*first.stack_shape, *rotation.shape[1:])
        transform = input_transform.Transform(
            scale.reshape(channels), rotation, offset.reshape(channels)
        )
    largest = jnp.where(largest > 0, largest, largest.max())  # An idle expert takes the largest.
    static = global_scale(largest[:, None], "nvfp4", 1).reshape(first.stack_shape)
    return [b.restore(w) for b, w in zip(blockings, bases, strict=True)], transform, static
