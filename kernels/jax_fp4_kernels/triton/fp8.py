"""Plans for `triton_fp8_gemm`, which multiplies many rows on the FP8 tensor cores.

It is for weights that may be rounded to E4M3's precision. One launch writes them to scratch as FP8,
with a power of two for each column, and `triton_gemm` multiplies those by the FP8 activations.
"""

import math
from dataclasses import replace

from jax_fp4_kernels.core.kernel import Kernel
from jax_fp4_kernels.core.plan import Launch, LaunchPlan, Pointer, Scratch
from jax_fp4_kernels.core.problem import Matmul, Operand
from jax_fp4_kernels.core.target import Feature, Target
from jax_fp4_kernels.triton import estimate, matmul, product, tiles
from jax_fp4_kernels.triton.arguments import block_count, global_scale
from jax_fp4_kernels.triton.compiler import Size, Typed, Value, launch

_MIN_ROWS = 128  # For each matrix. With fewer, the pass over the weights costs more than it saves.
_MAX_SCRATCH = 1 << 30
_BLOCK_K = 2048


def _why_not_wanted(p: Matmul, target: Target) -> str | None:
    if not (p.round_b_to_fp8 and p.quantize_a and p.quantize_a.format == "fp8"):
        return 'needs quantize_a="fp8" and quantize_b="fp8"'
    if not target.features & (Feature.CVT_E4M3 | Feature.FP8_MMA):
        return f"needs FP8 tensor cores, which {target.name} lacks"
    return None


def why_not(p: Matmul, target: Target) -> str | None:
    if refusal := _why_not_wanted(p, target):
        return refusal
    if p.k % 16:
        return f"needs K to be a multiple of 16, got K={p.k}"
    if _matrices(p) * p.n * p.k > _MAX_SCRATCH:
        return "would need more than 1 GiB of scratch for the weights"
    return product.why_not(p, target)


def is_default(p: Matmul, target: Target) -> bool:
    """Hopper's kernels round in their main loop, and the block-scaled instruction needs no copy."""
    has_better = target.has(Feature.WGMMA) or tiles.is_native(p, target)
    return not has_better and p.m > _MIN_ROWS * (p.batch if p.grouped else 1)


def _matrices(p: Matmul) -> int:
    return p.batch if p.b.batched else 1


def _rounded(p: Matmul) -> Matmul:
    return replace(p, b=Operand("fp8", "plain", p.b.batched, "row"))


def configs(p: Matmul, target: Target) -> list[tiles.Config]:
    return tiles.configs(p if _why_not_wanted(p, target) else _rounded(p), target)


def cost(p: Matmul, target: Target, config: tiles.Config) -> float:
    if _why_not_wanted(p, target):  # So that no warning recommends it.
        return math.inf
    moved = 1.56 * _matrices(p) * p.n * p.k
    return tiles.cost(_rounded(p), target, config) + estimate.pass_clocks(moved, target)


def plan(p: Matmul, target: Target, config: tiles.Config) -> LaunchPlan:
    scratch, places, steps = Scratch(), {}, []
    for part, n in p.part_columns.items():
        name, rows = f"b{part}", _matrices(p) * n
        places[name], places[f"{name}_global"] = scratch.take(rows * p.k), scratch.take(4 * rows)
        steps.append(_round(p, target, name, n, places[name], places[f"{name}_global"]))
    inner = matmul.plan(_rounded(p), target, config)
    places["scratch"] = scratch.take(inner.scratch_bytes)
    return LaunchPlan((*steps, *inner.moved(places).steps), scratch.nbytes)


def _round(p: Matmul, target: Target, name: str, n: int, out: Pointer, factors: Pointer) -> Launch:
    arguments: dict[str, Value] = {
        "out": Typed(out, "uint8"),
        "factors": Typed(factors, "float32"),
        "data": Typed(Pointer(name), "uint8"),
        "scales": Typed(Pointer(f"{name}_scales"), "uint8"),
        "global_scale": global_scale(p.b, name, n),
        "rows": n,
        "k": Size(p.k, 16),
        "blocks": block_count(p.k, p.b.dtype),
    }
    constants = {
        "SCALE_BLOCK": p.b.format.block_size,
        "LAYOUT": p.b.layout,
        "FNUZ": target.has(Feature.FP8_FNUZ),
        "BLOCK_K": _BLOCK_K,
    }
    return launch("quantize.round_to_fp8", target, _matrices(p) * n, arguments, constants)


FP8_GEMM = Kernel(
    name="triton_fp8_gemm",
    family="triton",
    solves=Matmul,
    why_not=why_not,
    configs=configs,
    plan=plan,
    fuses=product.FUSES,
    cost=cost,
    is_default=is_default,
)
