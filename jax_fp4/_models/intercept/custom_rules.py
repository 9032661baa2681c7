"""`custom_jvp` and `custom_vjp` calls. Their rules are traced on dense types, then interpreted."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn

from jax_fp4._arrays.adapted import Adapted
from jax_fp4._models.intercept import jaxprs
from jax_fp4._models.intercept.products import Context
from jax_fp4._models.intercept.views import Packed, Weight

if TYPE_CHECKING:
    from jax_fp4._models.intercept.interpreter import Interpreter


class _Call:
    """One call, which is differentiated with respect to `inputs`.

    `inputs` has an array for each operand that can vary. For an adapted weight that is its dense
    value. Only its derivative is used: through it, JAX carries the custom rule's derivative of the
    weight on to the adapter.
    """

    def __init__(self, run: "Interpreter", eqn: JaxprEqn, operands: Sequence[Any]) -> None:
        self.run, self.eqn = run, eqn
        self.varying = [
            i for i, x in enumerate(operands) if i >= eqn.params["num_consts"] and _can_vary(x)
        ]
        chosen = (operands[i] for i in self.varying)
        self.inputs = [x.values() if isinstance(x, Weight) else x for x in chosen]

    def primal(self, inputs: Any, operands: Sequence[Any], context: Context) -> list[Any]:
        return self.dense(self.run.run(self.eqn.params["call_jaxpr"], operands, context))

    def dense(self, results: Sequence[Any]) -> list[Any]:
        return [self.run.dense(x, f"a result of `{self.eqn.primitive}`") for x in results]

    def original(self, operands: Sequence[Any]) -> tuple[Callable[..., Any], list[Any]]:
        """The original call as a function of its differentiable operands, and those operands."""

        def function(*inputs: Any) -> list[Any]:
            given = dict(zip(self.varying, inputs, strict=True))
            return jaxprs.bind(self.eqn, [given.get(i, x) for i, x in enumerate(operands)])

        return function, [operands[i] for i in self.varying]

    def interpret(self, function: Callable[..., Any], arguments: Any, context: Context) -> Any:
        """`function(*arguments)`, where any leaf of the arguments may be a `Weight`."""
        leaves, structure = jax.tree.flatten(arguments, lambda x: isinstance(x, Weight))
        types = [x.aval if isinstance(x, Weight) else jax.typeof(x) for x in leaves]
        program, rebuild = jaxprs.trace(
            lambda *xs: function(*jax.tree.unflatten(structure, xs)), types
        )
        return rebuild(self.run.run(program, leaves, context))


def _can_vary(x: Any) -> bool:
    if isinstance(x, Weight):
        return not isinstance(x.view, Packed) or isinstance(x.view.array, Adapted)
    return jnp.issubdtype(jax.typeof(x).dtype, jnp.inexact)


def _with_jvp(call: _Call) -> Callable[..., Any]:
    function = jax.custom_jvp(call.primal)

    def dense_rule(operands: Any, tangents: Any) -> Any:
        original, inputs = call.original(operands)
        return jax.jvp(original, inputs, tangents)[1]

    @function.defjvp
    def rule(primals: Any, tangents: Any) -> Any:
        _, operands, context = primals
        linear = dataclasses.replace(context, derivative=True)
        results = call.interpret(dense_rule, (operands, tangents[0]), linear)
        return function(*primals), call.dense(results)

    return function


def _with_vjp(call: _Call) -> Callable[..., Any]:
    def dense_forward(operands: Any) -> Any:
        original, inputs = call.original(operands)
        return jax.vjp(original, *inputs)

    def forward(inputs: Any, operands: Any, context: Context) -> Any:
        results, residuals = call.interpret(dense_forward, (operands,), context)
        return call.dense(results), residuals

    def backward(residuals: Any, cotangents: Any) -> Any:
        results = call.interpret(lambda f, g: f(g), (residuals, cotangents), Context({}, True))
        return call.dense(results), None, None

    function = jax.custom_vjp(call.primal)
    function.defvjp(forward, backward)
    return function


def _custom(
    wrap: Callable[[_Call], Callable[..., Any]],
    run: "Interpreter",
    eqn: JaxprEqn,
    operands: list[Any],
    context: Context,
) -> list[Any]:
    call = _Call(run, eqn, operands)
    if not call.varying:
        return run.run(eqn.params["call_jaxpr"], operands, context)
    return wrap(call)(call.inputs, operands, context)


RULES = {
    "custom_jvp_call": functools.partial(_custom, _with_jvp),
    "custom_vjp_call": functools.partial(_custom, _with_vjp),
}
