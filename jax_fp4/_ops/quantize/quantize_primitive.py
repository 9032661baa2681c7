"""The primitive behind `quantize`: a dense array to the plain leaves of an `FP4Array`."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
from jax import lax
from jax.interpreters import ad, batching

from jax_fp4._arrays import tiles
from jax_fp4._backend import dispatch
from jax_fp4._primitive import operation as primitive
from jax_fp4._primitive.rules import mapped_first
from jax_fp4._primitive.signature import Result, Signature, Split
from jax_fp4._reference import quantize as quantize_reference
from jax_fp4._reference.rounding import skip_ahead
from jax_fp4_kernels.core.format import FORMATS
from jax_fp4_kernels.core.problem import Operand, Quantize


@dataclasses.dataclass(frozen=True)
class QuantizeOperation(primitive.Operation):
    """The operation of `fp4_quantize`.

    Its operands are `x`, the global scale if it is given, and a seed for each row if rounding is
    stochastic. Its results are the data, the scales, and the global scale if it is computed.

    Attributes:
        global_rank: how many leading axes of `x` the global scale has; None if there is none.
        trailing: how many axes of `x` follow K. They are the rows of a matrix.
        hadamard, square_blocks: as in `Quantize`. With these or with trailing axes, a global scale
            covers a matrix.
    """

    format: str
    rule: str
    global_rank: int | None
    global_given: bool
    stochastic: bool
    trailing: int = 0
    hadamard: bool = False
    square_blocks: bool = False

    @property
    def computes_global(self) -> bool:
        return self.global_rank is not None and not self.global_given

    def _sizes(self, x: Any) -> tuple[list[int], int, int]:
        """The sizes of the axes other than K, K itself, and its position."""
        outer, at = list(x.shape), len(x.shape) - 1 - self.trailing
        return outer, outer.pop(at), at

    def signature(self, *operands: Any) -> Signature:
        outer, k, at = self._sizes(operands[0])
        rows, block = tuple(f"row{i}" for i in range(len(outer))), FORMATS[self.format].block_size
        prefix = rows[: self.global_rank]
        results = [
            Result((*outer, shape[-1]), jnp.uint8, (*rows, "k"))
            for shape in tiles.leaf_shapes(self.format, "plain", 1, k)
        ]
        if self.computes_global:
            results.append(Result(tuple(outer[: self.global_rank]), jnp.float32, prefix))
        given = (
            (*rows[:at], "k", *rows[at:]),
            *[prefix] * self.global_given,
            *[rows] * self.stochastic,
        )
        pieces = {"k": 1} if k % block else {}
        if self.square_blocks:  # No shard may end inside a square.
            whole = dict.fromkeys(rows[-max(self.trailing, 1) :], 1)
            pieces |= whole if outer[-1] % block else {rows[-1]: outer[-1] // block}
        return Signature(given, tuple(results), pieces)

    def _problem(self, x: jax.Array) -> Quantize:
        outer, k, _ = self._sizes(x)
        batch_rank = self.global_rank or 0
        covers = None if self.global_rank is None else "matrix"
        if self.trailing or self.square_blocks:
            batch_rank = len(outer) - max(self.trailing, 1)
        elif self.global_rank == len(outer) and not self.hadamard:
            batch_rank, covers = 0, "row"
        return Quantize(
            math.prod(outer[:batch_rank]),
            math.prod(outer[batch_rank:]),
            k,
            x.dtype.name,
            Operand(self.format, "plain", True, covers),
            self.rule,
            self.global_given,
            self.stochastic,
            self.trailing > 0,
            self.hadamard,
            self.square_blocks,
        )

    def compute(self, platform: str, split: Split, *operands: jax.Array) -> Sequence[jax.Array]:
        x, signature = operands[0], self.signature(*operands)
        if x.size == 0:
            return [jnp.ones(result.shape, result.dtype) for result in signature.results]
        problem = self._problem(x)
        inputs = {"x": x.reshape(problem.x_shape), "seeds": operands[-1]}
        if self.stochastic and "k" in split:
            inputs["seeds"] = skip_ahead(operands[-1], lax.axis_index(split["k"]) * problem.k)
        if self.global_given:
            inputs["q_global"] = operands[1]
        elif self.computes_global:
            covered = signature.operands[0][self.global_rank :]
            shared = sum((split.get(label or "", ()) for label in covered), ())
            if shared:  # A kernel cannot see the other shards' maxima, so XLA takes them.
                inputs["q_global"] = quantize_reference.global_scale(
                    quantize_reference.to_round(problem, inputs["x"]),
                    self.format,
                    2 if problem.q.global_scale == "row" else 1,
                    shared,
                    self.square_blocks,
                )
                problem = dataclasses.replace(problem, global_given=True)

        # If the best kernel cannot read a transposed input, XLA transposes it first.
        forms = dict.fromkeys([problem, dataclasses.replace(problem, transposed=False)])
        choice = dispatch.choose([[p] for p in forms], platform, dispatch.target_of(platform), None)
        if choice.problem != problem:
            inputs["x"] = inputs["x"].mT
        inputs = {b.name: inputs[b.name].reshape(b.shape) for b in choice.problem.inputs}
        found = inputs | dispatch.launch(choice, inputs, quantize_reference.reference)
        names = ("q", "q_scales", "q_global")
        return [found[n].reshape(r.shape) for n, r in zip(names, signature.results, strict=False)]


def _batch(
    operands: Sequence[jax.Array], axes: Sequence[int | None], *, operation: QuantizeOperation
) -> tuple[list[jax.Array], list[int]]:
    if operation.global_rank is not None:
        operation = dataclasses.replace(operation, global_rank=operation.global_rank + 1)
    results = primitive.bind(quantize_p, operation, *mapped_first(operands, axes))
    return results, [0] * len(results)


def _refuse_derivative(*args: Any, operation: QuantizeOperation) -> NoReturn:
    raise TypeError(
        "jax_fp4.quantize cannot be differentiated: packed bytes carry no gradient. For a "
        "straight-through gradient, pass the dense array to jax_fp4.matmul with "
        f"quantize_a={operation.format!r} or quantize_b={operation.format!r}. For none, quantize "
        "jax.lax.stop_gradient(x)."
    )


quantize_p = primitive.define("fp4_quantize")
batching.primitive_batchers[quantize_p] = _batch
ad.primitive_jvps[quantize_p] = _refuse_derivative
