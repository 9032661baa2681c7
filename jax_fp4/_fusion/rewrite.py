"""`fuse`, and the primitive `fp4_fused` that stands for a group in the rewritten program.

The primitive keeps the equations that it replaces. They run wherever no kernel takes the group,
and they are what JAX differentiates, maps and shards.
"""

import contextlib
import dataclasses
import functools
import math
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.core import ShapedArray
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Primitive, jaxpr_as_fun
from jax.interpreters import ad, batching, mlir

from jax_fp4._backend import dispatch, serve
from jax_fp4._backend.dispatch import GPU_PLATFORMS, Choice
from jax_fp4._fusion import search, shards
from jax_fp4._fusion.biases import with_expert_biases
from jax_fp4._fusion.experts import Routed, routed
from jax_fp4._fusion.expressions import Unfusable, body_of_call
from jax_fp4._fusion.graph import Graph, inlined, looked_into, structure, variables
from jax_fp4._fusion.groups import Chain, Products, Read, problem_of
from jax_fp4._fusion.indices import Indices
from jax_fp4._fusion.stacks import with_stacks_as_columns
from jax_fp4._fusion.transposes import without_transposes
from jax_fp4._ops.matmul.primitives import matmul_p
from jax_fp4._primitive.rules import jvp_of
from jax_fp4._reference.matmul import reference
from jax_fp4_kernels import select

# A jitted function with so few products is a part of a layer, such as attention, whose neighbours
# may fuse with it. A larger one stays a call, which is lowered once however often it is made.
_MOST_INLINED_PRODUCTS = 4

Group = Products | Chain | Routed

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
        closed: Any = value
        _rewritten[value] = (
            None if new is old else ClosedJaxpr(new, closed.consts) if is_closed else new
        )
    return value if _rewritten[value] is None else _rewritten[value]


def _rewrite(jaxpr: Any) -> Any:
    jaxpr = with_stacks_as_columns(without_transposes(inlined(jaxpr, _small_body)))
    if any(problem and problem.grouped for problem in map(problem_of, jaxpr.eqns)):
        jaxpr = with_expert_biases(inlined(jaxpr, _indexing_body))
    eqns = list(map(_with_bodies_rewritten, jaxpr.eqns))
    if any(new is not old for new, old in zip(eqns, jaxpr.eqns, strict=True)):
        jaxpr = jaxpr.replace(eqns=eqns)
    try:
        return _with_groups(Graph(jaxpr), may_save=True)
    except Unfusable:  # Saved values can close a circle between groups, though rarely.
        return _with_groups(Graph(jaxpr), may_save=False)


def _with_groups(graph: Graph, may_save: bool) -> Any:
    groups = search.find_products(graph, may_save)
    fused = _equations(graph, [group for group in groups if not group.is_one_product])
    if not fused:
        return graph.jaxpr
    graph = Graph(graph.replaced(fused.values()))
    kept = (group for group in groups if group in fused or group.is_one_product)
    live = [group for group in kept if group.results[0] in graph.producer]
    chains = _equations(graph, search.find_chains(graph, live))
    jaxpr = graph.replaced(chains.values())
    grouped = [chain for chain in chains if chain.problem.up.grouped]
    return _with_routing(Graph(jaxpr), grouped) if grouped else jaxpr


def _with_routing(graph: Graph, chains: Sequence[Chain]) -> Any:
    # Some models give their gathers a custom derivative. The program keeps it, and only the
    # matching looks inside.
    opened = Graph(looked_into(graph.jaxpr, _custom_indexing_body))
    indices, layers, unrouted = Indices(opened), [], []
    for chain in chains:
        try:
            layer = routed(opened, indices, chain)
            if not all(graph.users[v] for v in variables(layer.inputs)):
                raise Unfusable("an input of the experts exists only inside a call")
            layers.append(layer)
        except Unfusable as error:
            # A chain whose result nothing uses has been dropped.
            if (eqn := graph.definition(chain.results[0])) is not None:
                group = dataclasses.replace(chain, unrouted=Unfusable(error.reason, error.equation))
                unrouted.append(eqn.replace(params=eqn.params | {"group": group}))
    return graph.replaced([*unrouted, *_equations(graph, layers).values()])


def _with_bodies_rewritten(eqn: JaxprEqn) -> JaxprEqn:
    params = {name: _rewrite_parameter(value) for name, value in eqn.params.items()}
    is_same = all(params[name] is value for name, value in eqn.params.items())
    return eqn if is_same else eqn.replace(params=params)


def _body(eqn: JaxprEqn) -> Any:
    """The body of a call of `jit` that has no options, or else None."""
    if eqn.primitive.name != "jit" or eqn.effects:
        return None
    params, body = eqn.params, eqn.params["jaxpr"].jaxpr
    is_placed = any(
        isinstance(sharding, jax.sharding.Sharding)
        for sharding in (*params["in_shardings"], *params["out_shardings"])
    )
    return None if is_placed or body.constvars else body


def _small_body(eqn: JaxprEqn) -> Any:
    """The body of a call that has a few products. Earlier groups are taken apart too."""
    if eqn.primitive is fused_p:
        return eqn.params["unfused"].jaxpr
    body = _body(eqn)
    return body if body and 0 < _count_products(body) <= _MOST_INLINED_PRODUCTS else None


def _indexing_body(eqn: JaxprEqn) -> Any:
    """The body of a call that may be a step of routing, such as `jnp.argsort` or `jnp.take`."""
    body = _body(eqn)
    return body if body and not _count_products(body) and _has_indices(body) else None


