"""Computes a problem on one device with the best kernel, and runs in XLA what that kernel lacks."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_fp4._arrays import tiles
from jax_fp4._backend import cpu, dispatch, fallback, measure
from jax_fp4._reference import quantize as quantize_reference
from jax_fp4._reference.epilogue import apply as apply_epilogue
from jax_fp4._reference.matmul import Arrays, has_global_scale, reference, unfused, with_quantized_a
from jax_fp4_kernels import select
from jax_fp4_kernels.core.format import FORMATS
from jax_fp4_kernels.core.problem import Dgrad, Epilogue, Matmul, Mlp
from jax_fp4_kernels.core.target import Target

SIZE_LIMIT = 2**31  # Kernels take sizes as 32-bit integers, and only offsets as wider ones.
# How many weights may be dense at one time: what a CPU's cache holds, and 1 GiB of a GPU's memory.
_DENSE_WEIGHTS = (2**20, 2**29)


def check_sizes(caller: str, what: str, shape: tuple[int, ...]) -> None:
    if any(isinstance(size, int) and size >= SIZE_LIMIT for size in shape):
        raise ValueError(
            f"{caller}: every size must be below 2^31, but {what} is {shape}. "
            "Split the product along that axis."
        )


def is_empty(problem: Matmul) -> bool:
    return 0 in (problem.batch, problem.m, problem.n, problem.k)


def pieces(format: str, k: int) -> int:
    """The number of equal pieces that K can be sharded into without splitting a block."""
    block = FORMATS[format].block_size if format in FORMATS else 1
    return k // block if k % block == 0 else 1


def experts_at_once(size: int, platform: str) -> int:
    """How many experts of `size` weights each may be dense at one time."""
    return max(_DENSE_WEIGHTS[platform in dispatch.GPU_PLATFORMS] // max(size, 1), 1)


def choose(
    problem: Matmul, platform: str, target: Target | None, kernel: str | None
) -> dispatch.Choice:
    """Chooses a kernel. It may need `a` quantised beforehand, or operands in the plain layout."""
    check_sizes("matmul", "(batch, M, N, K)", (problem.batch, problem.m, problem.n, problem.k))
    plain = dataclasses.replace(
        problem,
        a=dataclasses.replace(problem.a, layout="plain"),
        b=dataclasses.replace(problem.b, layout="plain"),
    )
    tiers = [_forms(p, platform) for p in dict.fromkeys([problem, plain])]
    return dispatch.choose(tiers, platform, target, kernel)


def _forms(problem: Matmul, platform: str) -> list[Matmul]:
    """`problem`, and then the same with more and more of its preparation left to XLA."""
    by_row = dataclasses.replace(problem, b=dataclasses.replace(problem.b, global_run=1))
    scaled = [problem, by_row] if platform in dispatch.GPU_PLATFORMS else [by_row]
    return list(dict.fromkeys([*scaled, *map(unfused, scaled)]))


def serve(
    problem: Matmul,
    inputs: Arrays,
    platform: str,
    kernel: str | None,
    exact: bool = False,
    k_axes: tuple[str, ...] = (),
) -> jax.Array:
    """The output of `problem`.

    Args:
        exact: whether a float32 `a` keeps all its bits on a GPU.
        k_axes: the mesh axes that K is cut along. The caller sums over them.
    """
    if is_empty(problem):
        shape = without_epilogue(problem).outputs[0].shape
        return apply_epilogue(problem, jnp.zeros(shape, jnp.float32), inputs)
    is_float32 = problem.a.dtype == "float32" and problem.quantize_a is None
    if exact and is_float32 and platform in dispatch.GPU_PLATFORMS and kernel != "reference":
        return _in_three_terms(problem, inputs, platform, kernel)
    quantize = functools.partial(
        dispatch.run,
        platform=platform,
        reference=quantize_reference.reference,
        kernel=kernel if kernel == "reference" else None,
    )
    request = problem.quantize_a
    if k_axes and request and has_global_scale(request.format) and request.global_scale is None:
        # A row's scale comes from the whole row, of which this shard has a part.
        scale = quantize_reference.global_scale(inputs["a"], request.format, 2, k_axes)
        inputs = with_quantized_a(problem, {**inputs, "a_global": scale}, quantize)
        problem = unfused(problem)

    choice = choose(problem, platform, dispatch.target_of(platform), kernel)
    if problem.quantize_a is not None and choice.problem.quantize_a is None:
        inputs = with_quantized_a(problem, inputs, quantize)
    inputs = dict(inputs)
    if problem.b.global_run != choice.problem.b.global_run:
        inputs["b_global"] = inputs["b_global"].repeat(problem.b.global_run, 1)
    for name, rows in ("a", problem.m), ("b", problem.n):
        operand = getattr(problem, name)
        if operand.layout != getattr(choice.problem, name).layout:
            if choice.kernel is not None:
                warn_of_conversion(operand.layout, "no kernel reads it on this GPU")
            inputs[name], inputs[f"{name}_scales"] = tiles.to_plain(
                inputs[name],
                inputs[f"{name}_scales"],
                operand.dtype,
                operand.layout,
                rows,
                problem.k,
            )
    out = dispatch.launch(
        choice, {b.name: inputs[b.name] for b in choice.problem.inputs}, reference
    )
    left = problem.epilogue.split(choice.problem.epilogue.steps)[1]
    return apply_epilogue(dataclasses.replace(problem, epilogue=left), out["out"], inputs)


def without_epilogue(problem: Matmul) -> Matmul:
    return dataclasses.replace(problem, epilogue=Epilogue(), out_dtype="float32")


def _in_three_terms(
    problem: Matmul, inputs: Arrays, platform: str, kernel: str | None
) -> jax.Array:
    """Multiplies a float32 `a` exactly, by splitting each row into three bfloat16 rows."""
    rest, terms = inputs["a"], []
    for _ in range(3):
        bits = lax.bitcast_convert_type(rest, jnp.uint32) & jnp.uint32(0xFFFF0000)
        term = jnp.where(jnp.isnan(rest), rest, lax.bitcast_convert_type(bits, jnp.float32))
        terms.append(term.astype(jnp.bfloat16))
        rest = jnp.where(jnp.isfinite(rest), rest - term, 0)
    taller = {**inputs, "a": lax.collapse(jnp.stack(terms, 2), 1, 3)}
    if problem.grouped:
        taller["group_sizes"] = 3 * jnp.clip(inputs["group_sizes"], 0, problem.m)
    a = dataclasses.replace(problem.a, dtype="bfloat16")
    tall = dataclasses.replace(without_epilogue(problem), m=3 * problem.m, a=a)
    out = serve(tall, taller, platform, kernel)
    return apply_epilogue(problem, out.reshape(-1, problem.m, 3, problem.n).sum(2), inputs)


def optional_kernel(
    problem: Matmul | Mlp | Dgrad, target: Target | None, kernel: str | None
) -> dispatch.Choice | None:
    """The GPU kernel for the whole of a problem that can also be computed in steps, or None.

    It is normal that no kernel supports the problem, so that gives no warning. A kernel that
    supports it but cannot be used does.
    """
    if target is None or not _has_concrete_sizes(problem):
        return None
    if isinstance(problem, Matmul):
        return _fusing_kernel(problem, target, kernel)
    if not select.rank([problem], target, kernel):
        return None
    choice = dispatch.choose([[problem]], target.platform, target, kernel)
    if choice.kernel is None:
        fallback.warn(f"jax_fp4 is running a {type(problem).__name__} in steps: {choice.reason}")
        return None
    return choice


def _has_concrete_sizes(problem: Matmul | Mlp | Dgrad) -> bool:
    sizes = (n for buffer in problem.inputs + problem.outputs for n in buffer.shape)
    return all(isinstance(n, int) and n > 0 for n in sizes)


def _fusing_kernel(problem: Matmul, target: Target, name: str | None) -> dispatch.Choice | None:
    """A kernel that fuses all of `problem`, from the family that is fastest without fusion."""
    epilogue = Epilogue(problem.epilogue.bias)
    bare = dataclasses.replace(problem, prologue=None, parts=(), epilogue=epilogue)
    usual = measure.rank(_forms(bare, target.platform), target, name)
    for kernel, share, reason in select.rank([problem], target, name) if usual else ():
        if kernel.family != usual[0].kernel.family or share != problem:
            continue
        if select.why_slow(kernel, problem, target):
            return None
        try:
            choice = dispatch.choose([[problem]], target.platform, target, kernel.name)
        except ValueError as error:  # Its compiler is missing, or it failed its first-use check.
            fallback.warn(f"jax_fp4 is not fusing steps into {kernel.name}: {error}")
            return None
        return dataclasses.replace(choice, reason=reason)
    return None


def if_any_kernel(
    problem: Matmul | Mlp | Dgrad,
    inputs: Mapping[str, Any],
    platform: str,
    kernel: str | None = None,
) -> dict[str, jax.Array] | None:
    """The outputs by name, from `optional_kernel` or the CPU's dgrad. None if neither serves."""
    choice = optional_kernel(problem, dispatch.target_of(platform), kernel)
    is_cpu_dgrad = platform == "cpu" and kernel in (None, "cpu") and isinstance(problem, Dgrad)
    if is_cpu_dgrad and _has_concrete_sizes(problem) and cpu.why_not(problem) is None:
        choice = dispatch.choose([[problem]], platform, None, kernel)
    if choice is None:
        return None
    given = {b.name: inputs[b.name].reshape(b.shape) for b in problem.inputs}
    return dispatch.launch(choice, given, reference)


def warn_of_conversion(layout: str, why: str) -> None:
    fallback.warn(
        f"jax_fp4 is converting an operand from the {layout!r} layout on every call, because "
        f"{why}. Use jax_fp4.prepare for this device, or keep the plain layout."
    )


def all_reduce(partial: jax.Array, mesh_axes: tuple[str, ...]) -> jax.Array:
    return lax.psum(partial, mesh_axes) if mesh_axes else partial
