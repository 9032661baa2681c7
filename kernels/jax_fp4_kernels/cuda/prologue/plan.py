"""Plans prologue.cu, which computes, quantises and converts the activations in one launch."""

from dataclasses import replace
from typing import NamedTuple

from jax_fp4_kernels.core import staging
from jax_fp4_kernels.core.expression import Expression, Input, Node
from jax_fp4_kernels.core.format import FORMATS
from jax_fp4_kernels.core.plan import NULL, Launch, Pointer, Scratch, i32
from jax_fp4_kernels.core.problem import ITEMSIZE, Matmul, Operand, ceil_div, round_up
from jax_fp4_kernels.core.staging import Staged
from jax_fp4_kernels.core.target import Feature, Target
from jax_fp4_kernels.cuda.common import printer
from jax_fp4_kernels.cuda.common.compiler import compile_kernel
from jax_fp4_kernels.cuda.common.variant import variant

_MOST_THREADS = 1024
_MOST_ROTATION = 32
_MOST_THREAD_BYTES = 128  # Of inputs, if the row leaves a choice.
# Of an SM's 256 KiB of registers, a row's inputs or its float32 values may take this much.
_MOST_ROW_BYTES = 128 << 10


class _Division(NamedTuple):
    """THREADS, CHUNKS, CTA_ROWS and SLICES of config.cuh."""

    threads: int
    chunks: int
    cta_rows: int = 1
    slices: int = 1


def expression_of(p: Matmul) -> Expression:
    """The problem's prologue, or else one that copies the buffer `a`."""
    return p.prologue or Expression((Node("input"),), (Input("matrix", p.a.dtype),))


def _element_bytes(p: Matmul) -> int:
    """The bytes of all the inputs for one element."""
    return sum(ITEMSIZE[x.dtype] for x in expression_of(p).inputs if x.varies_by_column)


def why_not(p: Matmul) -> str | None:
    """Why this kernel cannot compute a row of the dense activations."""
    most = _MOST_ROW_BYTES // max(_element_bytes(p), 4)
    if p.k % 8 or p.k > most:
        return f"fuses this prologue only if K is a multiple of 8 up to {most}, got {p.k}"
    if p.rotation and _MOST_ROTATION % p.rotation:
        return f"fuses only rotations whose size divides {_MOST_ROTATION}, got {p.rotation}"
    return None


def quantizes(p: Matmul) -> bool:
    """Whether this kernel can be the product's quantiser. If not, the usual one follows it."""
    request = p.quantize_a
    if request is None or request.rule == "mse":
        return False
    if request.format == "fp8":
        return True
    is_whole = p.k % FORMATS[request.format].block_size == 0
    return is_whole and request.global_scale in (None, "tensor")


def _is_narrowed(operand: Operand) -> bool:
    """Whether the operand is MXFP4 that is stored as E5M2, for the FP8 tensor cores."""
    return operand.dtype == "mxfp4" and operand.layout == "interleaved"


def narrowed(p: Matmul, scratch: Scratch) -> Staged:
    """Takes the scratch memory for the rows and the factors of `NarrowedRow` in e5m2.cuh."""
    rows, k = p.a_matrices * p.m, round_up(p.k, 128)
    data, factors = scratch.take(rows * k), scratch.take(rows * (ceil_div(p.k, 32) + 1))
    return Staged(Operand("mxfp4", "interleaved", p.a.batched), k, data, factors)


def _copies(p: Matmul, target: Target) -> int:
    """COPIES of config.cuh. With few rows, each choice works on its own, for the least latency."""
    v = variant(p)
    return v.top_k if v.routing == "gathered" and p.m > 2 * target.sm_count else 1


