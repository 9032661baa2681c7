"""Recognises the routing around a chain of grouped products, so that the kernels can do it.

A routed layer takes the tokens, their experts' ids and their weights. It stands for a program only
where the dataflow proves these three things:

- The rows of the first product are the tokens' rows, sorted by id.
- The group sizes count those ids.
- The result is each token's sum of its rows times their weights.
"""

import dataclasses
import math
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_fp4._arrays.formats import DENSE_DTYPES
from jax_fp4._fusion.expressions import Built, Unfusable, is_view
from jax_fp4._fusion.graph import Equation, Graph
from jax_fp4._fusion.groups import Chain, Read, operand_of
from jax_fp4._fusion.indices import ORDER, POSITION, Indices, gathers_rows, scatters_rows
from jax_fp4._ops.matmul.arguments import integers
from jax_fp4_kernels.core.problem import Epilogue, Mlp, Routing


@dataclass(frozen=True, eq=False)
class Routed:
    """A chain of grouped products with the routing before and after it.

    Attributes:
        tokens, ids, weights: their variables, in any shape.
        clamps_ids: whether a negative id stands for expert 0, as it does in `jnp.bincount`.
        is_in_range: whether the dataflow proves that no id is too large.
    """

    chain: Chain
    tokens: Any
    ids: Any
    weights: Any
    results: tuple[Any]
    choices: int
    clamps_ids: bool
    is_in_range: bool

    obstacles = ()

    @property
    def eqns(self) -> tuple[Equation, ...]:
        return self.chain.eqns

    @property
    def outputs(self) -> tuple[Any, ...]:
        return self.results

    @property
    def inputs(self) -> list[Any]:
        weights = (v for eqn in self.eqns for v in eqn.invars[1:-1])
        return [self.tokens, self.ids, self.weights, *weights, *self.chain.up.operands]

    @property
    def problem(self) -> Mlp:
        up, down = self.chain.up.problem, self.chain.down.problem
        dtype = self.results[0].aval.dtype.name
        down = dataclasses.replace(down, epilogue=Epilogue(down.epilogue.bias), out_dtype=dtype)
        return Mlp(up, down, Routing(up.batch, self.choices, self.weights.aval.dtype.name))

    def buffers(self, read: Read) -> dict[str, jax.Array]:
        given = set(map(id, self.inputs))

        def read_or_skip(v: Any) -> jax.Array:
            """The sorted rows and the group sizes are no buffers of a routed problem."""
            return read(v) if id(v) in given else jnp.empty(v.aval.shape, v.aval.dtype)

        ids, weights = integers("intercept", "ids", read(self.ids)), read(self.weights)
        if not self.is_in_range:
            # The kernels skip an id that is too large. The program multiplies its weight by a row
            # of zeros, which gives NaN unless that weight is finite.
            weights = weights.reshape(ids.shape)
            gives_nan = (ids >= self.chain.up.problem.batch) & ~jnp.isfinite(weights)
            ids, weights = jnp.where(gives_nan, 0, ids), jnp.where(gives_nan, jnp.nan, weights)
        return self.chain.buffers(read_or_skip) | {
            "up_a": read(self.tokens).astype(self.problem.up.a.dtype),
            "experts": jnp.maximum(ids, 0) if self.clamps_ids else ids,
            "weights": weights,
        }


