"""What all our primitives share: types, eager calls, lowering by platform, and sharding.

A primitive has one parameter, an `Operation`, which states its axes and computes one shard. JAX's
three ways to shard all come down to calling it on each shard:

- Inside `shard_map` the operands are shards already. Only their varying axes are tracked.
- With explicit mesh axes the sharding follows from the types, and the lowering is a `shard_map`.
- With automatic axes XLA picks the sharding while it compiles, through `custom_partitioning`.
"""

import abc
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import mlir
from jax.sharding import AbstractMesh, ManualAxisType, NamedSharding

from jax_fp4._backend import native, private_jax
from jax_fp4._backend.dispatch import GPU_PLATFORMS
from jax_fp4._backend.fingerprint import fingerprint
from jax_fp4._primitive import partitioning
from jax_fp4._primitive.signature import Signature, Split, spec_of

private_jax.allow_export(native.CUSTOM_CALLS)


class Operation(abc.ABC):
    """The static part of a call. Subclasses are frozen dataclasses that fit shards of any size."""

    @abc.abstractmethod
    def signature(self, *operands: Any) -> Signature:
        """The axes and result types, given anything with the operands' shapes and dtypes."""

    @abc.abstractmethod
    def compute(self, platform: str, split: Split, *operands: jax.Array) -> Sequence[jax.Array]:
        """Computes a shard of the results from a shard of each operand. Traced during lowering.

        Args:
            platform: "cpu", "cuda", "rocm" or "other", to be passed to `dispatch.run`.
            split: the mesh axes of each sharded label, for collectives such as
                `lax.psum(x, split["k"])`. It is empty on one device and inside `shard_map`.
        """


def define(name: str) -> Primitive:
    """A primitive that runs an `Operation`. Batching and differentiation are left to the caller."""
    primitive = Primitive(name)
    primitive.multiple_results = True
    primitive.def_abstract_eval(
        lambda *types, operation: result_types(operation.signature(*types), *types)
    )
    primitive.def_impl(functools.partial(_run_eagerly, primitive))
    mlir.register_lowering(primitive, functools.partial(_lower, "other"))
    for platform in ("cpu", *GPU_PLATFORMS):
        mlir.register_lowering(primitive, functools.partial(_lower, platform), platform=platform)
    return primitive


def bind(primitive: Primitive, operation: Operation, *operands: Any) -> list[jax.Array]:
    """Applies a primitive from `define`. Its rules get `operation` as a keyword argument."""
    results = primitive.bind(*vary_alike(*operands), operation=operation)
    return partitioning.ask_for_devices(results)


def trace_on_shards(
    compute: partitioning.Compute, signature: Signature, *operands: Any
) -> Sequence[jax.Array]:
    """Calls `compute` on shards during tracing and not lowering, so that it can be differentiated.

    `compute` gets whole arrays in two cases: if the mesh has automatic axes, whose sharding is not
    known yet, and under a sharded `vmap`, where XLA cannot partition a nested `shard_map`.
    """
    types = [jax.typeof(x) for x in operands]
    mesh, split = _mesh_of(types), _explicit_split(signature, types)
    if not mesh.explicit_axes:
        return compute({}, *operands)
    with jax.sharding.use_abstract_mesh(mesh):
        if not (mesh.auto_axes or private_jax.is_in_sharded_vmap()):
            return partitioning.on_explicit_axes(compute, signature, mesh, split, True)(*operands)
        specs = [spec_of(result.labels, split) for result in signature.results]
        whole = functools.partial(compute, {})
        return jax.sharding.auto_axes(whole, axes=mesh.explicit_axes, out_sharding=specs)(*operands)


def vary_alike(*operands: Any) -> list[Any]:
    """Marks each operand as varying over every manual mesh axis that any of them varies over."""
    own = [jax.typeof(x).manual_axis_type.varying for x in operands]
    union = frozenset().union(*own)
    return [
        x if axes == union else jax.lax.pcast(x, tuple(sorted(union - axes)), to="varying")
        for x, axes in zip(operands, own, strict=True)
    ]


def _run_eagerly(primitive: Primitive, *operands: Any, operation: Operation) -> list[jax.Array]:
    if not jax.config.jax_disable_jit:
        return _jitted(primitive, operation)(*operands)
    with jax.disable_jit(False):
        return _jitted(primitive, operation)(*operands)


@functools.lru_cache(maxsize=1024)
def _jitted(primitive: Primitive, operation: Operation) -> Callable[..., list[jax.Array]]:
    def call(*operands: jax.Array) -> list[jax.Array]:
        return bind(primitive, operation, *operands)

    call.__name__ = primitive.name
    return jax.jit(call)


def _mesh_of(types: Sequence[Any]) -> AbstractMesh:
    meshes = (t.sharding.mesh for t in types if not t.sharding.mesh.empty)
    return next(meshes, jax.sharding.get_abstract_mesh())


def _explicit_split(signature: Signature, types: Sequence[Any]) -> Split:
    specs = [t.sharding.spec for t in types]
    if not any(any(spec) for spec in specs):
        return {}
    return signature.split([t.shape for t in types], specs, _mesh_of(types).shape)


def result_types(signature: Signature, *types: Any) -> list[ShapedArray]:
    """The results' types, with their explicit shardings and varying axes."""
    mesh = _mesh_of(types)
    split = _explicit_split(signature, types)
    varying = frozenset().union(*(t.manual_axis_type.varying for t in types))
    return [
        ShapedArray(
            result.shape,
            jax.numpy.dtype(result.dtype),
            sharding=NamedSharding(mesh, spec_of(result.labels, split)),
            manual_axis_type=ManualAxisType(varying=varying),
        )
        for result in signature.results
    ]


def _lower(platform: str, ctx: mlir.LoweringRuleContext, *values: Any, operation: Operation) -> Any:
    signature = operation.signature(*ctx.avals_in)
    compute = functools.partial(operation.compute, platform)
    return partitioning.lower(
        ctx,
        values,
        compute,
        signature,
        _mesh_of(ctx.avals_in),
        _explicit_split(signature, ctx.avals_in),
        functools.partial(fingerprint, platform, operation),
    )
