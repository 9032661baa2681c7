"""The launches that bring the activations into a form that a CUDA matmul kernel reads.

The forms are:

- "dense": bfloat16 or float16 rows, padded to a multiple of 8. If the product gathers its rows,
  the kernel does that itself.
- "packed": like "dense", except that FP4 in the plain layout stays as it is, provided that its
  rows are multiples of 16 bytes.
- "ordered": like "dense", but gathered already.
- "permuted": like "ordered", in the order of `permuted_index` in product.cuh, and padded to a
  multiple of `PERMUTED_RUN`.
"""

from dataclasses import replace

from jax_fp4_kernels.core import staging
from jax_fp4_kernels.core.format import FORMATS
from jax_fp4_kernels.core.plan import NULL, Launch, Pointer, Scratch, Step, i32, i64
from jax_fp4_kernels.core.problem import Matmul, ceil_div, round_up
from jax_fp4_kernels.core.staging import Staged
from jax_fp4_kernels.core.target import Feature, Target
from jax_fp4_kernels.cuda.common.compiler import compile_kernel
from jax_fp4_kernels.cuda.common.variant import variant
from jax_fp4_kernels.cuda.prologue import plan as prologue
from jax_fp4_kernels.cuda.quantize.dequantize import dequantize_steps
from jax_fp4_kernels.cuda.quantize.quantize import quantize_steps

PERMUTED_RUN = 128  # Elements of K are permuted within runs of this length.
EXPERT_IDS = Pointer("experts")
_MOST_ROWS_SORTED_BY_DISPATCH = 512  # With more, route.cu is faster.


def _mma_dtype(p: Matmul) -> str:
    """The type in which the 16-bit tensor cores multiply."""
    return "float16" if p.a_values == "float16" else "bfloat16"


def terms(p: Matmul) -> int:
    """How many 16-bit matrices add up to the activations: two for float32, and otherwise one."""
    return staging.terms(p.a_values, _mma_dtype(p))


def rows(p: Matmul) -> int:
    """The rows of all the matrices of activations together."""
    return p.a_matrices * p.m


def term_bytes(p: Matmul, a: Staged) -> int:
    """The bytes from one term of the activations to the next."""
    return 2 * rows(p) * a.k


def why_not(p: Matmul) -> str | None:
    """Why the activations cannot be staged."""
    return prologue.why_not(p) if _must_run_prologue(p) else None


def _must_run_prologue(p: Matmul) -> bool:
    """Only prologue.cu evaluates a prologue, and only it finds a token's row for a quantiser."""
    reads_tokens = variant(p).routing in ("gathered", "repeated")
    return p.prologue is not None or (reads_tokens and p.quantize_a is not None)


def prologue_quantizes(p: Matmul) -> bool:
    """Whether prologue.cu quantises the activations, which saves the launches that convert them."""
    return prologue.quantizes(p) and prologue.why_not(p) is None


def _prologue_does_all(p: Matmul) -> bool:
    """Whether prologue.cu alone stages the activations."""
    return prologue_quantizes(p) if p.quantize_a else _must_run_prologue(p)


def conversions(p: Matmul, form: str) -> tuple[str, ...]:
    """Which of "prologue", "dequantize" and "widen" run beside a quantiser to reach `form`.

    For an expert layer's tokens, dispatch.cu takes the place of widen.cu.
    """
    dtype, v = p.a_values, variant(p)
    if _prologue_does_all(p):  # If it quantises, it counts as the quantiser.
        return () if p.quantize_a else ("prologue",)
    if dtype not in FORMATS:
        is_ready = dtype == _mma_dtype(p) and p.k % 8 == 0
        is_copied = form == "permuted" or (form == "ordered" and v.routing == "gathered")
        return () if v.permuted_a or (is_ready and not is_copied) else ("widen",)
    first = ("prologue",) if _must_run_prologue(p) else ()
    is_aligned = p.a.layout == "plain" and round_up(p.k, FORMATS[dtype].block_size) % 32 == 0
    if form == "packed" and is_aligned:
        return first
    return (*first, "dequantize", "widen") if form == "permuted" else (*first, "dequantize")


