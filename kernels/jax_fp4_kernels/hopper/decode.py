"""Plans decode.cu, the kernel for a few tokens."""

from dataclasses import dataclass

from jax_fp4_kernels.hopper import activations, product
from jax_fp4_kernels.nvrtc import compile_cuda
from jax_fp4_kernels.plan import Launch, Plan, Pointer, Scratch, i32, i64
from jax_fp4_kernels.problem import BLOCK, Matmul, ceil_div, round_up
from jax_fp4_kernels.target import Target


@dataclass(frozen=True)
class Config:
    """How decode.cu divides a problem.

    Attributes:
        tokens: per block, 8 or 16.
        row_tiles: tiles of 16 rows per block.
        warps: how many share a block's K.
    """

    tokens: int
    row_tiles: int
    warps: int

    @property
    def rows(self) -> int:
        return 16 * self.row_tiles


def resident(p: Matmul, c: Config) -> int:
    """The blocks that a multiprocessor has registers for, with two steps of operands in each."""
    operands = 20 * c.row_tiles + 4 * c.tokens * activations.terms(p)
    return (16 if operands <= 72 else 8) // c.warps


def _reads_fp4(p: Matmul) -> bool:
    """Whether the kernel decodes `a` itself, which needs whole 16-byte runs of plain codes."""
    dtype = activations.value_dtype(p)
    return dtype in BLOCK and p.a.layout == "plain" and round_up(p.k, BLOCK[dtype]) % 32 == 0


def plan(p: Matmul, target: Target, config: Config) -> Plan:
    scratch = Scratch()
    a = activations.stage(p, target, scratch, as_stored=_reads_fp4(p))
    w_k = product.blocks(p) * BLOCK[p.b.dtype]
    macros = product.product_macros(p, a, config.tokens) | {
        "ROW_TILES": config.row_tiles,
        "WARPS": config.warps,
        "RESIDENT": resident(p, config),
        "RAGGED": w_k % 128 != 0 or a.k != w_k,
        "ODD_BLOCKS": w_k % 32 != 0,
    }
    term_bytes = 2 * (p.batch if p.a.batched else 1) * p.m * a.k
    arguments = (
        *(
            a.data,
            a.scales,
            Pointer("b"),
            i64(product.matrix_bytes(p)[0]),
            i64(term_bytes),
            i32(a.k),
        ),
        *product.product_arguments(p, a, config.tokens),
    )
    launch = Launch(
        compile_cuda("hopper/decode.cu", target, macros),
        "hopper_decode",
        (ceil_div(p.n, config.rows) * product.token_tiles(p, config.tokens), 1, 1),
        32 * config.warps,
        arguments,
        dependent=True,
    )
    return Plan((*a.steps, launch), scratch.nbytes)
