"""Makes and reads jaxprs in the same way on every supported version of JAX."""

import weakref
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
# These give each operand back with the same values and the same derivative.
_COPIES = ("copy", "name", "optimization_barrier", "sharding_constraint")


class Program(NamedTuple):
    """A jaxpr with the values of its constants."""

    jaxpr: Any
    consts: Sequence[Any]


def opened(jaxpr: Any) -> Program:
    """A `Jaxpr`, `ClosedJaxpr` or `Program` as a `Program`."""
    return Program(getattr(jaxpr, "jaxpr", jaxpr), getattr(jaxpr, "consts", ()))


def trace(
    function: Callable[..., Any], types: Sequence[Any]
) -> tuple[Program, Callable[[Sequence[Any]], Any]]:
    """The jaxpr of `function` without dead code, and a function that unflattens its results.

    `function` may return any pytree. Leaves that are not arrays bypass the jaxpr.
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
    """Evaluates `eqn` unchanged."""
    results = eqn.primitive.bind(*operands, **eqn.primitive.get_bind_params(eqn.params))
    return list(results) if eqn.primitive.multiple_results else [results]


def scan_counts(eqn: JaxprEqn) -> tuple[int, int]:
    """How many of a scan's operands are constants, and how many after them are carried."""
    if "num_consts" in eqn.params:  # JAX 0.10.
        return eqn.params["num_consts"], eqn.params["num_carry"]
    consts, carry, _ = eqn.params["ft_in"].unpack()
    return len(consts), len(carry)


def forwarded(eqn: JaxprEqn) -> list[int | None]:
    """For each result of `eqn`, the index of the operand that it returns unchanged, or None.

    Libraries such as NNX pass every weight into each call, branch and loop, and out again.
    """
    name, params = eqn.primitive.name, eqn.params
    if name in _COPIES:
        return list(range(len(eqn.outvars)))
    if name in ("closed_call", "jit", "remat2"):
        return _forwarded_by(params[CALLS[name]])
    if name == "shard_map":
        pairs = zip(_forwarded_by(params["jaxpr"]), params["out_specs"], strict=True)
        return [i if i is not None and params["in_specs"][i] == spec else None for i, spec in pairs]
    if name == "cond":
        choices = map(set, zip(*map(_forwarded_by, params["branches"]), strict=True))
        return [None if None in own or len(own) > 1 else 1 + own.pop() for own in choices]
    if name == "while":
        found = enumerate(_forwarded_by(params["body_jaxpr"]), params["body_nconsts"])
        return [params["cond_nconsts"] + own if i == own else None for own, i in found]
    if name == "scan":
        consts, carried = scan_counts(eqn)
        stacks = range(consts + carried, len(eqn.invars))
        return [
            i if i in (stacks if own >= stacks.start else [own]) else None
            for own, i in enumerate(_forwarded_by(params["jaxpr"]), consts)
        ]
    return [None] * len(eqn.outvars)


def _forwarded_by(jaxpr: Any) -> list[int | None]:
    """As `forwarded`, for a whole jaxpr. Transposes that undo each other change nothing."""
    jaxpr = opened(jaxpr).jaxpr
    if jaxpr not in _known_forwarded:
        _known_forwarded[jaxpr] = _find_forwarded(jaxpr)
    return _known_forwarded[jaxpr]


_known_forwarded: weakref.WeakKeyDictionary[Any, list[int | None]] = weakref.WeakKeyDictionary()


def _find_forwarded(jaxpr: Any) -> list[int | None]:
    # For each variable that is a transposed input: the input's number, and the order of its axes.
    known = {id(v): (i, [*range(getattr(v.aval, "ndim", 0))]) for i, v in enumerate(jaxpr.invars)}
    for eqn in jaxpr.eqns:
        operands = [known.get(id(v)) for v in eqn.invars]
        if eqn.primitive.name == "transpose" and operands[0]:
            number, order = operands[0]
            known[id(eqn.outvars[0])] = number, [order[i] for i in eqn.params["permutation"]]
        elif any(operands):
            for v, i in zip(eqn.outvars, forwarded(eqn), strict=True):
                if i is not None and (source := operands[i]):
                    known[id(v)] = source
    results = (known.get(id(v)) for v in jaxpr.outvars)
    return [x[0] if x and x[1] == sorted(x[1]) else None for x in results]


def is_backward(eqn: JaxprEqn) -> bool:
    """Whether `eqn` is part of the backward pass of a `jax.grad` inside the traced function."""
    return "transpose(" in str(eqn.source_info.name_stack)