def quantized(p: Matmul, layout: str, target: Target, scratch: Scratch) -> Staged:
    """The activations, quantised into `layout` if the problem has `quantize_a`."""
    # Plain FP4 goes to the usual quantiser, because prologue.cu cannot write every layout of it.
    is_wanted = p.a_values == "fp8" or _must_run_prologue(p)
    if is_wanted and prologue_quantizes(p) and target.has(Feature.MMA_SYNC):
        return prologue.stage(p, target, scratch, p.a_values, reordered=layout == "interleaved")
    dense = prologue.stage(p, target, scratch, p.a.dtype) if _must_run_prologue(p) else None
    return staging.quantized(
        p, layout, scratch, lambda q, at: quantize_steps(q, target, at, scratch), dense
    )


def stage(p: Matmul, target: Target, scratch: Scratch, form: str) -> Staged:
    """The activations, quantised if the problem asks for that, and converted to `form`."""
    needed, permuted = conversions(p, form), form == "permuted"
    if _prologue_does_all(p):
        return prologue.stage(p, target, scratch, _mma_dtype(p), reordered=permuted)
    a = quantized(p, "plain", target, scratch)
    if variant(p).permuted_a:
        return replace(a, k=round_up(a.k, PERMUTED_RUN))
    if "dequantize" in needed:
        a = staging.dequantized(
            a, p, scratch, lambda q, at: dequantize_steps(q, target, at, scratch)
        )
    if "widen" in needed:
        launch = _dispatch if variant(p).routing == "gathered" and not a.steps else _widen
        a = staging.widened(
            a,
            p,
            scratch,
            _mma_dtype(p),
            PERMUTED_RUN if permuted else 8,
            lambda source, result: launch(p, target, source, result, permuted),
        )
    return a


def _widen(p: Matmul, target: Target, source: Staged, result: Staged, permuted: bool) -> Launch:
    macros = {
        "IN_DTYPE": source.operand.dtype,
        "OUT_DTYPE": result.operand.dtype,
        "A_TERMS": result.terms,
        "PERMUTED": permuted,
    }
    return Launch(
        compile_kernel("cuda/common/widen.cu", target, macros),
        "cuda_widen",
        (ceil_div(rows(p) * result.k // 8, 256), 1, 1),
        256,
        (source.data, result.data, i64(rows(p)), i32(source.k)),
        dependent=target.has(Feature.PDL),
    )


def _dispatch(p: Matmul, target: Target, source: Staged, result: Staged, permuted: bool) -> Launch:
    top_k = variant(p).top_k
    sorts = p.m <= _MOST_ROWS_SORTED_BY_DISPATCH
    macros = {
        "A_DTYPE": result.operand.dtype,
        "PERMUTED": permuted,
        "TOP_K": top_k,
        "LANE_IDS": round_up(p.m, 128) // 32 if sorts else 0,
    }
    routing = EXPERT_IDS if sorts else NULL, Pointer("group_sizes"), Pointer("sorted_rows")
    return Launch(
        compile_kernel("cuda/common/dispatch.cu", target, macros),
        "cuda_dispatch",
        (ceil_div(p.m // top_k * ceil_div(result.k, 256), 8), 1, 1),
        256,
        (source.data, *routing, result.data, *map(i32, (p.m // top_k, p.k, p.batch))),
        dependent=target.has(Feature.PDL),
    )


def sorts_choices(step: Step) -> bool:
    """Whether this launch sorts an expert layer's choices, and so writes the group sizes."""
    return (
        isinstance(step, Launch) and step.symbol == "cuda_dispatch" and EXPERT_IDS in step.arguments
    )
