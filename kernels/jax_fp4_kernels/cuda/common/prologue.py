"""Plans prologue.cu, which computes, quantises and converts the activations in one launch."""

from dataclasses import replace

from jax_fp4_kernels.core import staging
from jax_fp4_kernels.core.expression import Expression, Input, Node
from jax_fp4_kernels.core.plan import NULL, Launch, Pointer, Scratch, i32
from jax_fp4_kernels.core.problem import ITEMSIZE, Matmul, ceil_div, round_up
from jax_fp4_kernels.core.staging import Staged
from jax_fp4_kernels.core.target import Feature, Target
from jax_fp4_kernels.cuda.common import printer
from jax_fp4_kernels.cuda.common.compiler import compile_kernel
from jax_fp4_kernels.cuda.common.variant import variant

_MOST_THREADS = 1024
_FEW_THREADS = 128
_MOST_THREAD_BYTES = 128  # Of inputs, if the row leaves a choice.
# Of an SM's 256 KiB of registers, a row's inputs or its float32 values may take this much.
_MOST_ROW_BYTES = 128 << 10


def expression_of(p: Matmul) -> Expression:
    """The problem's prologue, or else one that copies the buffer `a`."""
    return p.prologue or Expression((Node("input"),), (Input("matrix", p.a.dtype),))


def _element_bytes(p: Matmul) -> int:
    """The bytes of all the inputs for one element."""
    return sum(ITEMSIZE[x.dtype] for x in expression_of(p).inputs if x.varies_by_column)


def why_not(p: Matmul) -> str | None:
    """Why this kernel cannot hold a row of the dense activations."""
    most = _MOST_ROW_BYTES // max(_element_bytes(p), 4)
    if p.k % 8 or p.k > most:
        return f"fuses this prologue only if K is a multiple of 8 up to {most}, got {p.k}"
    return None


def _chunks_for_many_rows(p: Matmul) -> int:
    """Small CTAs let several rows share an SM, so that one loads while another is summed."""
    return min(ceil_div(p.k // 8, _FEW_THREADS), _MOST_THREAD_BYTES // (8 * _element_bytes(p)))


def stage(
    p: Matmul, target: Target, scratch: Scratch, dtype: str, reordered: bool = False
) -> Staged:
    """The activations in `dtype`, with a row for each row of the product.

    They are quantised if the problem asks for "fp8". `reordered` rows are permuted if they are
    16-bit, and interleaved if they are FP8.
    """
    quantized, v = p.a_values == "fp8", variant(p)
    rows, k = p.a_matrices * p.m, round_up(p.k, 128 if reordered else 8)
    terms = 1 if quantized or dtype == p.a.dtype else staging.terms(p.a.dtype, dtype)
    out = scratch.take(terms * rows * k * ITEMSIZE.get(dtype, 1))
    row_scales = scratch.take(4 * rows) if quantized else NULL
    chunks = max(
        ceil_div(k // 8, _MOST_THREADS),
        1 if rows <= 2 * target.sm_count else _chunks_for_many_rows(p),
    )
    threads = round_up(ceil_div(k // 8, chunks), 32)
    macros = {
        "THREADS": threads,
        "CHUNKS": chunks,
        "A_DTYPE": p.a.dtype,
        "QUANTIZED": quantized,
        "OUT_DTYPE": dtype,
        "A_TERMS": terms,
        "REORDERED": reordered,
        "GATHERED": v.routing == "gathered",
        "REPEATS": v.top_k if v.routing == "repeated" else 1,
    }
    generated = printer.header(prologue=expression_of(p))
    inputs = [Pointer(buffer.name) for buffer in p.prologue_inputs] or [Pointer("a")]
    source_rows = Pointer("routes") if v.routing == "gathered" else NULL
    launch = Launch(
        compile_kernel("cuda/common/prologue.cu", target, macros, generated),
        "cuda_prologue",
        (rows, 1, 1),
        threads,
        (out, row_scales, source_rows, i32(p.k), *inputs, *(Pointer(b.name) for b in p.saved)),
        dependent=target.has(Feature.PDL),
    )
    layout = "interleaved" if reordered and dtype == "fp8" else "plain"
    operand = replace(p.a, dtype=dtype, layout=layout, global_scale="row" if quantized else None)
    return Staged(operand, k, out, NULL, row_scales, (launch,), terms)
