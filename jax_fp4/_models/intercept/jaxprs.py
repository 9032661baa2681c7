"""Making and reading jaxprs, alike on every supported JAX."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import JaxprEqn
from jax.interpreters import partial_eval

# These call the jaxpr in the named parameter once, on their operands.
CALLS = {
    "jit": "jaxpr",
    "remat2": "jaxpr",
    "closed_call": "call_jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
    "shard_map": "jaxpr",
}


class Program(NamedTuple):
    """A jaxpr with the values of its constants."""

    jaxpr: Any
    consts: Sequence[Any]


def opened(jaxpr: Any) -> Program:
    """A `Program`, `Jaxpr` or `ClosedJaxpr` as the first."""
    return Program(getattr(jaxpr, "jaxpr", jaxpr), getattr(jaxpr, "consts", ()))


def trace(
    function: Callable[..., Any], types: Sequence[Any]
) -> tuple[Program, Callable[[Sequence[Any]], Any]]:
    """The live part of `function`, and what turns its flat results into the function's.

    The function may return any pytree. Leaves that are not arrays pass by the jaxpr.
    """
    returned: list[Any] = []

    def flat(*arrays: jax.Array) -> list[jax.Array]:
        leaves, structure = jax.tree.flatten(function(*arrays))
        returned[:] = structure, [None if isinstance(x, jax.Array) else x for x in leaves]
        return [x for x in leaves if isinstance(x, jax.Array)]

    def rebuild(results: Sequence[Any]) -> Any:
        (structure, leaves), remaining = returned, iter(results)
        return structure.unflatten([next(remaining) if x is None else x for x in leaves])

    closed = jax.make_jaxpr(flat)(*types)
    live, _, _ = partial_eval.dce_jaxpr_consts(closed.jaxpr, [True] * len(closed.out_avals), True)
    return Program(live, closed.consts), rebuild


def is_array(x: Any) -> bool:
    return isinstance(x, jax.Array | np.ndarray | np.generic | jax.ShapeDtypeStruct)


def bind(eqn: JaxprEqn, operands: Sequence[Any]) -> list[Any]:
    """The results of `eqn` as it stands."""
    results = eqn.primitive.bind(*operands, **eqn.primitive.get_bind_params(eqn.params))
    return list(results) if eqn.primitive.multiple_results else [results]


def scan_counts(eqn: JaxprEqn) -> tuple[int, int]:
    """How many of a scan's operands are constants, and how many after them are carried."""
    if "num_consts" in eqn.params:  # JAX 0.10.
        return eqn.params["num_consts"], eqn.params["num_carry"]
    consts, carry, _ = eqn.params["ft_in"].unpack()
    return len(consts), len(carry)


def is_backward(eqn: JaxprEqn) -> bool:
    """Whether `eqn` is part of the backward pass of a `jax.grad` inside the traced function."""
    return "transpose(" in str(eqn.source_info.name_stack)
