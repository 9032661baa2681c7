"""Calls, loops, branches and `shard_map`, rebuilt around an interpreted body."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn

from jax_fp4._models.intercept import jaxprs, moves
from jax_fp4._models.intercept.products import Context
from jax_fp4._models.intercept.views import Weight, constrained, shardings_of
from jax_fp4._ops.matmul.primitives import matmul_p

if TYPE_CHECKING:
    from jax_fp4._models.intercept.interpreter import Interpreter


def _jit(run: "Interpreter", eqn: JaxprEqn, operands: list[Any], context: Context) -> list[Any]:
    params = eqn.params

    def transform(function: Any) -> Any:
        function.__name__ = params["name"]
        return jax.jit(function, compiler_options=dict(params["compiler_options_kvs"]) or None)

    operands = list(map(constrained, operands, params["in_shardings"]))
    results = run.call(transform, eqn, operands, context)
    return list(map(constrained, results, params["out_shardings"]))


def _call(run: "Interpreter", eqn: JaxprEqn, operands: list[Any], context: Context) -> list[Any]:
    return run.run(eqn.params["call_jaxpr"], operands, context)


def _remat(run: "Interpreter", eqn: JaxprEqn, operands: list[Any], context: Context) -> list[Any]:
    params = eqn.params
    prevent_cse = params["prevent_cse"] if isinstance(params["prevent_cse"], bool) else True
    if params["differentiated"] and prevent_cse:  # This is a backward pass, which must recompute.
        operands = lax.optimization_barrier(operands)
    policy = params["policy"] and functools.partial(_as_for_dots, params["policy"])
    transform = functools.partial(jax.checkpoint, prevent_cse=prevent_cse, policy=policy)
    return run.call(transform, eqn, operands, context)


def _as_for_dots(policy: Callable[..., Any], primitive: Any, *types: Any, **params: Any) -> Any:
    """Makes a policy such as `dots_saveable` treat an FP4 product as the dot that it replaces."""
    if primitive is matmul_p:
        return policy(lax.dot_general_p, *types, dimension_numbers=(((1,), (0,)), ((), ())))
    return policy(primitive, *types, **params)


class Results:
    """The results of a branch, loop or `shard_map`. Weights that it returns unchanged bypass it.

    `inside` drops those weights from a list of results, and `whole` puts them back. A loop's state
    is a prefix of its results, so both methods also take the state.
    """

    def __init__(self, run: "Interpreter", eqn: JaxprEqn, operands: Sequence[Any]) -> None:
        self._fixed = {
            place: operands[i]
            for place, i in enumerate(jaxprs.forwarded(eqn))
            if i is not None and isinstance(operands[i], Weight)
        }
        self._dense = functools.partial(run.dense, operation=f"a result of `{eqn.primitive}`")

    def inside(self, values: Sequence[Any]) -> list[Any]:
        return [None if i in self._fixed else self._dense(x) for i, x in enumerate(values)]

    def whole(self, values: Sequence[Any]) -> list[Any]:
        return [self._fixed.get(i, x) for i, x in enumerate(values)]


def _cond(run: "Interpreter", eqn: JaxprEqn, operands: list[Any], context: Context) -> list[Any]:
    results = Results(run, eqn, operands)

    def branch(jaxpr: Any) -> list[Any]:
        return results.inside(run.run(jaxpr, operands[1:], context))

    branches = [functools.partial(branch, jaxpr) for jaxpr in eqn.params["branches"]]
    if platforms := eqn.params.get("branches_platforms"):
        pairs = zip(platforms, branches, strict=True)
        named = {platform: f for own, f in pairs for platform in own or ["default"]}
        return results.whole(lax.platform_dependent(**named))
    return results.whole(lax.switch(operands[0], branches))


def _while(run: "Interpreter", eqn: JaxprEqn, operands: list[Any], context: Context) -> list[Any]:
    params = eqn.params
    first, second = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
    carry = Results(run, eqn, operands)
    start = 0, carry.inside(operands[second:])

    def test(state: Any) -> Any:
        arguments = [*operands[:first], *carry.whole(state[1])]
        return run.run(params["cond_jaxpr"], arguments, context.fold_in(2 * state[0]))[0]

    def body(state: Any) -> Any:
        arguments = [*operands[first:second], *carry.whole(state[1])]
        results = run.run(params["body_jaxpr"], arguments, context.fold_in(2 * state[0] + 1))
        return state[0] + 1, carry.inside(results)

    if not params["cond_jaxpr"].out_avals[0].shape:
        return carry.whole(lax.while_loop(test, body, start)[1])

    def masked(state: Any) -> Any:  # Under `vmap`, each entry stops when its own test fails.
        going, (step, new) = test(state), body(state)
        kept = jax.tree.map(
            lambda new, old: jnp.where(
                lax.expand_dims(going, range(going.ndim, new.ndim)), new, old
            ),
            new,
            state[1],
        )
        return step, kept

    return carry.whole(lax.while_loop(lambda state: test(state).any(), masked, start)[1])


def _scan(run: "Interpreter", eqn: JaxprEqn, operands: list[Any], context: Context) -> list[Any]:
    params, (consts, carried) = eqn.params, jaxprs.scan_counts(eqn)
    stacks, results = operands[consts + carried :], Results(run, eqn, operands)
    if not params["length"]:  # There is no layer to slice, and the body never runs.
        dense = [x.values() if isinstance(x, Weight) else x for x in operands]
        return results.whole(jaxprs.bind(eqn, dense))
    sliced, builders = zip(*(_layers(run, x) for x in stacks), strict=True) if stacks else ((), ())

    def step(state: Any, xs: Any) -> Any:
        number, slices = xs
        layers = [build(x, number) for build, x in zip(builders, slices, strict=True)]
        arguments = [*operands[:consts], *results.whole(state), *layers]
        own = results.inside(run.run(params["jaxpr"], arguments, context.fold_in(number)))
        return own[:carried], own[carried:]

    state, ys = lax.scan(
        step,
        results.inside(operands[consts : consts + carried]),
        (jnp.arange(params["length"]), sliced),
        reverse=params["reverse"],
        unroll=params["unroll"],
    )
    return results.whole([*state, *ys])


def _layers(run: "Interpreter", x: Any) -> tuple[Any, Callable[[Any, Any], Any]]:
    """The arrays for `scan` to slice, and a function that makes a layer of `x` from the slices."""
    if not isinstance(x, Weight):
        return x, lambda layer, step: layer

    def index(w: Weight, step: Any) -> Weight:
        dense = None if w.dense is None else lax.dynamic_index_in_dim(w.dense, step, 0, False)
        view = moves.index(w.view, w.aval.shape[0], step)
        return dataclasses.replace(w, view=view, dense=dense, whole=False)

    try:
        shapes, structure = jax.tree.flatten(jax.eval_shape(index, x, 0))
    except ValueError as error:
        return _layers(run, run.dense(x, "`scan`", error))
    leaves = jax.tree.leaves(x)
    labels = [*x.view.labels(), (0,)][: len(leaves)]
    leading = [own[:1] == (0,) for own in labels]
    triples = zip(leaves, shapes, labels, strict=True)
    if any(0 in own[1:] or leaf.shape[0 in own :] != like.shape for leaf, like, own in triples):
        return None, lambda _, step: index(x, step)

    # Where `scan` itself slices the leaves, a backward pass reads them in place and saves no copy.
    def build(slices: Sequence[Any], step: Any) -> Weight:
        pairs = zip(leaves, slices, strict=True)
        return jax.tree.unflatten(
            structure, [leaf if part is None else part for leaf, part in pairs]
        )

    return [leaf if lead else None for leaf, lead in zip(leaves, leading, strict=True)], build


def _shard_map(
    run: "Interpreter", eqn: JaxprEqn, operands: list[Any], context: Context
) -> list[Any]:
    params, specs = eqn.params, list(eqn.params["in_specs"])
    results = Results(run, eqn, operands)
    for i, x in enumerate(operands):
        if isinstance(x, Weight):
            try:
                specs[i] = x.specs(specs[i], params["mesh"].shape, strict=True)
                if any(
                    x.aval.sharding.spec
                ):  # With explicit axes, each leaf must be sharded first.
                    operands[i] = jax.sharding.reshard(x, shardings_of(x, x.aval.sharding))
            except ValueError as error:
                operands[i] = run.dense(
                    x, "`shard_map`", str(error).removeprefix("shardings: ").rstrip(".")
                )

    def body(context: Context, *operands: Any) -> tuple[Any, ...]:
        return tuple(results.inside(run.run(params["jaxpr"], operands, context)))

    mapped = jax.shard_map(
        body,
        mesh=params["mesh"],
        in_specs=(jax.P(), *specs),
        out_specs=tuple(params["out_specs"]),
        axis_names=params["newly_manual_axes"],
        check_vma=params["check_vma"],
    )
    return results.whole(mapped(context, *operands))


RULES = {
    "closed_call": _call,
    "cond": _cond,
    "jit": _jit,
    "remat2": _remat,
    "scan": _scan,
    "shard_map": _shard_map,
    "while": _while,
}
