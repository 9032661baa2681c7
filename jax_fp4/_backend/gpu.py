"""Emits the custom call that runs a plan on a GPU."""

from collections.abc import Mapping
from typing import Protocol

import jax
import jax.numpy as jnp

from jax_fp4._backend import native
from jax_fp4_kernels.core.encoding import encode
from jax_fp4_kernels.core.plan import LaunchPlan
from jax_fp4_kernels.core.problem import Buffer


class Buffers(Protocol):
    """A problem, as far as the launcher knows it."""

    @property
    def inputs(self) -> tuple[Buffer, ...]: ...

    @property
    def outputs(self) -> tuple[Buffer, ...]: ...


def launch(
    plan: LaunchPlan, problem: Buffers, inputs: Mapping[str, jax.Array], name: str
) -> dict[str, jax.Array]:
    """Runs the plan of kernel `name`. The problem's inputs and outputs are keyed by name.

    The call carries the plan and its binaries, so a compiled or exported program needs neither a
    compiler nor the cache.

    Raises:
        ValueError: if the inputs are not the problem's, or the plan reaches outside a buffer.
    """
    wanted = {b.name: (b.shape, jnp.dtype(b.dtype)) for b in problem.inputs}
    given = {key: (value.shape, value.dtype) for key, value in inputs.items()}
    if given != wanted:
        raise ValueError(f"jax_fp4 kernel {name}: `inputs` must be {wanted}, got {given}.")
    try:
        encoded = encode(plan, problem.inputs, problem.outputs)
        # The launcher checks again, but a program lowered here may be compiled on another machine.
        native.module.check_plan(encoded.plan)
        for image in encoded.images:
            native.module.check_image(image)
    except ValueError as error:
        raise ValueError(f"jax_fp4 kernel {name}: {error}") from None

    shapes = [jax.ShapeDtypeStruct(b.shape, jnp.dtype(b.dtype)) for b in encoded.results]
    # MLIR keeps one copy of equal attributes, so each binary is an attribute of its own.
    binaries = {f"binary{i}": image for i, image in enumerate(encoded.images)}
    with jax.named_scope(name):
        results = jax.ffi.ffi_call(native.GPU_LAUNCH, shapes)(
            *(inputs[key] for key in wanted), kernel=name, plan=encoded.plan, **binaries
        )
    return {buffer.name: results[i] for i, buffer in enumerate(problem.outputs)}
