"""`fuse`, and the primitive `fp4_fused` that stands for a group in the rewritten program.

The primitive keeps the equations that it replaces. They run wherever no kernel takes the group,
and they are what JAX differentiates, maps and shards.
"""

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.core import ShapedArray
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Primitive, jaxpr_as_fun
from jax.interpreters import ad, batching, mlir

from jax_fp4._backend import dispatch, serve
from jax_fp4._backend.dispatch import GPU_PLATFORMS, Choice
from jax_fp4._fusion import search
from jax_fp4._fusion.graph import Graph, inlined, variables
from jax_fp4._fusion.groups import Chain, Group
from jax_fp4._ops.matmul.primitives import matmul_p
from jax_fp4._primitive.rules import jvp_of
from jax_fp4._reference.matmul import reference

# A jitted function with so few products is a part of a layer, such as an MLP, whose neighbours may
# fuse with it. A larger one stays a call, which is lowered once however often it is made.
_MOST_INLINED_PRODUCTS = 3

fused_p = Primitive("fp4_fused")
fused_p.multiple_results = True

# JAX's caches go by the identity of a jaxpr, so each is rewritten once. None means unchanged.
_rewritten: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


def fuse(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function` of arrays, with the arithmetic around its FP4 products fused into them."""

    def fused(*args: Any) -> Any:
        traced, shapes = jax.make_jaxpr(function, return_shape=True)(*args)
        results = jaxpr_as_fun(_rewrite_parameter(traced))(*jax.tree.leaves(args))
        return jax.tree.unflatten(jax.tree.structure(shapes), results)

    return fused


def _rewrite_parameter(value: Any) -> Any:
    """A parameter of an equation, with any jaxpr in it rewritten. It is `value` if none changes."""
    if type(value) is tuple:
        items = tuple(map(_rewrite_parameter, value))
        return value if all(new is old for new, old in zip(items, value, strict=True)) else items
    if not isinstance(value, Jaxpr | ClosedJaxpr):
        return value
    if value not in _rewritten:
        old = getattr(value, "jaxpr", value)
        new = _rewrite(old)
        # From JAX 0.11 the two types are one, and `replace` has kept the constants.
        is_closed = not isinstance(value, Jaxpr)
        _rewritten[value] = (
            None if new is old else ClosedJaxpr(new, value.consts) if is_closed else new
        )
    return value if _rewritten[value] is None else _rewritten[value]


def _rewrite(jaxpr: Any) -> Any:
    jaxpr = inlined(jaxpr, _small_body)
    eqns = list(map(_with_bodies_rewritten, jaxpr.eqns))
    if any(new is not old for new, old in zip(eqns, jaxpr.eqns, strict=True)):
        jaxpr = jaxpr.replace(eqns=eqns)
    graph = Graph(jaxpr)
    groups = search.find_products(graph)
    fused = [group for group in groups if not group.is_one_product]
    if not fused:
        return jaxpr
    graph = Graph(graph.replaced([_equation(graph, group) for group in fused]))
    live = [group for group in groups if group.results[0] in graph.producer]
    return graph.replaced([_equation(graph, chain) for chain in search.find_chains(graph, live)])


def _with_bodies_rewritten(eqn: JaxprEqn) -> JaxprEqn:
    if eqn.primitive is fused_p:
        return eqn
    params = {name: _rewrite_parameter(value) for name, value in eqn.params.items()}
    is_same = all(params[name] is value for name, value in eqn.params.items())
    return eqn if is_same else eqn.replace(params=params)


def _small_body(eqn: JaxprEqn) -> Any:
    """The body of a call of `jit` that has a few products and no options, or else None."""
    if eqn.primitive.name != "jit" or eqn.effects:
        return None
    params, body = eqn.params, eqn.params["jaxpr"].jaxpr
    is_placed = any(
        isinstance(sharding, jax.sharding.Sharding)
        for sharding in (*params["in_shardings"], *params["out_shardings"])
    )
    is_small = 0 < _count_products(body) <= _MOST_INLINED_PRODUCTS
    return body if is_small and not (is_placed or body.constvars) else None


def _count_products(jaxpr: Any) -> int:
    calls = (eqn.params["jaxpr"].jaxpr for eqn in jaxpr.eqns if eqn.primitive.name == "jit")
    return sum(eqn.primitive is matmul_p for eqn in jaxpr.eqns) + sum(map(_count_products, calls))


def _equation(graph: Graph, group: Group) -> JaxprEqn:
    inputs, results = variables(group.inputs), list(group.results)
    params = {"group": group, "unfused": ClosedJaxpr(graph.part(inputs, results), ())}
    product = (group.up if isinstance(group, Chain) else group).eqns[0]
    return product.replace(primitive=fused_p, params=params, invars=inputs, outvars=results)


def _unfused(*operands: Any, group: Group, unfused: ClosedJaxpr) -> list[jax.Array]:
    return jaxpr_as_fun(unfused)(*operands)


def _launch(choice: Choice, *operands: Any, group: Group, unfused: ClosedJaxpr) -> list[jax.Array]:
    values = dict(zip(unfused.jaxpr.invars, operands, strict=True))

    def read(v: Any) -> jax.Array:
        return jax.numpy.asarray(v.val, v.aval.dtype) if isinstance(v, Literal) else values[v]

    given = group.buffers(read)
    inputs = {
        buffer.name: given[buffer.name].reshape(buffer.shape) for buffer in group.problem.inputs
    }
    outputs = dispatch.launch(choice, inputs, reference)
    pairs = zip(group.problem.outputs, group.results, strict=True)
    return [outputs[buffer.name].reshape(v.aval.shape) for buffer, v in pairs]


def _lower(platform: str, ctx: mlir.LoweringRuleContext, *values: Any, **params: Any) -> Any:
    choice = None
    if not _is_partitioned(ctx.module_context.axis_context):
        choice = serve.optional_kernel(params["group"].problem, dispatch.target_of(platform), None)
    function = _unfused if choice is None else functools.partial(_launch, choice)
    return mlir.lower_fun(function)(ctx, *values, **params)


def _is_partitioned(context: Any) -> bool:
    """Whether XLA has yet to cut the arrays among devices, which the plain products handle."""
    if isinstance(context, mlir.ShardingContext):
        return context.num_devices > 1
    return any(n > 1 for axis, n in context.mesh.shape.items() if axis not in context.manual_axes)


def _result_types(*_: Any, group: Group, unfused: ClosedJaxpr) -> list[ShapedArray]:
    return unfused.out_avals


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], **params: Any) -> Any:
    return jvp_of(functools.partial(_unfused, **params), primals, tangents)


def _transpose(cotangents: Sequence[Any], *operands: Any, **params: Any) -> list[Any]:
    linear = {i: x.aval for i, x in enumerate(operands) if ad.is_undefined_primal(x)}

    def of_linear(values: dict[int, jax.Array]) -> list[jax.Array]:
        return _unfused(*(values.get(*pair) for pair in enumerate(operands)), **params)

    (found,) = jax.linear_transpose(of_linear, linear)(list(map(ad.instantiate_zeros, cotangents)))
    return [found.get(i) for i in range(len(operands))]


def _batch(operands: Sequence[Any], dims: Sequence[int | None], **params: Any) -> Any:
    results = fuse(jax.vmap(functools.partial(_unfused, **params), tuple(dims)))(*operands)
    return results, [0] * len(results)


fused_p.def_impl(_unfused)
fused_p.def_abstract_eval(_result_types)
ad.primitive_jvps[fused_p] = _jvp
ad.primitive_transposes[fused_p] = _transpose
batching.primitive_batchers[fused_p] = _batch
mlir.register_lowering(fused_p, functools.partial(_lower, "other"))
for _platform in GPU_PLATFORMS:
    mlir.register_lowering(fused_p, functools.partial(_lower, _platform), platform=_platform)
