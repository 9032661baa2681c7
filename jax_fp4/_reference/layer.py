"""A whole gated layer in plain XLA: what a kernel for `GatedMlp` must equal."""

import jax

from jax_fp4._reference import matmul, routing
from jax_fp4._reference.matmul import Arrays
from jax_fp4_kernels.core.problem import Epilogue, GatedMlp, Matmul, Operand


def reference(problem: GatedMlp, inputs: Arrays) -> dict[str, jax.Array]:
    p, x, route = problem, inputs["x"], None
    if p.routing is not None:
        route = routing.route(inputs["experts"], p.routing.experts)
        x = routing.dispatch(x, route)
    count = 1 if p.routing is None else p.routing.experts
    for name, b, n, epilogue, dtype in (
        ("gate_up", p.gate_up, 2 * p.f, Epilogue(p.gate_up_bias, p.activation), p.dtype),
        ("down", p.down, p.d, Epilogue(p.down_bias), "float32"),
    ):
        sizes = count, x.shape[0], n, x.shape[1]
        step = Matmul(*sizes, Operand(p.dtype), b, dtype, epilogue, grouped=route is not None)
        own = {"b" + key.removeprefix(name): inputs[key] for key in inputs if key.startswith(name)}
        if epilogue.bias is not None:
            own["bias"] = own.pop("b_bias")
        if route is not None:
            own["group_sizes"] = route.group_sizes
        x = matmul.reference(step, {**own, "a": x[None]})["out"][0]
    out = x if route is None else routing.combine(x, inputs["weights"], route)
    return {"out": out.astype(p.out_dtype)}
