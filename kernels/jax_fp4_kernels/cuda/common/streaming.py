"""Plans gemv.cu and decode.cu, the kernels for one token and for a few."""

from dataclasses import dataclass

from jax_fp4_kernels.core.plan import Launch, LaunchPlan, Scratch, i64
from jax_fp4_kernels.core.problem import Matmul, ceil_div
from jax_fp4_kernels.core.target import Feature, Target
from jax_fp4_kernels.cuda.common import activations, arguments
from jax_fp4_kernels.cuda.common.compiler import compile_kernel
from jax_fp4_kernels.cuda.common.role import role

_MOST_BLOCKS = 16  # on an SM of sm_86


@dataclass(frozen=True)
class Config:
    """How a problem is divided among blocks.

    Attributes:
        tokens: per block: 1 for gemv.cu, and 8 or 16 for decode.cu.
        row_tiles: tiles of 16 rows per block; 1 for gemv.cu.
        warps: how many share a block's K.
    """

    tokens: int
    row_tiles: int
    warps: int

    @property
    def rows(self) -> int:
        return 16 * self.row_tiles


def resident(p: Matmul, target: Target, c: Config) -> int:
    """The blocks that an SM has registers for."""
    warps = 16 if c.tokens > 1 else 28 if target.has(Feature.CVT_E2M1) else 32
    roomy = activations.terms(p) == 2 or c.tokens == 16
    return min(max(warps // (2 if roomy else 1) // c.warps, 1), _MOST_BLOCKS)


def plan(name: str, p: Matmul, target: Target, c: Config) -> LaunchPlan:
    scratch = Scratch()
    a = activations.stage(p, target, scratch, "packed")
    w_stride, w_scales_stride = arguments.matrix_bytes(p)
    w_global_batch, w_global_row = p.b.global_strides(p.n)
    macros = arguments.product_macros(p, a, c.tokens, "packed") | {
        "NAME": name,
        "ROW_TILES": c.row_tiles,
        "WARPS": c.warps,
        "RESIDENT": resident(p, target, c),
        "W_ROWS": p.n,
        "W_BLOCKS": arguments.blocks(p),
        "W_STRIDE": w_stride,
        "W_SCALES_STRIDE": w_scales_stride,
        "W_GLOBAL_BATCH": w_global_batch,
        "W_GLOBAL_ROW": w_global_row,
        "W_BATCHED": p.b.batched,
        "X_BATCHED": a.operand.batched,
        "X_K": a.k,
    }
    if c.tokens == 1:
        tokens = p.m // role(p).choices if role(p).rows == "combined" else p.m
        source, grid = "gemv/gemv", (ceil_div(p.n, c.rows), tokens, 1 if p.grouped else p.batch)
    else:
        source, grid = "small_m/small_m", (arguments.tiles(p, c.rows, c.tokens), 1, 1)
    term_bytes = 2 * activations.rows(p) * a.k
    given = (a.data, *arguments.product_arguments(p, a, c.tokens), i64(term_bytes))
    binary = compile_kernel(f"cuda/{source}.cu", target, macros)
    launch = Launch(binary, name, grid, 32 * c.warps, given, dependent=target.has(Feature.PDL))
    return LaunchPlan((*a.steps, launch), scratch.nbytes)
