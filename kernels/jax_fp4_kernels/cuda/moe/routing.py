"""Plans route.cu and combine.cu, which run before and after an expert layer's products."""

from jax_fp4_kernels.core.plan import Launch, Pointer, i32
from jax_fp4_kernels.core.problem import Mlp, Routing, ceil_div, round_up
from jax_fp4_kernels.core.target import Feature, Target
from jax_fp4_kernels.cuda.common.compiler import compile_kernel

_COUNTERS = 18432  # The histograms' entries that fit in 72 KiB of shared memory.
_MOST_CTAS = 32
MOST_EXPERTS = _COUNTERS // 3 - 1
MOST_CHOICES = 32


def route(
    m: int,
    routing: Routing,
    target: Target,
    sizes: Pointer,
    source_rows: Pointer,
    sorted_rows: Pointer,
) -> Launch:
    """Sorts the choices of `m` tokens by expert. route.cu describes the three results."""
    count, buckets = m * routing.choices, routing.experts + 1
    warps = min(max(ceil_div(count, 32), 4), 32, _COUNTERS // buckets - 2)
    per_warp = round_up(ceil_div(count, warps * _MOST_CTAS), 32)
    macros = {"EXPERTS": f"{routing.experts}u", "TOP_K": routing.choices}
    return Launch(
        compile_kernel("cuda/moe/route.cu", target, macros),
        "cuda_route",
        (ceil_div(count, warps * per_warp), 1, 1),
        32 * warps,
        (Pointer("experts"), sizes, source_rows, sorted_rows, i32(count), i32(per_warp)),
        4 * (warps + 2) * buckets,
        dependent=target.has(Feature.PDL),
    )


def combine(
    p: Mlp, routing: Routing, target: Target, results: Pointer, sorted_rows: Pointer
) -> Launch:
    """Adds up, for every token, its rows of `results` times the router's weights."""
    vector_size = 1 if p.down.n % 4 else 4
    row_vectors = p.down.n // vector_size
    row_ctas = ceil_div(row_vectors, 256)
    macros = {
        "VECTOR_SIZE": vector_size,
        "TOP_K": routing.choices,
        "ROUTER_DTYPE": routing.dtype,
        "OUT_DTYPE": p.down.out_dtype,
    }
    return Launch(
        compile_kernel("cuda/moe/combine.cu", target, macros),
        "cuda_combine",
        (p.tokens * row_ctas, 1, 1),
        round_up(ceil_div(row_vectors, row_ctas), 32),
        (results, sorted_rows, Pointer("weights"), Pointer("out"), i32(row_vectors), i32(row_ctas)),
        dependent=target.has(Feature.PDL),
    )
