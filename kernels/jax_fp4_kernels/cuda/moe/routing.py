"""Plans route.cu and combine.cu, which stand before and behind an expert layer's products."""

from jax_fp4_kernels.core.plan import Launch, Pointer, i32
from jax_fp4_kernels.core.problem import GatedMlp, Routing, ceil_div, round_up
from jax_fp4_kernels.core.target import Feature, Target
from jax_fp4_kernels.cuda.common.compiler import compile_kernel

_COUNTERS = 18432  # 72 KiB
_MOST_BLOCKS = 32
MOST_EXPERTS = _COUNTERS // 3 - 1
MOST_CHOICES = 32


def route(
    m: int, routing: Routing, target: Target, sizes: Pointer, sources: Pointer, places: Pointer
) -> Launch:
    count, buckets = m * routing.choices, routing.experts + 1
    warps = min(max(ceil_div(count, 32), 4), 32, _COUNTERS // buckets - 2)
    each = round_up(ceil_div(count, warps * _MOST_BLOCKS), 32)
    macros = {"EXPERTS": f"{routing.experts}u", "CHOICES": routing.choices}
    return Launch(
        compile_kernel("cuda/moe/route.cu", target, macros),
        "cuda_route",
        (ceil_div(count, warps * each), 1, 1),
        32 * warps,
        (Pointer("experts"), sizes, sources, places, i32(count), i32(each)),
        4 * (warps + 2) * buckets,
        dependent=target.has(Feature.PDL),
    )


def combine(
    p: GatedMlp, routing: Routing, target: Target, results: Pointer, places: Pointer
) -> Launch:
    width = 1 if p.d % 4 else 4
    across = p.d // width
    blocks_across = ceil_div(across, 256)
    macros = {
        "WIDTH": width,
        "CHOICES": routing.choices,
        "ROUTE_DTYPE": routing.dtype,
        "OUT_DTYPE": p.out_dtype,
    }
    return Launch(
        compile_kernel("cuda/moe/combine.cu", target, macros),
        "cuda_combine",
        (p.m * blocks_across, 1, 1),
        round_up(ceil_div(across, blocks_across), 32),
        (results, places, Pointer("weights"), Pointer("out"), i32(across), i32(blocks_across)),
        dependent=target.has(Feature.PDL),
    )
