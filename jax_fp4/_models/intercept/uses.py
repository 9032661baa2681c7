"""Finds how a jaxpr uses each weight, which decides whether and along which axes to quantise it."""

import collections
import contextlib
import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any, Self

import jax
from jax.extend.core import JaxprEqn, Literal

from jax_fp4._arrays import axes, paths
from jax_fp4._arrays.array import FP4Array, assemble
from jax_fp4._arrays.paths import Filter
from jax_fp4._models.intercept import jaxprs, moves, products
from jax_fp4._models.intercept.views import Shape

# A product with more outputs than this is a vocabulary to sample from, and not a router.
_MOST_EXPERTS = 2048


@dataclasses.dataclass(frozen=True)
class Blocking:
    """How a weight of this `shape` is a stack of matrices.

    Attributes:
        axes: the axes that its products sum over, which together are K.
        stacked: the axes that count layers or experts, each of which has inputs of its own.
    """

    shape: Shape
    axes: tuple[int, ...]
    stacked: tuple[int, ...]

    @property
    def _order(self) -> list[int]:
        rows = [i for i in range(len(self.shape)) if i not in self.axes + self.stacked]
        return [*self.stacked, *self.axes, *rows]

    def size(self, own: Sequence[int]) -> int:
        return math.prod(self.shape[i] for i in own)

    @property
    def k(self) -> int:
        return self.size(self.axes)

    @property
    def stack_shape(self) -> Shape:
        return tuple(self.shape[i] for i in self.stacked)

    @property
    def stack_leads(self) -> bool:
        """Whether the stacked axes come before all rows, as a transform for each matrix needs."""
        outer = [i for i in range(len(self.shape)) if i not in self.axes]
        return tuple(outer[: len(self.stacked)]) == self.stacked

    def matrices(self, w: jax.Array) -> jax.Array:
        """The dense weight as `[matrices, K, N]`."""
        return w.transpose(self._order).reshape(self.size(self.stacked), self.k, -1)

    def restore(self, w: FP4Array) -> FP4Array:
        """Undoes `matrices`, once they have been quantised along K."""
        order, first = self._order, len(self.stacked)
        shape = tuple(self.shape[i] for i in order)
        outer = shape[:first] + shape[first + len(self.axes) :]
        data, scales = (x.reshape(*outer, -1) for x in (w.data, w.scales))
        factor = None if w.global_scale is None else w.global_scale.reshape(shape[:first])
        blocked = tuple(range(first - len(shape), first + len(self.axes) - len(shape)))
        unflattened = assemble(data, scales, factor, w.format, shape, blocked)
        return unflattened.transpose([order.index(i) for i in range(len(order))])


@dataclasses.dataclass
class Use:
    """Everything that a program does with one weight, in terms of the weight's own axes.

    Attributes:
        summed: the contracted axes of each product.
        partly_summed: axes that a reshape has split, and of which a product sums only a part.
        inputs: for each product, a value that is equal for weights that multiply the same array in
            the same branch of the program.
        stacked: the axes that are scanned, indexed or batched.
        outputs: the most outputs that one matrix has in any product.
        row_axis: for a table, the axis of the vectors that are looked up.
        indexed: whether a single vector is sliced out, as from a stack of biases.
        router: whether its product is ranked in order to choose among its outputs.
        state: whether the model holds it as a cache or a statistic, like linear attention's memory.
    """

    summed: list[tuple[int, ...]] = dataclasses.field(default_factory=list)
    partly_summed: list[tuple[int, ...]] = dataclasses.field(default_factory=list)
    inputs: list[Any] = dataclasses.field(default_factory=list)
    stacked: set[int] = dataclasses.field(default_factory=set)
    outputs: int = 0
    row_axis: int | None = None
    indexed: bool = False
    router: bool = False
    state: bool = False

    @property
    def is_ordinary(self) -> bool:
        special = self.row_axis is not None or self.indexed or self.router or self.state
        return bool(self.summed) and len({*self.summed, *self.partly_summed}) == 1 and not special

    def blocking(self, shape: Shape) -> Blocking:
        blocked: Any = self.summed[0] if self.summed else (self.row_axis,)
        return Blocking(shape, blocked, tuple(sorted(self.stacked - set(blocked))))


def find(program: jaxprs.Program, names: Sequence[str | None]) -> dict[str, Use]:
    """The uses of the weights that are multiplied or looked up, in the order of their first use.

    `names` has an entry for each input of the program, which is None unless it is a weight.
    """

    def start(name: str | None, v: Any) -> Any:
        if name is None:
            return _Activation()
        return _Origin(name, tuple(frozenset({i}) for i in range(v.aval.ndim)))

    walk = _Walk()
    walk.run(program, list(map(start, names, program.jaxpr.invars)))
    return {name: use for name, use in walk.uses.items() if use.summed or use.row_axis is not None}


