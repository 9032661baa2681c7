"""Lowers a function of one shard to a program for the whole mesh."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
from jax.core import ShapedArray
from jax.experimental.custom_partitioning import ArrayMapping, SdyShardingRule, custom_partitioning
from jax.experimental.xla_metadata import set_xla_metadata
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from jax_fp4._backend import fallback, private_jax
from jax_fp4._primitive.signature import Labels, Signature, Split, mesh_axes_of, spec_of

# Takes a `Split` and a shard of each operand, and gives a shard of each result.
Compute = Callable[..., Sequence[jax.Array]]

# `custom_partitioning` needs the devices, and JAX passes them to the lowering only if the program
# has a primitive from a private list. Such a program can have only one mesh, and no abstract one.
# So our real primitives stay off that list. This identity is on it, and is added to the program
# only where a mesh axis may be automatic.
_devices_p = Primitive("fp4_needs_devices")
_devices_p.def_impl(lambda x: x)
_devices_p.def_abstract_eval(lambda kind: kind)
ad.deflinear2(_devices_p, lambda cotangent, _: [cotangent])
batching.defvectorized(_devices_p)
mlir.register_lowering(_devices_p, lambda _, x: [x])
private_jax.require_devices_during_lowering(_devices_p)


def ask_for_devices(results: Sequence[jax.Array]) -> list[jax.Array]:
    """`results`, marked so that `lower` can shard them along automatic axes."""
    mesh = jax.typeof(results[0]).sharding.mesh
    if mesh.empty or (mesh.auto_axes and not mesh.manual_axes):
        return [_devices_p.bind(result) for result in results]
    return list(results)


def reshard(x: jax.Array, spec: PartitionSpec, mesh: AbstractMesh | None = None) -> jax.Array:
    """Reshards `x` to `spec` along explicit mesh axes, in steps that XLA can handle.

    XLA's partitioner can abort the process when several mesh axes move at once, so in that case
    `x` is first gathered along those that move.
    """
    own = jax.typeof(x).sharding
    have, want = (mesh_axes_of(each, x.ndim) for each in (own.spec, spec))
    if have == want:
        return x
    mesh = own.mesh if mesh is None else mesh
    kept = list(map(_common_start, have, want))
    leaving, coming = (sum(map(len, side)) - sum(map(len, kept)) for side in (have, want))
    if leaving and coming and leaving + coming > 2:
        x = jax.sharding.reshard(x, NamedSharding(mesh, PartitionSpec(*(k or None for k in kept))))
    return jax.sharding.reshard(x, NamedSharding(mesh, spec))


def gathered(x: jax.Array, axes: Iterable[int]) -> jax.Array:
    """`x`, unsharded along `axes`. When a reshape merges axes, only the first may be sharded."""
    spec = list(jax.typeof(x).sharding.spec)
    for axis in axes:
        spec[axis] = None
    return reshard(x, PartitionSpec(*spec))


def _common_start(first: tuple[str, ...], second: tuple[str, ...]) -> tuple[str, ...]:
    return max((first[:n] for n in range(len(first) + 1) if first[:n] == second[:n]), key=len)


def lower(
    ctx: mlir.LoweringRuleContext,
    values: Sequence[Any],
    compute: Compute,
    signature: Signature,
    mesh: AbstractMesh,
    split: Split,
    fingerprint: Callable[[], str],
) -> Any:
    """Emits `compute` for every device of `mesh`.

    Args:
        split: the sharding along explicit mesh axes.
        fingerprint: gives a key that changes whenever the code that `compute` emits could.
    """
    context = ctx.module_context.axis_context
    manual = getattr(context, "manual_axes", ())
    free = [axis for axis, size in mesh.shape.items() if size > 1 and axis not in manual]
    explicit = tuple(axis for axis in free if axis in mesh.explicit_axes)
    automatic = [axis for axis in free if axis not in explicit]
    if mesh.empty:
        automatic = ["any"] if getattr(context, "num_devices", 1) > 1 else []
    elif isinstance(context, mlir.ShardingContext) and context.abstract_mesh is None:
        automatic = []  # A mesh is set, but nothing in the program is placed on it.

    if automatic and (obstacle := _obstacle(ctx)):
        fallback.warn(
            f"jax_fp4 cannot shard along automatic mesh axes {obstacle}, so every device gathers "
            "the operands. Use explicit mesh axes, or a shard_map over all axes."
        )
    elif automatic:
        run = _automatic(compute, signature, fingerprint())
        if explicit:
            specs = [spec_of(result.labels, split) for result in signature.results]
            run = jax.sharding.auto_axes(run, axes=mesh.explicit_axes, out_sharding=specs)
        with jax.sharding.use_abstract_mesh(mesh):
            return mlir.lower_fun(run)(ctx, *values)
    if explicit:
        with jax.sharding.use_abstract_mesh(mesh):
            return mlir.lower_fun(on_explicit_axes(compute, signature, mesh, split))(ctx, *values)
    # Types without a mesh, so that `compute` need not care about varying axes.
    types: Sequence[Any] = ctx.avals_in
    bare = ctx.replace(avals_in=[ShapedArray(t.shape, t.dtype) for t in types])
    return mlir.lower_fun(functools.partial(compute, {}))(bare, *values)


def _obstacle(ctx: mlir.LoweringRuleContext) -> str | None:
    """A phrase that says why `custom_partitioning` cannot work here, or None if it can."""
    context = ctx.module_context.axis_context
    if not isinstance(context, mlir.ShardingContext):
        return "inside a shard_map over other axes"
    if ctx.module_context.lowering_parameters.for_export:
        return "in an exported function"
    return "without a NamedSharding" if context.abstract_mesh is None else None


def on_explicit_axes(
    compute: Compute,
    signature: Signature,
    mesh: AbstractMesh,
    split: Split,
    check_vma: bool = False,
) -> Compute:
    """`compute` for whole arrays, as a `shard_map`."""
    specs = tuple(spec_of(labels, split) for labels in signature.operands)
    on_shards = jax.shard_map(
        lambda *shards: list(compute(split, *shards)),
        mesh=mesh,
        axis_names=set(mesh.explicit_axes),
        in_specs=specs,
        out_specs=[spec_of(result.labels, split) for result in signature.results],
        check_vma=check_vma,
    )
    return lambda *operands: on_shards(*map(reshard, operands, specs, [mesh] * len(specs)))


def _automatic(compute: Compute, signature: Signature, fingerprint: str) -> Compute:
    def on_shards(split: Split, *shards: jax.Array) -> list[jax.Array]:
        # The caller's mesh may still be set, and its explicit axes do not apply to a shard.
        with jax.sharding.use_abstract_mesh(AbstractMesh((), ())):
            return list(compute(split, *shards))

    def partition(mesh: Mesh, operands: Any, results: Any) -> tuple[Any, ...]:
        split = signature.split(
            [x.shape for x in operands],
            [x.sharding.spec for x in operands],
            mesh.shape,
            [x.sharding.spec for x in results],
        )
        return (
            mesh,
            functools.partial(on_shards, split),
            [NamedSharding(mesh, spec_of(result.labels, split)) for result in signature.results],
            tuple(NamedSharding(mesh, spec_of(labels, split)) for labels in signature.operands),
        )

    def whole(*operands: jax.Array) -> list[jax.Array]:
        # Only the types are used. Tracing `compute` here would compile for sizes that never run.
        return [jax.numpy.zeros(result.shape, result.dtype) for result in signature.results]

    partitioned = custom_partitioning(whole)
    partitioned.def_partition(partition, sharding_rule=_shardy_rule(signature))

    def run(*operands: jax.Array) -> list[jax.Array]:
        # `partition` runs after the compilation cache's key is made. The fingerprint puts what it
        # depends on into that key.
        with set_xla_metadata(jax_fp4_fingerprint=fingerprint):
            return partitioned(*operands)

    return run


def _shardy_rule(signature: Signature) -> SdyShardingRule:
    whole: list[str] = []

    def mapping(labels: Labels) -> ArrayMapping:
        factors = []
        for label in labels:
            if label is None:
                whole.append(f"whole{len(whole)}")
            factors.append(whole[-1] if label is None else f"axis_{label}")
        return ArrayMapping(*factors)

    operands = tuple(map(mapping, signature.operands))
    results = tuple(mapping(result.labels) for result in signature.results)
    return SdyShardingRule(operands, results, need_replication_factors=tuple(whole))