def _division(p: Matmul, target: Target, result: Staged) -> _Division:
    """With few rows, one chunk for each thread gives the least latency, and idle SMs take slices.

    With many, small CTAs let several rows share an SM, so that one loads while another is summed.
    Short rows share a CTA, because an SM cannot start CTAs as fast as it would finish them.
    A rotation needs too many registers if a thread has more than four chunks.
    """
    rows = p.a_matrices * p.m // _copies(p, target)
    row_chunks, has_sums = result.k // 8, bool(expression_of(p).sums)
    if rows <= 2 * target.sm_count:
        slices = 1
        if not (has_sums or p.saved):
            slices = max(min(target.sm_count // rows, row_chunks // 128), 1)
        if result.operand.global_scale != "row" and not _is_narrowed(result.operand):
            row_chunks = ceil_div(row_chunks, slices)
        chunks = ceil_div(row_chunks, _MOST_THREADS)
        # A thread rotates two chunks in the same time as one. With two chunks each, half as many
        # warps are needed. That is faster if they still divide evenly among an SM's four warp
        # schedulers.
        if p.rotation and ceil_div(row_chunks, 4 * 32) % 2 == 0:
            chunks = round_up(chunks, 2)
        return _Division(round_up(ceil_div(row_chunks, chunks), 32), chunks, slices=slices)
    most = _MOST_THREAD_BYTES // (8 * (_element_bytes(p) if has_sums else ITEMSIZE[p.a.dtype]))
    if row_chunks <= 32 * most and not p.rotation:
        return _Division(32, ceil_div(row_chunks, 32), cta_rows=4)
    wanted = ceil_div(row_chunks, 128 if row_chunks <= 512 else 256)
    chunks = max(ceil_div(row_chunks, _MOST_THREADS), min(wanted, 4 if p.rotation else most, most))
    return _Division(round_up(ceil_div(row_chunks, chunks), 32), chunks)


def _macros(p: Matmul, target: Target, result: Staged, reordered: bool) -> dict[str, object]:
    """The parameters that config.cuh lists."""
    v, (threads, chunks, cta_rows, slices) = variant(p), _division(p, target, result)
    quantizer = p.quantize_a if quantizes(p) else None
    return {
        "THREADS": threads,
        "CTA_ROWS": cta_rows,
        "SLICES": slices,
        "CHUNKS": chunks,
        "TOP_K": v.top_k if v.routing in ("gathered", "repeated") else 1,
        "COPIES": _copies(p, target),
        "SORTED": v.routing == "gathered",
        "ROTATION": p.rotation,
        "A_DTYPE": p.a.dtype,
        "QUANTIZER": quantizer.format if quantizer else "none",
        "RULE": f"Rule::{quantizer.rule if quantizer and quantizer.rule else 'nearest'}",
        "ROW_SCALE": result.operand.global_scale == "row",
        "OUT_DTYPE": result.operand.dtype,
        "A_TERMS": result.terms,
        "REORDERED": reordered,
    }


def _result(p: Matmul, scratch: Scratch, dtype: str, reordered: bool) -> Staged:
    """Takes the scratch memory for the activations in `dtype`."""
    if dtype == "mxfp4" and reordered:
        return narrowed(p, scratch)
    k = round_up(p.k, 128 if reordered else 8)
    operand = replace(p.a, dtype=dtype)
    if quantizes(p):
        layout = "interleaved" if reordered and dtype == "fp8" else "plain"
        operand = replace(staging.quantized_operand(p, layout), dtype=dtype)
    terms = staging.terms(p.a_values, dtype) if dtype == "bfloat16" else 1
    at = {"a_scales": NULL, "a_global": NULL}
    for buffer in operand.buffers("a", p.batch, p.m, k):
        at[buffer.name] = scratch.take(terms * buffer.nbytes)
    if operand.global_scale == "tensor":
        at["a_global"] = Pointer("a_global")
    return Staged(operand, k, at["a"], at["a_scales"], at["a_global"], terms=terms)


def stage(
    p: Matmul, target: Target, scratch: Scratch, dtype: str, reordered: bool = False
) -> Staged:
    """The activations in `dtype`, with a row for each row of the product.

    They are quantised if the kernel `quantizes` them. `reordered` rows are permuted if they are
    16-bit, interleaved if they are FP8, and `narrowed` if they are MXFP4.
    """
    result = _result(p, scratch, dtype, reordered)
    rows, division = p.a_matrices * p.m, _division(p, target, result)
    inputs = [Pointer(buffer.name) for buffer in p.prologue_inputs] or [Pointer("a")]
    matrix = inputs.pop() if p.rotation else NULL
    sorted_rows = Pointer("sorted_rows") if variant(p).routing == "gathered" else NULL
    written = result.data, result.scales, result.global_scale
    saved = [Pointer(buffer.name) for buffer in p.saved]
    generated = printer.header(prologue=expression_of(p))
    macros = _macros(p, target, result, reordered)
    launch = Launch(
        compile_kernel("cuda/prologue/prologue.cu", target, macros, generated),
        "cuda_prologue",
        (ceil_div(rows // _copies(p, target), division.cta_rows), division.slices, 1),
        division.threads * division.cta_rows,
        (*written, sorted_rows, matrix, i32(rows), i32(p.k), *inputs, *saved),
        dependent=target.has(Feature.PDL),
    )
    return replace(result, steps=(launch,))
