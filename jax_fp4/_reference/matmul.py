"""The product in plain XLA. Every kernel must match it, and it runs if no kernel can."""

import dataclasses
from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp
from jax import lax

from jax_fp4._arrays.operand import decode
from jax_fp4._reference import epilogue, expression
from jax_fp4._reference import quantize as quantize_reference
from jax_fp4._reference.groups import by_expert
from jax_fp4_kernels.core.format import FORMATS
from jax_fp4_kernels.core.problem import Dgrad, Epilogue, Matmul, Operand, Quantize, ScaledDot

Arrays = Mapping[str, jax.Array]


def reference(
    problem: Matmul, inputs: Arrays, rotates_in_tf32: bool = False
) -> dict[str, jax.Array]:
    """The outputs of `problem`, from inputs keyed and shaped as it says."""
    if problem.prologue is not None:
        return _with_prologue(problem, inputs, rotates_in_tf32)
    if problem.quantize_a is not None:
        inputs = with_quantized_a(problem, inputs, quantize_reference.reference)
        problem = unfused(problem)
    if problem.parts:
        return _in_parts(problem, inputs)
    a = decode(problem.a, inputs, "a", problem.m, problem.k)
    a_global = inputs.get("a_global")
    if not problem.grouped:
        return {"out": epilogue.apply(problem, _product(problem, a, a_global, inputs), inputs)}

    rows = [a[0]] if a_global is None else [a[0], jnp.broadcast_to(a_global, (1, problem.m))[0]]

    def tile_product(expert: jax.Array, a: jax.Array, g: jax.Array | None = None) -> jax.Array:
        return _product(problem, a, g, _of_experts(inputs, expert))

    out = by_expert(tile_product, inputs["group_sizes"], rows)
    return {"out": epilogue.apply(problem, out[None], inputs)}


def rounded(x: jax.Array, dtype: str) -> jax.Array:
    """`x` as `dtype`. With a cast alone, XLA could skip the rounding when it is cast back."""
    kind = jnp.finfo(dtype)
    return lax.reduce_precision(x.astype(jnp.float32), 8, kind.nmant).astype(dtype)


def _with_prologue(problem: Matmul, inputs: Arrays, rotates_in_tf32: bool) -> dict[str, jax.Array]:
    assert problem.prologue is not None
    given = [inputs[buffer.name] for buffer in problem.prologue_inputs]
    count, m, k = problem.a_matrices, problem.m, problem.k
    values, saved = expression.apply_prologue(
        problem.prologue, given, (count * m, k), rotates_in_tf32=rotates_in_tf32
    )
    a = rounded(values, problem.a.dtype).reshape(count, m, k)
    results = reference(dataclasses.replace(problem, prologue=None), {**inputs, "a": a})
    return results | {buffer.name: x for buffer, x in zip(problem.saved, saved, strict=True)}


def _in_parts(problem: Matmul, inputs: Arrays) -> dict[str, jax.Array]:
    """The outputs of a product whose weights lie in several arrays."""
    sums = {}
    for part, n in problem.part_columns.items():
        one = dataclasses.replace(
            problem, n=n, parts=(), epilogue=Epilogue(problem.epilogue.bias), out_dtype="float32"
        )
        names = {name: f"b{part}{name[1:]}" for name in ("b", "b_scales", "b_global")}
        names["bias"] = f"bias{part}"
        own = {b.name: inputs[names.get(b.name, b.name)] for b in one.inputs}
        sums[f"out{part}"] = reference(one, own)["out"]
    if problem.epilogue.function is None:
        return {name: x.astype(problem.out_dtype) for name, x in sums.items()}
    rest = dataclasses.replace(problem, epilogue=Epilogue(function=problem.epilogue.function))
    return {"out": epilogue.apply(rest, jnp.concatenate(list(sums.values()), -1), inputs)}