def routed(graph: Graph, indices: Indices, chain: Chain) -> Routed:
    """The routed layer around a chain of grouped products.

    Raises:
        Unfusable: if the dataflow does not prove that there is one.
    """
    up, down = chain.up.problem, chain.down.problem
    inputs = up.epilogue.function.expression.inputs if up.epilogue.function else ()
    has_scales = any(p.quantize_a and p.quantize_a.global_scale == "row" for p in (up, down))
    if (
        isinstance(chain.up.activations, Built)
        or has_scales
        or any(x.varies_by_row for x in inputs)
    ):
        raise Unfusable("the experts take other arrays with an entry for each sorted row")
    tokens, ids, choices = _dispatch(graph, indices, chain.up.activations, up.m, up.k)

    counted = indices.counted(chain.eqns[0].invars[-1])
    unclamped = counted and indices.clamped(counted)
    clamps = counted is not ids and unclamped is not None and indices.source(unclamped) is ids
    if not clamps and not (counted is ids and indices.is_never_negative(ids)):
        raise Unfusable("the group sizes are not known to count the sorted ids")

    combine = _Combine(graph, indices, ids, up.m // choices, choices, down.n)
    if chain.down.function is not None:
        factor = operand_of(chain.down.function, "mul")
        if factor is None or factor.extent != "row":
            raise Unfusable("the experts' results are changed before they are added up")
        combine.weigh(chain.down.operands[0])
    result = combine.follow(chain.results[0])
    for dtype in combine.weights.aval.dtype, result.aval.dtype:
        if dtype.name not in DENSE_DTYPES:
            raise Unfusable(f"no kernel adds up the experts' results with {dtype}")
    is_in_range = indices.is_below(ids, up.batch)
    return Routed(chain, tokens, ids, combine.weights, (result,), choices, clamps, is_in_range)


def _dispatch(graph: Graph, indices: Indices, rows: Any, m: int, k: int) -> tuple[Any, Any, int]:
    """The tokens whose sorted copies are `rows [m, k]`, their ids, and the choices of each."""
    gather = graph.definition(graph.source(rows))
    known = None
    if gather is not None and gather.primitive.name == "gather" and gathers_rows(gather):
        tokens, known = gather.invars[0], indices.of(gather.invars[1])
    if known is None or known.table.size != m:
        raise Unfusable("the rows are not gathered by a sort of the experts' ids")
    copies, repeat = 1, graph.definition(graph.source(tokens))
    if repeat is not None and repeat.primitive.name == "broadcast_in_dim":
        shape = repeat.outvars[0].aval.shape  # `jnp.repeat` broadcasts to [..., copies, k].
        if shape[-1] == k and len(shape) > 1 and _varies_except(repeat, len(shape) - 2):
            tokens, copies = repeat.invars[0], shape[-2]
    choices = m // max(tokens.aval.size // k, 1)
    is_whole = choices * tokens.aval.size == m * k and known.table.min() >= 0
    by_token = known._replace(table=known.table // copies)
    if not is_whole or not by_token.is_table(np.arange(m) // choices, ORDER, known.key):
        raise Unfusable("the rows are not each token's row, once for each of its choices")
    return tokens, known.key, choices


def _varies_except(broadcast: Equation, axis: int) -> bool:
    """Whether `axis` is the only one along which a broadcast repeats its operand, in its order."""
    operand, shape = broadcast.invars[0].aval, broadcast.outvars[0].aval.shape
    sizes = dict(zip(broadcast.params["broadcast_dimensions"], operand.shape, strict=True))
    repeats = sizes.get(axis, 1) == 1 and operand.size * shape[axis] == math.prod(shape)
    return repeats and list(sizes) == sorted(sizes)  # A broadcast can also transpose.


@dataclass
class _Combine:
    """Follows the sorted results `[tokens * choices, width]` to each token's weighted sum.

    Attributes:
        is_sorted: whether the rows are still sorted by expert, and not yet by token.
        weights: the variable of the weights, in the order of the tokens, once they are applied.
    """

    graph: Graph
    indices: Indices
    ids: Any
    tokens: int
    choices: int
    width: int
    is_sorted: bool = True
    weights: Any = None

    def follow(self, v: Any) -> Any:
        """The variable that holds the sums."""
        while self.is_sorted or self.weights is None or v.aval.size > self.tokens * self.width:
            eqn = self.graph.only_user(v)
            if eqn is None or not (is_view(eqn) or self._step(eqn, v)):
                raise Unfusable("the experts' results are not just weighted and added up", eqn)
            v = eqn.outvars[0]
        while (eqn := self.graph.only_user(v)) is not None and is_view(eqn):
            if eqn.outvars[0].aval.dtype.itemsize > v.aval.dtype.itemsize:
                break
            v = eqn.outvars[0]
        return v

    def weigh(self, factors: Any) -> None:
        """Records that each row is multiplied by its entry of `factors`."""
        factors = self.graph.source(factors)
        is_sum_pending = factors.aval.size == self.tokens * self.choices
        if self.weights is not None or not is_sum_pending:
            raise Unfusable("the experts' results do not have one weight for each choice")
        if self.is_sorted:
            gather = self.graph.definition(factors)
            is_gather = gather is not None and gather.primitive.name == "gather"
            if not (is_gather and self._permutes(gather, gather.invars[0], ORDER, 1)):
                raise Unfusable("the weights are not sorted as the rows are")
            factors = self.graph.source(gather.invars[0])
        self.weights = factors

    def _step(self, eqn: Equation, v: Any) -> bool:
        """Whether `eqn` is a step towards the sums. If so, it is recorded."""
        name, shape = eqn.primitive.name, v.aval.shape
        others = [x for x in eqn.invars if x is not v]
        if name == "mul" and len(others) == 1 and shape[-1] == self.width:
            factors, spread = others[0], self.graph.definition(others[0])
            if spread is not None and spread.primitive.name == "broadcast_in_dim":
                factors = spread.invars[0] if _varies_except(spread, len(shape) - 1) else factors
            if factors is others[0] and factors.aval.shape != (*shape[:-1], 1):
                return False
            self.weigh(factors)
            return eqn.outvars[0].aval.shape == shape
        if self.is_sorted:
            self.is_sorted = False
            if name == "gather":
                return eqn.invars[0] is v and self._permutes(eqn, v, POSITION, self.width)
            return name in ("scatter", "scatter-add") and self._scatters(eqn, v)
        if name == "reduce_sum" and self.weights is not None:
            axes = [axis for axis in eqn.params["axes"] if shape[axis] != 1]
            return len(axes) == 1 and self._is_choices(shape, axes[0])
        return name == "dot_general" and len(others) == 1 and self._contracts(eqn, v)

    def _permutes(self, gather: Equation, operand: Any, through: str, width: int) -> bool:
        rows, known = self.tokens * self.choices, self.indices.of(gather.invars[1])
        fits = operand.aval.size == rows * width and operand.aval.shape[:1] == (rows,)
        is_permutation = known is not None and known.is_table(np.arange(rows), through, self.ids)
        return fits and gathers_rows(gather) and is_permutation

    def _scatters(self, eqn: Equation, v: Any) -> bool:
        """Whether `eqn` puts the rows back in the tokens' order, or adds them up by token."""
        (start, index, updates), rows = eqn.invars, self.tokens * self.choices
        known, is_sum = self.indices.of(index), eqn.primitive.name == "scatter-add"
        if updates is not v or known is None or not scatters_rows(eqn):
            return False
        if is_sum and not self.graph.is_filled(start, 0):
            return False
        if start.aval.shape[0] == rows:
            return known.is_table(np.arange(rows), ORDER, self.ids)
        by_token = known.is_table(np.arange(rows) // self.choices, ORDER, self.ids)
        is_ready = is_sum and self.weights is not None and start.aval.shape[0] == self.tokens
        return by_token and is_ready

    def _contracts(self, eqn: Equation, v: Any) -> bool:
        """Whether a `dot_general` is the weighted sum over the choices."""
        side = int(eqn.invars[1] is v)
        summed, batch = eqn.params["dimension_numbers"]
        weights = eqn.invars[1 - side]
        for x, own in (v, side), (weights, 1 - side):
            shape = x.aval.shape
            if len(summed[own]) != 1 or shape[summed[own][0]] != self.choices:
                return False
            leading = [axis for axis in range(summed[own][0]) if shape[axis] != 1]
            is_by_token = math.prod(shape[axis] for axis in leading) == self.tokens
            if not is_by_token or [axis for axis in batch[own] if shape[axis] != 1] != leading:
                return False
        self.weigh(weights)
        return True

    def _is_choices(self, shape: tuple[int, ...], axis: int) -> bool:
        return (math.prod(shape[:axis]), shape[axis]) == (self.tokens, self.choices)
