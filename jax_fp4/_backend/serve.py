"""Computes a `Matmul` on one device, in whichever of its forms the best kernel takes."""

import dataclasses
import functools

import jax
import jax.numpy as jnp

from jax_fp4._arrays import tiles
from jax_fp4._backend import dispatch, fallback
from jax_fp4._reference import epilogue
from jax_fp4._reference import quantize as quantize_reference
from jax_fp4._reference.matmul import Arrays, reference, unfused, with_quantized_a
from jax_fp4_kernels.core.problem import BLOCK, Matmul, Quantization
from jax_fp4_kernels.core.target import Target

SIZE_LIMIT = 2**31  # Kernels take sizes as 32-bit integers, and only offsets as wider ones.


def check_sizes(caller: str, what: str, shape: tuple[int, ...]) -> None:
    if any(isinstance(size, int) and size >= SIZE_LIMIT for size in shape):
        raise ValueError(
            f"{caller}: every size must be below 2^31, but {what} is {shape}. "
            "Split the product along that axis."
        )


def is_empty(problem: Matmul) -> bool:
    return 0 in (problem.batch, problem.m, problem.n, problem.k)


def k_pieces(quantize: Quantization, k: int) -> dict[str, int]:
    """Into how many pieces K can be cut without cutting a block that is yet to be made."""
    block = BLOCK.get(quantize.format, 1)
    return {"k": k // block if k % block == 0 else 1}


def choose(
    problem: Matmul, platform: str, target: Target | None, kernel: str | None
) -> dispatch.Choice:
    """What computes `problem`. The choice's own problem may be unfused, or in the plain layout."""
    check_sizes("matmul", "(batch, M, N, K)", (problem.batch, problem.m, problem.n, problem.k))
    plain = dataclasses.replace(
        problem,
        a=dataclasses.replace(problem.a, layout="plain"),
        b=dataclasses.replace(problem.b, layout="plain"),
    )
    tiers = [list(dict.fromkeys([p, unfused(p)])) for p in dict.fromkeys([problem, plain])]
    return dispatch.choose(tiers, platform, target, kernel)


def serve(
    problem: Matmul, inputs: Arrays, platform: str, kernel: str | None, k_axes: tuple[str, ...] = ()
) -> jax.Array:
    """The output of a problem that is not empty.

    Args:
        k_axes: the mesh axes that K is cut along. The caller sums over them.
    """
    quantize = functools.partial(
        dispatch.run,
        platform=platform,
        reference=quantize_reference.reference,
        kernel=kernel if kernel == "reference" else None,
    )
    request = problem.quantize_a
    if k_axes and request and request.format != "mxfp4" and request.global_scale is None:
        # A row's scale comes from the whole row, of which this shard has a part.
        scale = quantize_reference.global_scale(inputs["a"], request.format, 2, k_axes)
        inputs = with_quantized_a(problem, {**inputs, "a_global": scale}, quantize)
        problem = unfused(problem)

    choice = choose(problem, platform, dispatch.target_of(platform), kernel)
    if problem.quantize_a is not None and choice.problem.quantize_a is None:
        inputs = with_quantized_a(problem, inputs, quantize)
    inputs = dict(inputs)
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
    return epilogue.apply(dataclasses.replace(problem, epilogue=left), out["out"], inputs)


def warn_of_conversion(layout: str, why: str) -> None:
    fallback.warn(
        f"jax_fp4 is converting an operand from the {layout!r} layout on every call, because "
        f"{why}. Use jax_fp4.prepare for this device, or keep the plain layout."
    )


def finish(
    partial: jax.Array, mesh_axes: tuple[str, ...], bias: jax.Array | None, dtype: str
) -> jax.Array:
    """Sums float32 partial results over the mesh, then adds the bias, then rounds."""
    total = jax.lax.psum(partial, mesh_axes) if mesh_axes else partial
    return (total if bias is None else total + bias.astype(jnp.float32)).astype(dtype)