def _custom_indexing_body(eqn: Any) -> Any:
    """As `_indexing_body`, but also for a function with a custom derivative."""
    if eqn.primitive.name not in ("custom_jvp_call", "custom_vjp_call") or eqn.effects:
        return _indexing_body(eqn)
    body = body_of_call(eqn)
    return None if body.constvars or not _has_indices(body) else body


def _has_indices(jaxpr: Any) -> bool:
    arrays = (v.aval for v in (*jaxpr.invars, *jaxpr.outvars) if v.aval.ndim)
    return any(jax.numpy.issubdtype(x.dtype, jax.numpy.integer) for x in arrays)


def _count_products(jaxpr: Any) -> int:
    keys = {"jit": "jaxpr", fused_p.name: "unfused"}
    calls = (e.params[keys[e.primitive.name]].jaxpr for e in jaxpr.eqns if e.primitive.name in keys)
    return sum(eqn.primitive is matmul_p for eqn in jaxpr.eqns) + sum(map(_count_products, calls))


def _equations(graph: Graph, groups: Sequence[Group]) -> dict[Any, JaxprEqn]:
    """The equation of each group that can be cut out of the graph with only its own products."""
    found = {}
    for group in groups:
        inputs, outputs = variables(group.inputs), list(group.outputs)
        if len(group.eqns) > 1 and (a := group.eqns[0].invars[0]) in inputs:
            # Each sibling may have its own cast or reshape of the values that they share.
            inputs = variables([*inputs, graph.source(a)])
        with contextlib.suppress(Unfusable):
            part = graph.part(inputs, outputs)
            if _count_products(part) == len(group.eqns):
                params = {"group": group, "unfused": ClosedJaxpr(part, ())}
                changes: Any = {"primitive": fused_p, "invars": inputs, "outvars": outputs}
                found[group] = group.eqns[0].replace(params=params, **changes)
    return found


def _unfused(*operands: Any, group: Group, unfused: ClosedJaxpr) -> list[jax.Array]:
    return jaxpr_as_fun(unfused)(*operands)


def _reader(unfused: ClosedJaxpr, operands: Sequence[Any]) -> Read:
    values = dict(zip(unfused.jaxpr.invars, operands, strict=True))

    def read(v: Any) -> jax.Array:
        literal: Any = v
        return jax.numpy.asarray(v.val, literal.aval.dtype) if isinstance(v, Literal) else values[v]

    return read


def _launch(choice: Choice, *operands: Any, group: Group, unfused: ClosedJaxpr) -> list[jax.Array]:
    given = group.buffers(_reader(unfused, operands))
    inputs = {
        buffer.name: given[buffer.name].reshape(buffer.shape) for buffer in group.problem.inputs
    }
    outputs = dispatch.launch(choice, inputs, reference)
    pairs = zip(group.problem.outputs, group.outputs, strict=True)
    return [outputs[buffer.name].reshape(v.aval.shape) for buffer, v in pairs]


def _launch_on_shards(
    devices: int, *operands: Any, group: Group, unfused: ClosedJaxpr
) -> list[jax.Array]:
    """Chains and routed layers do not span shards, so only the groups inside them are fused."""
    # A fused group would drop the constraints on the arrays inside it.
    has_constraint = any(e.primitive.name == "sharding_constraint" for e in unfused.jaxpr.eqns)
    if isinstance(group, Products) and not has_constraint:
        with contextlib.suppress(Unfusable):
            return shards.on_shards(group, devices)(*map(_reader(unfused, operands), group.inputs))
    return _unfused(*operands, group=group, unfused=unfused)


def _lower(platform: str, ctx: mlir.LoweringRuleContext, *values: Any, **params: Any) -> Any:
    problem, target = params["group"].problem, dispatch.target_of(platform)
    function: Callable[..., list[jax.Array]] = _unfused
    devices = _partitions(ctx.module_context.axis_context)
    # JAX lowers an equation once for each set of parameters, and compares ours by identity. So the
    # equal groups of a model's other layers are bound again with the parameters of the first.
    jaxpr, seen = params["unfused"].jaxpr, ctx.module_context.cached_primitive_lowerings
    key = fused_p, problem, structure(jaxpr.invars, jaxpr.eqns, jaxpr.outvars)
    first: Any = params if target is None else seen.setdefault(key, params)  # type: ignore[arg-type]
    if first["group"] is not params["group"]:
        function, params = fused_p.bind, first
    elif target is not None and devices > 1:
        if any(found.problem == problem for found in select.rank([problem], target)):
            function = functools.partial(_launch_on_shards, devices)
    elif choice := serve.optional_kernel(problem, target, None):
        function = functools.partial(_launch, choice)
    return mlir.lower_fun(function)(ctx, *values, **params)


def _partitions(context: Any) -> int:
    """The number of devices among which XLA has yet to cut the arrays."""
    if isinstance(context, mlir.ShardingContext):
        return context.num_devices
    return math.prod(n for axis, n in context.mesh.shape.items() if axis not in context.manual_axes)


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


# By default, JAX would ask for a rule that expands any high-level ("hijax") primitives in
# `unfused`. The lowering traces those equations again, and that expands them.
fused_p.is_high = lambda *_, **__: False  # type: ignore[method-assign]
fused_p.def_impl(_unfused)
fused_p.def_abstract_eval(_result_types)
ad.primitive_jvps[fused_p] = _jvp
ad.primitive_transposes[fused_p] = _transpose
batching.primitive_batchers[fused_p] = _batch
mlir.register_lowering(fused_p, functools.partial(_lower, "other"))
for _platform in GPU_PLATFORMS:
    mlir.register_lowering(fused_p, functools.partial(_lower, _platform), platform=_platform)