def choose(
    caller: str,
    ordinary: Mapping[str, bool],
    names: Sequence[str],
    include: Filter,
    exclude: Filter,
) -> set[str]:
    """The weights that pass the filters. One that is not `ordinary` must be named by `include`."""
    what = "weights that `f` multiplies or looks up"
    if not ordinary:
        raise ValueError(
            f"{caller}: found no {what}. A weight is a dense JAX or NumPy array with two axes or "
            "more, among the leaves of the first argument. It must reach its product without being "
            "scaled, repeated or concatenated."
        )
    chosen = paths.choose(caller, what, list(ordinary), include, None)
    special = {name for name in ordinary if not ordinary[name]}
    chosen -= special - paths.named(list(ordinary), special, include)
    if exclude is not None:
        chosen -= paths.matching(caller, "exclude", "parameters", names, exclude)
    if not chosen:
        raise ValueError(
            f"{caller}: no weight is chosen. Routers, tables, caches and weights that are summed "
            "along different axes are left out unless `include` names them. "
            f"`f` uses {list(ordinary)}."
        )
    return chosen


@dataclasses.dataclass(frozen=True)
class _Origin:
    """A `View` that records, for each of its axes, the axes of the weight that it comes from."""

    name: str
    axes: tuple[frozenset[int], ...]
    picked: frozenset[int] = frozenset()
    row_axis: int | None = None  # Set once it has been through a gather.

    def transpose(self, permutation: Sequence[int]) -> Self:
        return dataclasses.replace(self, axes=tuple(self.axes[i] for i in permutation))

    def reshape(self, old: Shape, new: Shape) -> Self:
        groups = axes.reshape_groups(old, new)
        made = {j: self.of(before) for before, after in groups for j in after}
        return dataclasses.replace(self, axes=tuple(made.get(j, _NONE) for j in range(len(new))))

    def along(self, axis: int, sizes: Shape, function: Any) -> Self:
        own, is_range = self.axes[axis], len(sizes) == 1 and sizes[0] not in (0, 1)
        axes = (
            *self.axes[:axis],
            *[own if is_range else _NONE] * len(sizes),
            *self.axes[axis + 1 :],
        )
        return dataclasses.replace(
            self, axes=axes, picked=self.picked | (_NONE if is_range else own)
        )

    def of(self, axes: Any) -> frozenset[int]:
        return _NONE.union(*(self.axes[i] for i in axes))


_NONE: frozenset[Any] = frozenset()


@dataclasses.dataclass(frozen=True, eq=False)
class _Activation:
    """Any value but a weight. Two variables hold the same object only if their values are equal.

    Attributes:
        sources: the weights whose products it most recently came from.
    """

    sources: frozenset[str] = _NONE


