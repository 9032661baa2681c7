"""The steps that bring operand `a` into a form that a matmul kernel reads.

The forms are:

- "rows": bfloat16 or float16 rows, padded to a multiple of 8. The kernel can gather them.
- "ordered": the same, and gathered already.
- "packed": like "rows", but plain FP4 stays as it is if its rows are whole runs of 16 bytes.
- "permuted": like "ordered", in the order of `permuted_place` and padded to a multiple of 128.
"""

from dataclasses import replace

from jax_fp4_kernels.core.format import FORMATS
from jax_fp4_kernels.core.plan import NULL, Launch, Pointer, Scratch, i32, i64
from jax_fp4_kernels.core.problem import Matmul, ceil_div, round_up
from jax_fp4_kernels.core.target import Feature, Target
from jax_fp4_kernels.cuda.common import staged
from jax_fp4_kernels.cuda.common.compiler import compile_kernel
from jax_fp4_kernels.cuda.common.role import role
from jax_fp4_kernels.cuda.common.staged import Staged

PERMUTED_RUN = 128


def _multiplied_dtype(p: Matmul) -> str:
    return "float16" if p.a_values == "float16" else "bfloat16"


def terms(p: Matmul) -> int:
    """How many 16-bit stacks, one after another, add up to the values."""
    return 2 if p.a_values == "float32" else 1


def rows(p: Matmul) -> int:
    return p.a_matrices * p.m


def conversions(p: Matmul, form: str) -> tuple[str, ...]:
    """What leads to `form` once `a` is quantised: "dequantize" or "widen", in order."""
    dtype, joined = p.a_values, role(p)
    if dtype not in FORMATS:
        is_ready = dtype == _multiplied_dtype(p) and p.k % 8 == 0
        is_copied = form == "permuted" or (form == "ordered" and joined.rows == "gathered")
        return () if joined.permuted_in or (is_ready and not is_copied) else ("widen",)
    whole_runs = p.a.layout == "plain" and round_up(p.k, FORMATS[dtype].block_size) % 32 == 0
    if form == "packed" and whole_runs:
        return ()
    return ("dequantize", "widen") if form == "permuted" else ("dequantize",)


def stage(p: Matmul, target: Target, scratch: Scratch, form: str) -> Staged:
    """Quantises `a` if asked to, and converts it to `form`."""
    a = staged.activations(p, "plain", target, scratch)
    if role(p).permuted_in:
        return replace(a, k=round_up(a.k, PERMUTED_RUN))
    needed = conversions(p, form)
    if "dequantize" in needed:
        a = staged.dequantized(a, p, target, scratch)
    return _widen(a, p, target, scratch, form) if "widen" in needed else a


def _widen(a: Staged, p: Matmul, target: Target, scratch: Scratch, form: str) -> Staged:
    k = round_up(a.k, PERMUTED_RUN if form == "permuted" else 8)
    out = scratch.take(2 * terms(p) * rows(p) * k)
    gathered = role(p).rows == "gathered"
    macros = {
        "SOURCE": a.operand.dtype,
        "RESULT": _multiplied_dtype(p),
        "TERMS": terms(p),
        "PERMUTED": form == "permuted",
        "GATHERED": gathered,
    }
    launch = Launch(
        compile_kernel("cuda/common/widen.cu", target, macros),
        "cuda_widen",
        (ceil_div(rows(p) * k // 8, 256), 1, 1),
        256,
        (a.data, Pointer("routes") if gathered else NULL, out, i64(rows(p)), i32(a.k)),
        dependent=target.has(Feature.PDL),
    )
    dense = replace(a.operand, dtype=_multiplied_dtype(p))
    return replace(a, operand=dense, k=k, data=out, steps=(*a.steps, launch))
