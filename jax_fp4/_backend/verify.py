"""Random inputs for any problem, and the comparison of a kernel's outputs with the reference's."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_fp4._arrays import tiles
from jax_fp4._reference import dequantize, layer
from jax_fp4._reference import quantize as quantize_reference
from jax_fp4._reference.matmul import dgrad, scaled_dot
from jax_fp4._reference.matmul import reference as matmul_reference
from jax_fp4_kernels.core.problem import (
    Dequantize,
    Dgrad,
    Matmul,
    Mlp,
    Operand,
    Problem,
    Quantize,
    ScaledDot,
    ceil_div,
)

Arrays = Mapping[str, Any]

# The limit on `relative_error` is twice the rounding of a bfloat16 result, and about a tenth of the
# error from one wrong weight at K = 1024. aiter's split-K also rounds each partial sum.
_TOLERANCE = 2**-7
_AITER_TOLERANCE = 2**-5
# For kernels that round other values than the reference does. Rounding the weights to E4M3 changes
# a sum by about 3% of its typical size, and by five times that at the worst of many elements.
_ROUNDED_TOLERANCE = 2**-2
# The reference rounds the result of a prologue, where a kernel may keep more precision.
_PROLOGUE_TOLERANCE = 2**-6

NO_TUNING = {"xla_gpu_autotune_level": 0, "xla_gpu_enable_triton_gemm": False}


def relative_error(got: np.ndarray, expected: np.ndarray) -> float:
    """The largest error, relative to an element's size plus the typical size. NaN propagates."""
    typical = np.sqrt(np.mean(np.square(expected, dtype=np.float64))) or 1.0
    difference = np.abs(got.astype(np.float32).reshape(expected.shape) - expected)
    return float(np.max(difference / (np.abs(expected) + np.float32(typical))))


def describe(error: BaseException) -> str:
    """An exception on one line."""
    return f"{type(error).__name__}: {' '.join(str(error).split())[:600]}"


class Sample:
    """Seeded random `inputs` of a problem, on the default device, and the reference's answer."""

    def __init__(self, problem: Problem) -> None:
        self._problem = problem
        self.inputs = jax.device_put(random_inputs(problem))
        references = [_reference(problem)]
        # A kernel may rotate in TF32. If that changes a row's largest value, a quantiser rounds the
        # whole row differently, so such a kernel needs a reference that rotates as it does.
        if isinstance(problem, Matmul) and problem.rotation:
            references.append(functools.partial(references[0], rotates_in_tf32=True))
        self._answers = [jax.device_get(_run(each, self.inputs)) for each in references]

    def mismatch(self, outputs: Arrays, family: str) -> str | None:
        """How the outputs of a kernel of this family are wrong, or None if they are right."""
        got, expected = jax.device_get(dict(outputs)), self._answers[0]
        if isinstance(self._problem, Matmul | Mlp | Dgrad | ScaledDot):
            error = min(
                np.max([relative_error(got[n], x.astype(np.float32)) for n, x in answer.items()])
                for answer in self._answers
            )
            if error <= _tolerance(self._problem, family):
                return None
            return f"wrong result, with a relative error {error:.2g}"
        got, expected = (_without_padding(self._problem, x) for x in (got, expected))
        wrong = {name: int(np.sum(got[name] != expected[name])) for name in expected}
        return ", ".join(f"{n} wrong elements in {name}" for name, n in wrong.items() if n) or None


def _tolerance(problem: Problem, family: str) -> float:
    products = _products(problem).values()
    computed = [p for name, p in _products(problem).items() if p.prologue or name == "down_"]
    if any(p.round_b_to_fp8 for p in products) or any(p.quantize_a for p in computed):
        return _ROUNDED_TOLERANCE
    if any(p.prologue for p in products):
        return _PROLOGUE_TOLERANCE
    return _AITER_TOLERANCE if family == "aiter" else _TOLERANCE


def _products(problem: Problem) -> dict[str, Matmul]:
    """The products in a problem, by the prefix of their buffers' names."""
    if isinstance(problem, Mlp):
        return {"up_": problem.up, "down_": problem.down}
    return {"": problem} if isinstance(problem, Matmul) else {}