class _Walk:
    """Evaluates a jaxpr on `_Origin`s and `_Activation`s, and records the weights' uses."""

    def __init__(self) -> None:
        self.uses: dict[str, Use] = collections.defaultdict(Use)
        self._branch: object = None  # Stands for the innermost body that may never run.

    def _run_branch(self, jaxpr: Any, arguments: Sequence[Any], backward: bool) -> list[Any]:
        outer, self._branch = self._branch, object()
        results = self.run(jaxpr, arguments, backward)
        self._branch = outer
        return results

    def run(self, jaxpr: Any, arguments: Sequence[Any], backward: bool = False) -> list[Any]:
        jaxpr = jaxprs.opened(jaxpr).jaxpr
        values = collections.defaultdict(_Activation, zip(jaxpr.invars, arguments, strict=True))

        def read(v: Any) -> Any:
            return _Activation() if isinstance(v, Literal) else values[v]

        for eqn in jaxpr.eqns:
            results = self._apply(eqn, [read(v) for v in eqn.invars], backward)
            values.update(zip(eqn.outvars, results, strict=True))
        return [read(v) for v in jaxpr.outvars]

    def _apply(self, eqn: JaxprEqn, operands: list[Any], backward: bool) -> list[Any]:
        name = eqn.primitive.name
        if name in moves.IDENTITIES:
            return operands
        if name in moves.MOVES and isinstance(operands[0], _Origin):
            with contextlib.suppress(ValueError):
                return self._move(eqn, operands[0])
        elif name == "convert_element_type":
            return operands
        if name in products.PRODUCTS:
            is_backward = backward or jaxprs.is_backward(eqn)
            return [_Activation() if is_backward else self._product(eqn, operands)]
        if name in (*jaxprs.CALLS, "cond", "scan", "while"):
            return self._nested(eqn, operands, backward or jaxprs.is_backward(eqn))

        sources = self._dense(*operands).sources
        ranked = sources if name in ("top_k", "approx_top_k", "sort", "argmax", "argmin") else _NONE
        if name == "eq" and not backward:  # `scores == scores.max()` also picks the best.
            ranked = self._dense(operands[0]).sources & self._dense(operands[1]).sources
        for use in map(self.uses.__getitem__, ranked):
            use.router |= name.endswith("top_k") or use.outputs <= _MOST_EXPERTS
        return [_Activation(sources) for _ in eqn.outvars]

    def _nested(self, eqn: JaxprEqn, operands: list[Any], backward: bool) -> list[Any]:
        name, params = eqn.primitive.name, eqn.params
        if name in jaxprs.CALLS:
            return self.run(params[jaxprs.CALLS[name]], operands, backward)
        forwarded = jaxprs.forwarded(eqn)

        def state(start: int, stop: int) -> list[Any]:  # A value that changes is not a weight.
            pairs = enumerate(operands[start:stop], start)
            return [x if i in forwarded else self._dense(x) for i, x in pairs]

        if name == "scan":
            consts, carried = jaxprs.scan_counts(eqn)
            stacks = operands[consts + carried :]
            layers = [
                moves.index(x, 0, 0) if isinstance(x, _Origin) else self._dense(x) for x in stacks
            ]
            arguments = [*operands[:consts], *state(consts, consts + carried), *layers]
            bodies = [self.run(params["jaxpr"], arguments, backward)]
        elif name == "while":
            first, second = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
            carry = state(second, len(operands))
            self.run(params["cond_jaxpr"], operands[:first] + carry, backward)
            bodies = [
                self._run_branch(params["body_jaxpr"], operands[first:second] + carry, backward)
            ]
        else:
            bodies = [
                self._run_branch(branch, operands[1:], backward) for branch in params["branches"]
            ]
        return [
            self._dense(*results) if i is None else operands[i]
            for i, *results in zip(forwarded, *bodies, strict=True)
        ]

    def _dense(self, *values: Any) -> _Activation:
        """A value computed from `values`. A weight that any was gathered from is a table."""
        for x in values:
            if isinstance(x, _Origin) and x.row_axis is not None:
                self.uses[x.name].row_axis = x.row_axis
        return _Activation(_NONE.union(*(x.sources for x in values if isinstance(x, _Activation))))

    def _move(self, eqn: JaxprEqn, origin: _Origin) -> list[Any]:
        results = moves.follow(origin, eqn, ())
        if eqn.primitive.name != "gather":
            if not moves.is_row_lookup(eqn):
                return results
            self.uses[origin.name].indexed = True
            return [self._dense(origin)]
        kept = origin.of(i for i, size in enumerate(eqn.params["slice_sizes"]) if size != 1)
        result = dataclasses.replace(results[0], row_axis=max(kept, default=None))
        return [self._dense(result) if moves.is_row_lookup(eqn) else result]

    def _product(self, eqn: JaxprEqn, operands: list[Any]) -> _Activation:
        looked_up = [
            x.row_axis is not None if isinstance(x, _Origin) else None for x in operands[:2]
        ]
        side = products.weight_side(looked_up)
        if looked_up == [False, False]:  # The smaller one is the input, such as learnt queries.
            side = int(eqn.invars[1].aval.size >= eqn.invars[0].aval.size)  # type: ignore[attr-defined]
        w, named = operands[side], products.letters(eqn, side)
        self._dense(operands[1 - side])
        if not isinstance(w, _Origin) or products.why_not(eqn, side):
            return self._dense(w) if isinstance(w, _Origin) else _Activation()
        summed, use = w.of(named.summed), self.uses[w.name]
        others = [i for i in range(len(w.axes)) if i not in named.summed]
        if partly := summed & (w.of(others) | w.picked):
            use.partly_summed.append(tuple(sorted(summed)))
        if not summed or not others or partly:
            return self._dense(w)
        rows = [i for i in others if named.w[i] in named.out and named.w[i] not in named.x]
        use.summed.append(tuple(sorted(summed)))
        use.stacked |= (w.picked | w.of(others)) - w.of(rows)
        shape = eqn.invars[side].aval.shape  # type: ignore[attr-defined]
        if not jax.export.is_symbolic_dim(outputs := math.prod(shape[i] for i in rows)):
            use.outputs = max(use.outputs, outputs)
        columns = tuple(named.x.index(named.w[i]) for i in named.summed)
        use.inputs.append((operands[1 - side], columns, self._branch, *operands[2:]))
        return _Activation(frozenset({w.name}))