def dgrad(problem: Dgrad, inputs: Arrays) -> dict[str, jax.Array]:
    def times_weights(buffers: Arrays, cotangent: jax.Array) -> jax.Array:
        b = decode(problem.b, buffers, "b", problem.n, problem.k, apply_global=True)
        if problem.b.global_scale == "row":
            b = rounded(b, problem.dtype).astype(jnp.float32)
        return jnp.matmul(cotangent.astype(jnp.float32), b, precision=lax.Precision.HIGHEST)

    if not problem.grouped:
        return {"out": times_weights(inputs, inputs["cotangent"]).astype(problem.out_dtype)}
    out = by_expert(
        lambda experts, tiles: times_weights(_of_experts(inputs, experts), tiles),
        inputs["group_sizes"],
        [inputs["cotangent"][0]],
    )
    return {"out": out[None].astype(problem.out_dtype)}


def _of_experts(inputs: Arrays, experts: jax.Array) -> Arrays:
    """Selects these experts from the buffers of `b`. A buffer with one entry is shared by all."""
    stacks = {name: inputs[name] for name in ("b", "b_scales", "b_global") if name in inputs}
    return {name: x if x.shape[0] == 1 else x[experts] for name, x in stacks.items()}


def scaled_dot(problem: ScaledDot, inputs: Arrays) -> dict[str, jax.Array]:
    product = jnp.dot(inputs["a"], inputs["b"], preferred_element_type=jnp.float32)
    return {"out": (product * inputs["factor"][0]).astype(jnp.bfloat16)}


def _product(problem: Matmul, a: jax.Array, a_global: jax.Array | None, rest: Arrays) -> jax.Array:
    b = decode(problem.b, rest, "b", problem.n, problem.k)
    # The default precision would round float32 activations to TF32 or bfloat16.
    out = jnp.matmul(a, b.mT, precision=lax.Precision.HIGHEST)
    factors = [] if a_global is None else [a_global[:, :, None]]
    if "b_global" in rest:
        factors.append(rest["b_global"].repeat(problem.b.global_run, 1)[:, None, :])
    if len(factors) == 2:
        # If the product of the two scales leaves float32's range, they are applied one by one.
        both = factors[0] * factors[1]
        is_normal = (both >= jnp.finfo(jnp.float32).tiny) & jnp.isfinite(both)
        factors = [jnp.where(is_normal, both, factors[0]), jnp.where(is_normal, 1, factors[1])]
    for factor in factors:
        # The barrier stops XLA from moving a scalar factor onto an operand, which would round it.
        out = lax.optimization_barrier(out) * factor
    count = 1 if problem.grouped else problem.batch
    return jnp.broadcast_to(out, (count, *out.shape[1:]))


def has_global_scale(format: str) -> bool:
    """Whether activations quantised to `format`, which may be "fp8", get a global scale."""
    return format not in FORMATS or FORMATS[format].has_global_scale


def unfused(problem: Matmul) -> Matmul:
    """The product that remains after `a` has been quantised in a separate step."""
    request = problem.quantize_a
    if request is None:
        return problem
    covers = (request.global_scale or "row") if has_global_scale(request.format) else None
    a = Operand(request.format, "plain", problem.a.batched, covers)
    return dataclasses.replace(problem, a=a, quantize_a=None)


def with_quantized_a(
    problem: Matmul, inputs: Arrays, quantize: Callable[[Quantize, Arrays], Arrays]
) -> dict[str, jax.Array]:
    """The inputs of `unfused(problem)`."""
    assert problem.quantize_a is not None
    q = dataclasses.replace(unfused(problem).a, batched=True)
    given = {"q_global": inputs["a_global"]} if "a_global" in inputs else {}
    step = Quantize(
        inputs["a"].shape[0],
        problem.m,
        problem.k,
        problem.a.dtype,
        q,
        problem.quantize_a.rule,
        global_given=bool(given),
    )
    made = quantize(step, {"x": inputs["a"], **given})
    return {**inputs, **{"a" + name.removeprefix("q"): x for name, x in made.items()}}
