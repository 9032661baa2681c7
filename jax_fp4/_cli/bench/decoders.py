"""The sets `decode` and `prefill`: a stack of unedited decoder layers, timed for each layer.

A step of the whole stack is one program, which is compiled with XLA's default options and called
again and again, as in a server. The first layer's result is compared with that of the same layer on
dequantised weights.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_fp4 import FP4Array, intercept, quantize_for
from jax_fp4._cli import timing, wall_clock
from jax_fp4._cli.bench import models, transformer
from jax_fp4._cli.bench.cases import Case
from jax_fp4._cli.bench.transformer import Output, Weights
from jax_fp4_kernels.core.target import Feature

CONTEXT = 256  # The tokens in each sequence's KV cache.
TOLERANCE = 0.05  # Of the norm of what a layer adds. A wrong product gives an error near 1.
FP8_TOLERANCE = 0.2  # Rounding to E4M3 moves each product by up to 4%, and a layer chains four.
_CHECKED = 16  # The sequences, or the prompt's first tokens, that are compared.

# The caches, the first layer's output without its cache, and the last layer's result.
State = tuple[list[Any], Output, jax.Array]


@dataclass(frozen=True)
class LayerWeights:
    """One layer's weights in FP4, and the same values in a dense type."""

    packed: Weights
    dense: Weights


def layer_weights(case: Case, dtype: Any) -> LayerWeights:
    model = models.TRANSFORMERS[case.label]
    packed = quantize_for(
        functools.partial(transformer.layer, model),
        transformer.random_weights(model, dtype),
        jnp.zeros((1, 1, model.hidden), dtype),
        jnp.arange(1),
        format=case.format,
    )
    dense = {k: w.dequantize(dtype) if isinstance(w, FP4Array) else w for k, w in packed.items()}
    return LayerWeights(packed, dense)


class Stack:
    """Compiles `case.batch` layers when it is made, which several threads may do at once."""

    def __init__(
        self, case: Case, contender: str, weights: LayerWeights, on: timing.Machine
    ) -> None:
        self._case, self._dense = case, weights.dense
        self._tolerance = FP8_TOLERANCE if contender == "ours:fp8" else TOLERANCE
        model = models.TRANSFORMERS[case.label]
        has_cudnn = on.target is not None and on.target.has(Feature.MMA_SYNC)
        layer = timed = functools.partial(transformer.layer, model)
        self._weights = weights.dense if contender == "dense" else weights.packed
        if contender == "ours:by-hand":
            self._weights = transformer.join_by_hand(weights.packed)
        if contender == "dense" and case.m == 1:
            # For one row, XLA is faster on weights that are stored as [outputs, inputs].
            self._weights = _transposed(weights.dense)
            timed = functools.partial(_on_transposed, layer)
        step = functools.partial(_step, timed, "cudnn" if has_cudnn else None)

        fp8: dict[str, Any] = (
            {"quantize_a": "fp8", "quantize_b": "fp8"} if contender == "ours:fp8" else {}
        )
        whole = intercept(step, **fp8) if contender in ("ours", "ours:fp8") else step

        x, positions, cache = self._inputs = _inputs(
            model, case.set, case.m, weights.dense["out"].dtype
        )
        first = jax.eval_shape(layer, self._dense, x, positions, cache)._replace(cache=None)
        self._results = jax.tree.map(lambda s: np.zeros(s.shape, s.dtype), (first, first.x))
        # Every result reuses the last step's buffer. A new address would make XLA record its CUDA
        # graph again, which slows dense weights most.
        program = jax.jit(whole, donate_argnums=3, keep_unused=True)
        state = [cache] * case.batch, *self._results
        self._step = program.lower([self._weights] * case.batch, x, positions, state).compile()
        sample = jax.eval_shape(self._sample, x, positions, cache, first.experts)
        options = timing.compiler_options(on, autotune=False)
        self._reference = jax.jit(layer).lower(self._dense, *sample).compile(options)

    def measure(self) -> dict[str, Any]:
        depth, (x, positions, cache) = self._case.batch, self._inputs
        # Each layer has buffers of its own, so that no weight stays in the cache.
        x, positions, entries = jax.device_put((x, positions, cache))
        copies = [self._weights] * depth, [entries] * depth
        layers, caches = jax.device_put(copies, may_alias=False)
        state = caches, *jax.device_put(self._results, may_alias=False)
        loop = wall_clock.Loop(functools.partial(self._step, layers, x, positions), state)
        calls = 4 if cache is None else 32
        seconds = wall_clock.take_turns({"": loop}, rounds=timing.REPEATS, calls=calls)[""]
        figures = timing.summary([1e6 * each for each in seconds], depth, depth)

        _, first, last = jax.device_get(loop.state)
        sample = self._sample(np.asarray(x), np.asarray(positions), cache, first.experts)
        got, want, before = (
            np.asarray(each, np.float32)
            for each in (_first(first.x), self._reference(self._dense, *sample).x, sample[0])
        )
        error = np.linalg.norm(got - want) / np.linalg.norm(want - before)
        is_finite = np.isfinite(last.astype(np.float32)).all()
        return figures | {
            "error": float(error) if is_finite else np.inf,
            "tolerance": self._tolerance,
        }

    @staticmethod
    def _sample(x: Any, positions: Any, cache: Any, experts: Any) -> tuple[Any, ...]:
        """The reference's arguments. The tokens that it takes depend on no others."""
        cache = jax.tree.map(lambda entries: entries[:_CHECKED], cache)
        return _first(x), positions[:_CHECKED], cache, jax.tree.map(_first, experts)


@functools.cache
def _inputs(model: models.Transformer, set: str, m: int, dtype: Any) -> tuple[Any, Any, Any]:
    """Activations, positions and one layer's cache. Every step writes the same cache entry."""
    rng = np.random.default_rng(0)

    def normal(*shape: int) -> np.ndarray:
        return rng.standard_normal(shape, np.float32).astype(dtype)

    if set == "prefill":
        return normal(1, m, model.hidden), np.arange(m, dtype="i4"), None
    cache = tuple(normal(m, CONTEXT, model.kv_heads, model.head) for _ in "kv")
    return normal(m, 1, model.hidden), np.full(1, CONTEXT - 1, "i4"), cache


def _first(x: Any) -> Any:
    return x[:_CHECKED, :_CHECKED]


def _transposed(weights: Weights) -> Weights:
    return {name: w.T for name, w in weights.items()}


def _on_transposed(layer: Callable[..., Output], w: Weights, *args: Any, **options: Any) -> Output:
    return layer(_transposed(w), *args, **options)


def _step(
    layer: Callable[..., Output],
    attention: str | None,
    layers: list[Weights],
    x: jax.Array,
    positions: jax.Array,
    state: State,
) -> State:
    outputs = []
    for w, cache in zip(layers, state[0], strict=True):
        outputs.append(layer(w, x, positions, cache, attention=attention))
        x = outputs[-1].x
    return [each.cache for each in outputs], outputs[0]._replace(cache=None), x
