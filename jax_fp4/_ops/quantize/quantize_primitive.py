"""The primitive behind `quantize`: dense `[..., K]` to the plain leaves of an `FP4Array`."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
from jax.interpreters import ad, batching

from jax_fp4._arrays import tiles
from jax_fp4._backend import dispatch
from jax_fp4._primitive import operation as primitive
from jax_fp4._primitive.signature import Result, Signature, Split
from jax_fp4._reference import quantize as quantize_reference
from jax_fp4_kernels.core.problem import BLOCK, Operand, Quantize


@dataclasses.dataclass(frozen=True)
class QuantizeOperation(primitive.Operation):
    """Takes `x`, then the global scale if it is given, then noise shaped as `x` if stochastic.

    Gives data and scales, then the global scale if it is computed.

    Attributes:
        global_rank: how many leading axes of `x` the global scale has; None if there is none.
    """

    format: str
    rule: str
    global_rank: int | None
    global_given: bool
    stochastic: bool

    @property
    def computes_global(self) -> bool:
        return self.global_rank is not None and not self.global_given

    def signature(self, *operands: Any) -> Signature:
        *outer, k = operands[0].shape
        labels = (*(f"row{i}" for i in range(len(outer))), "k")
        prefix = labels[: self.global_rank]
        results = [
            Result((*outer, shape[-1]), jnp.uint8, labels)
            for shape in tiles.leaf_shapes(self.format, "plain", 1, k)
        ]
        if self.computes_global:
            results.append(Result(tuple(outer[: self.global_rank]), jnp.float32, prefix))
        given = (labels, *[prefix] * self.global_given, *[labels] * self.stochastic)
        return Signature(given, tuple(results), {"k": 1} if k % BLOCK[self.format] else {})

    def compute(self, platform: str, split: Split, *operands: jax.Array) -> Sequence[jax.Array]:
        x, signature = operands[0], self.signature(*operands)
        if x.size == 0:
            return [jnp.ones(result.shape, result.dtype) for result in signature.results]
        rank = self.global_rank or 0
        inputs = {"x": x, "noise": operands[-1]}
        if self.global_given:
            inputs["q_global"] = operands[1]
        elif self.computes_global:
            shared = sum((split.get(label or "", ()) for label in signature.operands[0][rank:]), ())
            if shared:  # No kernel can see the other shards' maximum.
                inputs["q_global"] = quantize_reference.global_scale(x, self.format, rank, shared)

        by_row = rank == x.ndim - 1
        covers = None if self.global_rank is None else "row" if by_row else "matrix"
        batch_rank = 0 if by_row else rank
        problem = Quantize(
            math.prod(x.shape[:batch_rank]),
            math.prod(x.shape[batch_rank:-1]),
            x.shape[-1],
            x.dtype.name,
            Operand(self.format, "plain", True, covers),
            self.rule,
            global_given="q_global" in inputs,
            stochastic=self.stochastic,
        )
        inputs = {b.name: inputs[b.name].reshape(b.shape) for b in problem.inputs}
        found = inputs | dispatch.run(problem, inputs, platform, quantize_reference.reference)
        names = ("q", "q_scales", "q_global")
        return [found[n].reshape(r.shape) for n, r in zip(names, signature.results, strict=False)]


def mapped_first(operands: Sequence[jax.Array], axes: Sequence[int | None]) -> list[jax.Array]:
    """For batching rules: each operand with the mapped axis first, broadcast if it has none."""
    pairs = list(zip(operands, axes, strict=True))
    size = next(x.shape[axis] for x, axis in pairs if axis is not None)
    return [
        jnp.broadcast_to(x, (size, *x.shape)) if axis is None else jnp.moveaxis(x, axis, 0)
        for x, axis in pairs
    ]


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
