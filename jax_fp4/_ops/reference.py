"""The product in plain XLA: what every kernel must equal, and what runs where none does."""

import dataclasses
from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp
from jax import lax

from jax_fp4._arrays.operand import decode
from jax_fp4._ops import quantize_reference
from jax_fp4_kernels.problem import Matmul, Operand, Quantize, ceil_div

Arrays = Mapping[str, jax.Array]

_LEAST_TILE = 128  # Rows. Below this, decoding an expert costs more than multiplying by it.


def reference(problem: Matmul, inputs: Arrays) -> dict[str, jax.Array]:
    """The outputs of `problem`, from inputs keyed and shaped as it says."""
    if problem.quantize_a is not None:
        inputs = with_quantized_a(problem, inputs, quantize_reference.reference)
        problem = unfused(problem)
    a = decode(problem.a, inputs, "a", problem.m, problem.k)
    a_global = inputs.get("a_global")
    if not problem.grouped:
        return {"out": _product(problem, a, a_global, inputs)}

    rows = [a[0]] if a_global is None else [a[0], jnp.broadcast_to(a_global, (1, problem.m))[0]]

    def tile_product(expert: jax.Array, a: jax.Array, g: jax.Array | None = None) -> jax.Array:
        own = {name: of_expert(x, expert) for name, x in inputs.items() if name.startswith("b")}
        return _product(problem, a[None], None if g is None else g[None], own)[0]

    out = jnp.zeros((problem.m, problem.n), problem.out_dtype)
    return {"out": by_expert(tile_product, inputs["group_sizes"], rows, out)[None]}


def _product(problem: Matmul, a: jax.Array, a_global: jax.Array | None, rest: Arrays) -> jax.Array:
    b = decode(problem.b, rest, "b", problem.n, problem.k)
    # The default precision would round float32 activations to TF32 or bfloat16.
    out = jnp.matmul(a, b.mT, precision=lax.Precision.HIGHEST)
    factor = None if a_global is None else a_global[:, :, None]
    if "b_global" in rest:
        b_global = rest["b_global"][:, None, :]
        factor = b_global if factor is None else factor * b_global
    if factor is not None:
        # Hidden from XLA, which would move a scalar factor onto an operand, where it is not exact.
        out = lax.optimization_barrier(out) * factor
    if "bias" in rest:
        out += rest["bias"].astype(jnp.float32)[:, None, :]
    count = 1 if problem.grouped else problem.batch
    return jnp.broadcast_to(out.astype(problem.out_dtype), (count, *out.shape[1:]))


def unfused(problem: Matmul) -> Matmul:
    """The product that is left once `a` has been quantised."""
    request = problem.quantize_a
    if request is None:
        return problem
    covers = None if request.format == "mxfp4" else request.global_scale or "row"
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


def group_ends(group_sizes: jax.Array, rows: int) -> jax.Array:
    """The row after each group's last, with sizes clamped to zero and to the rows left."""
    sizes = jnp.clip(group_sizes, 0, rows)
    # A sum that saturates, where a plain one could overflow.
    return lax.associative_scan(lambda x, y: x + jnp.minimum(y, rows - x), sizes)


def of_expert(stack: jax.Array, expert: jax.Array) -> jax.Array:
    """One entry of `stack`, as a stack of one. A stack of one serves every expert."""
    return stack if stack.shape[0] == 1 else lax.dynamic_slice_in_dim(stack, expert, 1)


def by_expert(
    function: Callable[..., jax.Array],
    group_sizes: jax.Array,
    rows: list[jax.Array],
    out: jax.Array,
    skip: jax.Array | int = 0,
) -> jax.Array:
    """`out`, with each group's rows set to `function(expert, *those rows of each array)`.

    The first group starts at row `skip`.

    It works on tiles of a fixed height, so only one expert is ever dense, and the work does not
    grow with the product of rows and experts, as that of XLA's `ragged_dot` does.
    """
    m, experts = out.shape[0], group_sizes.shape[0]
    height = jax.core.min_dim(m, jax.core.max_dim(_LEAST_TILE, ceil_div(m, experts)))
    ends = group_ends(group_sizes, m)
    starts = jnp.concatenate([jnp.zeros(1, ends.dtype), ends[:-1]])
    starts, ends = starts + skip, ends + skip
    counts = -((starts - ends) // height)
    last_steps = jnp.cumsum(counts, dtype=jnp.int32)

    def step(i: jax.Array, out: jax.Array) -> jax.Array:
        # Steps past the last tile fall to the last expert, beyond its end, and write nothing.
        expert = jnp.minimum(jnp.sum(last_steps <= i, dtype=jnp.int32), experts - 1)
        tile = jnp.minimum(i - last_steps[expert] + counts[expert], counts[expert])
        first = starts[expert] + tile * height
        top = jnp.minimum(first, m - height)
        index = top + jnp.arange(height, dtype=jnp.int32)
        mine = (index >= first) & (index < ends[expert])
        new = function(expert, *(lax.dynamic_slice_in_dim(x, top, height) for x in rows))
        old = lax.dynamic_slice_in_dim(out, top, height)
        return lax.dynamic_update_slice_in_dim(out, jnp.where(mine[:, None], new, old), top, 0)

    steps = jnp.arange(jax.core.min_dim(m, experts + (m - 1) // height), dtype=jnp.int32)
    return lax.scan(lambda out, i: (step(i, out), None), out, steps)[0]
