"""Evaluates a jaxpr, some of whose inputs are `Weight`s.

An equation without one is evaluated unchanged. One that moves a weight's elements moves its packed
leaves, a product runs on the FP4 kernels, and control flow is rebuilt around an interpreted body.
Anything else is given the dense values, with a warning.
"""

import dataclasses
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import lax
from jax.extend import source_info_util
from jax.extend.core import JaxprEqn, Literal, Var

from jax_fp4._arrays.shardings import with_result_sharding
from jax_fp4._arrays.wrapper import Wrapper
from jax_fp4._backend import fallback
from jax_fp4._models.intercept import control_flow, custom_rules, jaxprs, moves, products, scaled
from jax_fp4._models.intercept.products import Context
from jax_fp4._models.intercept.views import Packed, Weight, constrained, shardings_of

_HIGHER_ORDER = control_flow.RULES | custom_rules.RULES


class Interpreter:
    """Keeps the functions that it has built, so that a layer called many times is traced once."""

    def __init__(self) -> None:
        self._functions: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
        self._fallbacks = 0

    def run(
        self, jaxpr: Any, arguments: Sequence[Any], context: Context, stop_early: bool = False
    ) -> list[Any]:
        """The results of `jaxpr`, any of which may be a `Weight`.

        With `stop_early`, it returns nothing as soon as no equation that is left reads a `Weight`.
        """
        jaxpr, consts = jaxprs.opened(jaxpr)
        values: dict[Any, Any] = {}
        needed_until = -1  # The number of the last equation known to read a `Weight`.

        def read(v: Any) -> Any:
            return v.val if isinstance(v, Literal) else values[v]

        def write(variables: Sequence[Any], results: Sequence[Any]) -> None:
            nonlocal needed_until
            for v, x in zip(variables, results, strict=True):
                values[v] = x
                if isinstance(x, Weight):
                    values[v] = dataclasses.replace(x, aval=v.aval)
                    needed_until = max(needed_until, last_use.get(id(v), -1))

        last_use = {id(v): number for number, eqn in enumerate(jaxpr.eqns) for v in eqn.invars}
        returned = set(map(id, jaxpr.outvars))
        write([*jaxpr.constvars, *jaxpr.invars], [*consts, *arguments])
        scope = source_info_util.current_name_stack()
        for number, eqn in enumerate(jaxpr.eqns):
            if stop_early and number > needed_until:
                return []
            operands, source = [read(v) for v in eqn.invars], eqn.source_info
            with (
                source_info_util.user_context(
                    source.traceback, name_stack=scope + source.name_stack
                ),
                eqn.ctx.manager,
            ):
                if any(isinstance(x, Weight) for x in operands) or _has_scaled_product(eqn):
                    write(eqn.outvars, self._apply(eqn, operands, context, number))
                else:
                    write(eqn.outvars, jaxprs.bind(eqn, operands))
            for v in eqn.invars:  # Outside `jit`, this frees the activations.
                if last_use[id(v)] == number and id(v) not in returned and isinstance(v, Var):
                    values.pop(v, None)
        return [read(v) for v in jaxpr.outvars]

    def call(
        self,
        transform: Callable[..., Any],
        eqn: JaxprEqn,
        operands: Sequence[Any],
        context: Context,
    ) -> list[Any]:
        """`transform(the function that eqn calls)(*operands)`, for a transform such as `jax.jit`.

        JAX caches a trace by the function and by the pytree of its operands. The weights' names are
        removed from that pytree, so that layers with different names share one trace.
        """
        names = [x.name if isinstance(x, Weight) else "" for x in operands]
        unnamed = [_renamed(x) for x in operands]
        params = dict(eqn.params)
        alive, before = weakref.ref(params.pop("jaxpr")), self._fallbacks
        known = self._functions.setdefault(alive(), {})
        key = jax.tree.structure(unnamed), *params.values()

        def function(context: Context, *operands: Any) -> list[Any]:
            return self.run(alive(), list(map(_renamed, operands, names)), context)

        transformed, traced_names = known.get(key) or (transform(function), names)
        results = transformed(context, *unnamed)
        if self._fallbacks == before:  # Otherwise each weight must be traced, to warn by its name.
            known[key] = transformed, traced_names
        now = dict(zip(traced_names, names, strict=True))
        return [_renamed(x, now[x.name]) if isinstance(x, Weight) else x for x in results]

    def dense(self, x: Any, operation: str, reason: Any = None) -> Any:
        """`x` as an array. If that dequantises a weight, it warns and names the `operation`."""
        if not isinstance(x, Weight):
            return x
        if x.is_fp4 and x.aval.size != 0 and (reason or not x.looked_up):
            self._fallbacks += 1
            fallback.warn(
                f"intercept: the weight {x.name!r} is dequantised for {operation}"
                f"{f', because {reason}' if reason else ''}. The result is right, but slower. "
                "To avoid that, leave this weight dense.",
                cause=f"intercept {x.name} {operation}",
            )
        return x.values()

    def _apply(
        self, eqn: JaxprEqn, operands: list[Any], context: Context, number: int
    ) -> list[Any]:
        name = eqn.primitive.name
        if scaled.is_product(eqn):
            return [scaled.multiply(eqn, [self.dense(x, f"`{name}`") for x in operands])]
        if name in moves.IDENTITIES:
            return _identity(eqn, operands)
        if name in moves.MOVES:
            try:
                return _move(eqn, *operands)
            except ValueError as error:
                return self._on_dense(eqn, operands, str(error).rstrip("."))
        if name not in products.PRODUCTS and name not in _HIGHER_ORDER:
            return self._on_dense(eqn, operands)
        if jaxprs.is_backward(eqn):
            rounds = any(option == "quantize_grad" for option, _ in context.quantizers)
            if rounds and not context.derivative:
                raise ValueError(
                    "intercept: `quantize_grad` cannot reach a gradient that `f` takes itself. "
                    "Intercept the loss, and differentiate that: jax.grad(intercept(loss, ...))."
                )
            context = dataclasses.replace(context, derivative=True)
        if name in products.PRODUCTS:
            return self._product(eqn, operands, context.fold_in(number))
        return self._higher_order(eqn, operands, context.fold_in(number))

    def _higher_order(self, eqn: JaxprEqn, operands: list[Any], context: Context) -> list[Any]:
        return _HIGHER_ORDER[eqn.primitive.name](self, eqn, operands, context)

    def _on_dense(self, eqn: JaxprEqn, operands: list[Any], reason: str | None = None) -> list[Any]:
        return jaxprs.bind(eqn, [self.dense(x, f"`{eqn.primitive}`", reason) for x in operands])

    def _product(self, eqn: JaxprEqn, operands: list[Any], context: Context) -> list[Any]:
        pair, rest = operands[:2], operands[2:]
        side = products.weight_side([x.looked_up if isinstance(x, Weight) else None for x in pair])
        if _is_packed(pair[0]) and not pair[0].looked_up and not _is_packed(pair[1]):
            side = 0
        if reason := products.why_not(eqn, side):
            return self._on_dense(eqn, operands, reason)
        w, x, named = pair[side], pair[1 - side], products.letters(eqn, side)
        if rest or not _is_packed(x) or not _same_blocks(eqn, side, x, w):
            x = operands[1 - side] = self.dense(x, f"`{eqn.primitive}`")
        elif isinstance(x.view.array, Wrapper) and isinstance(w.view.array, Wrapper):
            x = operands[1 - side] = x.values()  # An adapter or transform needs a dense input.

        options = context.options(w, x)
        if not isinstance(w.view, Packed) and not options:
            return self._on_dense(eqn, operands)
        precision, out = eqn.params["precision"], eqn.outvars[0].aval
        if products.blocks_fit(named, w, out):
            return [
                products.forward(named, precision, out, _renamed(x), _renamed(w), rest, options)
            ]
        if context.derivative and products.blocks_fit(named.undone, w, eqn.invars[1 - side].aval):
            return [products.dgrad(named, precision, out, x, _renamed(w), rest)]
        reason = (
            f"it sums over axes {named.summed}, and the blocks run along {list(w.view.block_axes)}"
        )
        return self._on_dense(eqn, operands, reason)