def _run(function: Callable[[Arrays], Any], inputs: Arrays) -> Any:
    return jax.jit(function).lower(inputs).compile(compiler_options=NO_TUNING)(inputs)


def _reference(problem: Problem) -> Callable[..., Arrays]:
    if isinstance(problem, Matmul):
        return functools.partial(
            matmul_reference, dataclasses.replace(problem, out_dtype="float32")
        )
    if isinstance(problem, Mlp):
        down = dataclasses.replace(problem.down, out_dtype="float32")
        return functools.partial(layer.reference, dataclasses.replace(problem, down=down))
    if isinstance(problem, Dgrad):
        return functools.partial(dgrad, dataclasses.replace(problem, out_dtype="float32"))
    if isinstance(problem, ScaledDot):
        return functools.partial(scaled_dot, problem)
    if isinstance(problem, Quantize):
        return functools.partial(quantize_reference.reference, problem)
    return functools.partial(dequantize.reference, problem)


def _without_padding(problem: Any, outputs: Arrays) -> Arrays:
    if "q_scales" not in outputs or problem.q.layout == "plain":
        return outputs
    q = problem.q
    plain = jax.jit(tiles.to_plain, static_argnums=(2, 3, 4, 5))(
        outputs["q"], outputs["q_scales"], q.dtype, q.layout, problem.rows, problem.k
    )
    return {**outputs, "q": np.asarray(plain[0]), "q_scales": np.asarray(plain[1])}


def random_inputs(problem: Problem) -> dict[str, Any]:
    rng = np.random.default_rng(0)
    operands = {}
    for prefix, p in _products(problem).items():
        operands[f"{prefix}a"] = p.a, p.m, p.k
        operands |= {f"{prefix}b{part}": (p.b, n, p.k) for part, n in p.part_columns.items()}
    if isinstance(problem, Dgrad):
        operands["b"] = problem.b, problem.n, problem.k
    elif isinstance(problem, Quantize | Dequantize):
        operands["q"] = problem.q, problem.rows, problem.k
    found: dict[str, Any] = {}
    for buffer in problem.inputs:
        name, shape = buffer.name, buffer.shape
        if name in found:
            continue
        if name in operands and operands[name][0].is_fp4:
            parts = _random_fp4(rng, operands[name][0], shape[0], *operands[name][1:])
            found[name], found[f"{name}_scales"] = parts
        elif name.endswith("group_sizes"):  # Uneven, with an empty group and rows left over.
            grouped = problem.up if isinstance(problem, Mlp) else problem
            assert isinstance(grouped, Matmul | Dgrad)
            ends = np.sort(rng.integers(0, grouped.m + 1, shape[0]))
            found[name] = np.diff(ends, prepend=ends[0] * (len(ends) > 2)).astype(np.int32)
        elif name == "experts":  # With repeats, and ids outside the range.
            assert isinstance(problem, Mlp) and problem.routing is not None
            found[name] = rng.integers(-1, problem.routing.experts + 1, shape, np.int32)
        elif name == "seeds":
            found[name] = rng.integers(-(2**31), 2**31, shape, np.int32)
        elif name.endswith("_global"):
            found[name] = rng.uniform(0.02, 0.04, shape).astype(np.float32)
        else:
            values = rng.standard_normal(shape, np.float32)
            fp8 = buffer.dtype == "uint8"
            found[name] = values.astype(jnp.float8_e4m3fn if fp8 else jnp.dtype(buffer.dtype))
            found[name] = found[name].view(jnp.dtype(buffer.dtype))
    return found


def _random_fp4(
    rng: np.random.Generator, operand: Operand, count: int, rows: int, k: int
) -> tuple[Any, Any]:
    block = operand.format.block_size
    blocks = ceil_div(k, block)
    data = rng.integers(0, 256, (count, rows, blocks * block // 2), np.uint8)
    data[..., ceil_div(k, 2) :] = 0
    data[..., (k - 1) // 2] &= 0x0F if k % 2 else 0xFF
    low, high = (0x20, 0x48) if operand.format.scale_dtype == "float8_e4m3fn" else (124, 129)
    scales = rng.integers(low, high, (count, rows, blocks), np.uint8)
    if operand.layout == "plain":
        return data, scales
    return jax.jit(tiles.from_plain, static_argnums=2)(data, scales, operand.layout)
