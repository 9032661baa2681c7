"""The steps that bring operand `a` into a form that a Hopper matmul kernel reads.

The forms are:

- "ordered": bfloat16 rows, padded to a multiple of 8.
- "packed": the same, but plain FP4 stays as it is if its rows are whole runs of 16 bytes.
- "permuted": bfloat16 in the order of mainloop_permuted.cuh, padded to a multiple of 128.
- "fp8": interleaved E4M3 from `quantize_a="fp8"`, or E5M2 from MXFP4.
"""

from dataclasses import replace

from jax_fp4_kernels.convert import staged
from jax_fp4_kernels.convert.staged import Staged
from jax_fp4_kernels.core.nvrtc import compile_cuda
from jax_fp4_kernels.core.plan import Launch, Pointer, Scratch, i32, i64
from jax_fp4_kernels.core.problem import BLOCK, Matmul, ceil_div, round_up
from jax_fp4_kernels.core.target import Target


def value_dtype(p: Matmul) -> str:
    """The type of the values of `a` that enter the product."""
    return p.a.dtype if p.quantize_a is None else p.quantize_a.format


def terms(p: Matmul) -> int:
    """How many bfloat16 stacks, one after another, add up to the values."""
    return 2 if value_dtype(p) in ("float16", "float32") else 1


def matrices(p: Matmul) -> int:
    return p.batch if p.a.batched else 1


def rows(p: Matmul) -> int:
    return matrices(p) * p.m


def has_fp8_form(p: Matmul) -> bool:
    if p.quantize_a is not None:
        return p.quantize_a.format in ("fp8", "mxfp4")
    return p.a.dtype == "mxfp4" and p.a.layout == "plain"


def conversions(p: Matmul, form: str) -> tuple[str, ...]:
    """What leads to `form` once `a` is quantised: "dequantize", "widen" or "narrow", in order."""
    dtype = value_dtype(p)
    if form == "fp8":
        return ("narrow",) if dtype == "mxfp4" else ()
    if dtype not in BLOCK:
        return ("widen",) if form == "permuted" or dtype != "bfloat16" or p.k % 8 else ()
    if form == "packed" and p.a.layout == "plain" and round_up(p.k, BLOCK[dtype]) % 32 == 0:
        return ()
    return ("dequantize", "widen") if form == "permuted" else ("dequantize",)


def stage(
    p: Matmul, target: Target, scratch: Scratch, form: str, head_start: bool = False
) -> Staged:
    """Quantises `a` if asked to, and converts it to `form`.

    Args:
        head_start: let widen.cu fetch the start of every row of plain weights into L2.
    """
    interleaved = form == value_dtype(p) == "fp8"
    a = staged.activations(p, "interleaved" if interleaved else "plain", target, scratch)
    needed = conversions(p, form)
    if "dequantize" in needed:
        a = staged.dequantized(a, p, target, scratch)
    if "widen" in needed:
        a = _widen(a, p, target, scratch, form, head_start)
    return _narrow(a, p, target, scratch) if "narrow" in needed else a


def _widen(
    a: Staged, p: Matmul, target: Target, scratch: Scratch, form: str, head_start: bool
) -> Staged:
    k = round_up(a.k, 128 if form == "permuted" else 8)
    out = scratch.take(2 * terms(p) * rows(p) * k)
    macros = {"SOURCE": a.operand.dtype, "TERMS": terms(p), "PERMUTED": form == "permuted"}
    codes, scales, *_ = p.b.buffers("b", p.batch, p.n, p.k)
    weights = (p.n if head_start else 0, codes.shape[-1], scales.shape[-1])
    launch = Launch(
        compile_cuda("sm90/widen.cu", target, macros),
        "hopper_widen",
        (ceil_div(rows(p) * k // 8, 256), 1, 1),
        256,
        (
            a.data,
            out,
            i64(rows(p)),
            i32(a.k),
            Pointer("b"),
            Pointer("b_scales"),
            *map(i32, weights),
        ),
        dependent=True,
    )
    dense = replace(a.operand, dtype="bfloat16")
    return replace(a, operand=dense, k=k, data=out, steps=(*a.steps, launch))


def _narrow(a: Staged, p: Matmul, target: Target, scratch: Scratch) -> Staged:
    k, blocks = round_up(a.k, 128), a.k // 32
    out, factors = scratch.take(rows(p) * k), scratch.take(rows(p) * (blocks + 1))
    launch = Launch(
        compile_cuda("sm90/narrow.cu", target, {}),
        "hopper_narrow",
        (rows(p), 1, 1),
        min(round_up(blocks, 32), 256),
        (a.data, a.scales, out, factors, i32(blocks)),
        dependent=True,
    )
    return replace(a, k=k, data=out, scales=factors, steps=(*a.steps, launch))