def _has_scaled_product(eqn: JaxprEqn) -> bool:
    return (
        scaled.holds_product(eqn) if eqn.primitive.name in _HIGHER_ORDER else scaled.is_product(eqn)
    )


def _renamed(x: Any, name: str = "") -> Any:
    return dataclasses.replace(x, name=name) if isinstance(x, Weight) else x


def _is_packed(x: Any) -> bool:
    return isinstance(x, Weight) and isinstance(x.view, Packed)


def _same_blocks(eqn: JaxprEqn, side: int, x: Any, w: Any) -> bool:
    """Whether both operands have their blocks along the contracted axes, in one order."""
    if x.looked_up or not (x.is_fp4 and _is_packed(w)):
        return False
    named = products.letters(eqn, side)
    own = [named.x[i] for i in x.view.block_axes]
    return (
        own == [named.w[i] for i in w.view.block_axes] and sorted(w.view.block_axes) == named.summed
    )


def _move(eqn: JaxprEqn, w: Weight, *indices: Any) -> list[Any]:
    name, out = eqn.primitive.name, eqn.outvars[0].aval
    sharded = any(any(v.aval.sharding.spec) for v in (*eqn.invars, *eqn.outvars))  # type: ignore[attr-defined]
    if sharded and name in ("gather", "reshape") and jax.tree.leaves(w.view):
        views = [
            with_result_sharding(
                lambda view, indices: moves.follow(view, eqn, indices)[0],
                (w.view, indices),
                out.sharding,  # type: ignore[attr-defined]
                type(w.view).specs,
            )
        ]
    else:
        views = moves.follow(w.view, eqn, indices)
    dense = [None] * len(views) if w.dense is None else jaxprs.bind(eqn, [w.dense, *indices])
    whole, looked_up = w.whole and name == "transpose", w.looked_up or name == "gather"
    results = [
        Weight(view, x, w.name, v.aval, w.options, whole, looked_up)
        for view, x, v in zip(views, dense, eqn.outvars, strict=True)
    ]
    return [results[0].values()] if moves.is_row_lookup(eqn) else results


def _identity(eqn: JaxprEqn, operands: list[Any]) -> list[Any]:
    name = eqn.primitive.name
    if name == "optimization_barrier":
        return lax.optimization_barrier(operands)
    if name == "device_put":
        targets = zip(operands, eqn.params["devices"], strict=True)
        return [jax.device_put(x, shardings_of(x, target)) for x, target in targets]
    (w,) = operands
    if name == "stop_gradient":
        return [lax.stop_gradient(w)]
    if name == "reshard":
        return [jax.sharding.reshard(w, shardings_of(w, eqn.params["dst_sharding"]))]
    if name == "sharding_constraint" and w.dense is None:
        return [constrained(w, eqn.params["sharding"])]
    return [w if w.dense is None else dataclasses.replace(w, dense=jaxprs.bind(eqn, [w.dense])[0])]
