"""Plans for `triton_layer`: an expert layer whose two products are both FP4 times FP4.

Each token is quantised once, and only its codes are gathered for its experts. The first product
quantises its own result for the second. A separate quantiser runs between them only for the rule
"mse", and for NVFP4's default of a global scale for each row, which depends on the whole row.
"""

from dataclasses import dataclass, replace

from jax_fp4_kernels.core import staging
from jax_fp4_kernels.core.kernel import Kernel
from jax_fp4_kernels.core.plan import Launch, LaunchPlan, Pointer, Scratch, Step
from jax_fp4_kernels.core.problem import Matmul, Mlp, Routing, ceil_div
from jax_fp4_kernels.core.target import Target
from jax_fp4_kernels.triton import matmul, product, tiles
from jax_fp4_kernels.triton.arguments import CARRY
from jax_fp4_kernels.triton.compiler import Size, Typed, Value, launch

_BLOCK = 1024
_MAX_CHOICES = 32  # The experts of one token. The loop over them is unrolled.


@dataclass(frozen=True)
class Config:
    """The tiling of each product."""

    up: tiles.Config
    down: tiles.Config


def why_not(p: Mlp, target: Target) -> str | None:
    if p.routing is None or p.routing.choices > _MAX_CHOICES:
        return f"needs a layer of experts, with at most {_MAX_CHOICES} for each token"
    for q in p.up, p.down:
        if q.quantize_a is None or q.a_values != q.b.dtype or not tiles.is_native(q, target):
            return "needs both products to be FP4 times FP4, on a GPU with an instruction for that"
        if q.quantize_a.global_scale not in (None, "tensor"):
            return "cannot sort the global scales of the activations by expert"
    return product.why_not(p.up, target) or product.why_not(p.down, target)


def _quantized(p: Matmul) -> Matmul:
    """The same product, given activations that are already quantised."""
    return replace(p, a=staging.quantized_operand(p, "plain"), quantize_a=None)


def _quantizes_inside(p: Mlp) -> bool:
    """Whether the first product's epilogue can quantise for the second."""
    request = p.down.quantize_a
    assert request is not None
    is_local = staging.quantized_operand(p.down, "plain").global_scale != "row"
    has_one_rounding = p.up.out_dtype == p.down.a.dtype
    return is_local and has_one_rounding and request.rule in (*CARRY, "nearest")


def _products(p: Mlp) -> tuple[Matmul, Matmul]:
    down = _quantized(p.down) if _quantizes_inside(p) else p.down
    return _quantized(p.up), replace(down, out_dtype="float32")


def configs(p: Mlp, target: Target) -> list[Config]:
    """Both products with their best tile, and then each in turn with its second best."""
    ups, downs = (tiles.configs(q, target)[:2] for q in _products(p))
    others = [Config(up, downs[0]) for up in ups[1:]] + [Config(ups[0], x) for x in downs[1:]]
    return [Config(ups[0], downs[0]), *others]


def plan(p: Mlp, target: Target, config: Config) -> LaunchPlan:
    assert p.routing is not None
    scratch, (up, down) = Scratch(), _products(p)
    sizes = scratch.take(4 * p.routing.experts)
    tokens, sorted_rows = scratch.take(4 * up.m), scratch.take(4 * up.m)
    first, second = (
        {b.name: Pointer(f"{name}_{b.name}") for b in q.inputs} | {"group_sizes": sizes}
        for name, q in (("up", p.up), ("down", p.down))
    )
    steps: list[Step] = [_route(up.m, p.routing, target, sizes, tokens, sorted_rows)]

    a = product.quantized(replace(p.up, m=p.tokens), "plain", target, scratch)
    steps += LaunchPlan(a.steps).moved(first).steps
    sources = {"a": a.data, "a_scales": a.scales, "a_global": a.global_scale}
    arrays: list[Value] = []
    for buffer in up.a.buffers("a", 1, up.m, up.k):
        if buffer.name != "a_global" or up.a.global_scale == "row":
            first[buffer.name] = scratch.take(buffer.nbytes)
            pointers = (Typed(x[buffer.name], buffer.dtype) for x in (first, sources))
            width = 1 if buffer.name == "a_global" else buffer.shape[-1]
            arrays.append((*pointers, Size(width, 16)))
    arguments: dict[str, Value] = {"arrays": tuple(arrays), "tokens": Typed(tokens, "int32")}
    steps.append(launch("routing.gather", target, up.m, arguments, {"BLOCK": _BLOCK}))

    for buffer in down.a.buffers("a", 1, down.m, down.k)[:2]:
        second[buffer.name] = scratch.take(buffer.nbytes)
    first |= {"out" + name[1:]: second[name] for name in second if name.split("_")[0] == "a"}
    second["out"] = scratch.take(down.outputs[0].nbytes)
    request = p.down.quantize_a if _quantizes_inside(p) else None
    plans = matmul.plan(up, target, config.up, request), matmul.plan(down, target, config.down)
    shared = scratch.take(max(each.scratch_bytes for each in plans))
    for each, places in zip(plans, (first, second), strict=True):
        steps += each.moved(places | {"scratch": shared}).steps
    steps.append(_combine(p, p.routing, target, second["out"], sorted_rows))
    return LaunchPlan(tuple(steps), scratch.nbytes)


def _route(
    count: int, routing: Routing, target: Target, sizes: Pointer, tokens: Pointer, rows: Pointer
) -> Launch:
    arguments: dict[str, Value] = {
        "sizes": Typed(sizes, "int32"),
        "tokens": Typed(tokens, "int32"),
        "sorted_rows": Typed(rows, "int32"),
        "experts": Typed(Pointer("experts"), "int32"),
        "count": Size(count, 4),
        "groups": routing.experts,
        "choices": routing.choices,
    }
    return launch("routing.route", target, routing.experts + 1, arguments, {"BLOCK": 2 * _BLOCK})


def _combine(p: Mlp, routing: Routing, target: Target, results: Pointer, rows: Pointer) -> Launch:
    arguments: dict[str, Value] = {
        "out": Typed(Pointer("out"), p.down.out_dtype),
        "results": Typed(results, "float32"),
        "sorted_rows": Typed(rows, "int32"),
        "weights": Typed(Pointer("weights"), routing.dtype),
        "n": Size(p.down.n, 8),
    }
    programs = p.tokens * ceil_div(p.down.n, _BLOCK)
    constants = {"CHOICES": routing.choices, "BLOCK": _BLOCK}
    return launch("routing.combine", target, programs, arguments, constants)


LAYER = Kernel("triton_layer", "triton", Mlp, why_not, configs, plan)
