"""A whole MLP or expert layer in plain XLA, which a kernel for `Mlp` must equal."""

import dataclasses

import jax

from jax_fp4._reference import matmul, routing
from jax_fp4._reference.matmul import Arrays
from jax_fp4_kernels.core.problem import Mlp


def reference(problem: Mlp, inputs: Arrays) -> dict[str, jax.Array]:
    up, down = (
        {key.removeprefix(prefix): x for key, x in inputs.items() if key.startswith(prefix)}
        for prefix in ("up_", "down_")
    )
    route = None
    if problem.routing is not None:
        route = routing.route(inputs["experts"], problem.routing.experts)
        up |= {"a": routing.dispatch(up["a"][0], route)[None], "group_sizes": route.group_sizes}
    if problem.down.grouped:
        down["group_sizes"] = up["group_sizes"]
    first = matmul.reference(problem.up, up)
    down["a"] = matmul.rounded(first["out"], problem.down.a.dtype)
    out = matmul.reference(dataclasses.replace(problem.down, out_dtype="float32"), down)["out"][0]
    if route is not None:
        out = routing.combine(out, inputs["weights"], route)
    return first | {"out": out.astype(problem.down.out_dtype)}
