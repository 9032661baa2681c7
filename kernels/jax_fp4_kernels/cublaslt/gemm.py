"""cublaslt_nvfp4_gemm: NVFP4 times NVFP4 on Blackwell's tensor cores, by cuBLASLt.

cuBLASLt reads only blocked scales. The activation quantiser writes them, `prepare` stores them, and
one launch swizzles those of either operand that arrive plain.
"""

from dataclasses import replace

from jax_fp4_kernels.convert import Swizzle, quantize_steps, swizzle_steps
from jax_fp4_kernels.core.kernel import Kernel
from jax_fp4_kernels.core.plan import NULL, Plan, Pointer, Scratch, Step
from jax_fp4_kernels.core.problem import Matmul, Operand, Quantize, ceil_div
from jax_fp4_kernels.core.target import Feature, Target
from jax_fp4_kernels.cublaslt.steps import Stored, needs_finish, product_steps

_MAX_BATCH = 64  # Each entry is a call of its own.
_MAX_SUMS_BYTES = 192 << 20


def _activations(p: Matmul) -> Operand:
    """Operand `a` as it enters the product."""
    if p.quantize_a is None:
        return p.a
    return Operand(p.quantize_a.format, "blocked", p.a.batched, p.quantize_a.global_scale or "row")


def why_not(p: Matmul, target: Target) -> str | None:
    a, blocks = _activations(p), ceil_div(p.k, 16)
    if target.platform != "cuda" or not target.has(Feature.SCALED_MMA):
        return f"needs Blackwell, got {target.name}"
    if a.dtype != "nvfp4" or p.b.dtype != "nvfp4":
        return f"needs two NVFP4 operands, got {a.dtype} and {p.b.dtype}"
    if p.grouped:
        return "has no grouped product"
    if not {p.a.layout, p.b.layout} <= {"plain", "blocked"}:
        return f"reads the plain and blocked layouts, got {p.a.layout} and {p.b.layout}"
    if p.n % 16 or blocks % 2:
        return f"needs N % 16 == 0 and an even number of blocks along K, got N={p.n}, K={p.k}"
    if blocks % 4 and "blocked" in (p.a.layout, p.b.layout):
        return f"would multiply by the padding of blocked scales, which may be NaN, at K={p.k}"
    if p.batch > _MAX_BATCH or max(p.m, p.n, p.k) > 2**30:
        return (
            f"needs a batch up to {_MAX_BATCH} and sizes up to 2^30, got {p.batch, p.m, p.n, p.k}"
        )
    sums_bytes = 4 * p.batch * p.m * p.n
    if needs_finish(p, a) and p.out_dtype != "float32" and sums_bytes > _MAX_SUMS_BYTES:
        return f"would need {sums_bytes >> 20} MiB of scratch to apply a bias or scales by row"
    return None


def plan(p: Matmul, target: Target, config: None) -> Plan:
    scratch = Scratch()
    given = {buffer.name: Pointer(buffer.name) for buffer in p.inputs}
    a = Stored(p.a, given["a"], given.get("a_scales", NULL), given.get("a_global", NULL))
    b = Stored(p.b, given["b"], given["b_scales"], given.get("b_global", NULL))
    steps: tuple[Step, ...] = ()
    if p.quantize_a is not None:
        a, steps = _quantize(p, p.quantize_a.rule, a, target, scratch)

    swizzles = []

    def blocked(x: Stored, rows: int) -> Stored:
        if x.operand.layout == "blocked":
            return x
        operand = replace(x.operand, layout="blocked")
        scales = operand.buffers("", p.batch, rows, p.k)[1]
        swizzles.append(Swizzle(x.scales, scratch.take(scales.nbytes), scales.shape[0], rows))
        return replace(x, operand=operand, scales=swizzles[-1].blocked)

    a, b = blocked(a, p.m), blocked(b, p.n)
    if swizzles:
        steps += swizzle_steps(target, ceil_div(p.k, 16), *swizzles)
    steps += product_steps(p, target, a, b, scratch)
    return Plan(steps, scratch.nbytes)


def _quantize(
    p: Matmul, rule: str | None, a: Stored, target: Target, scratch: Scratch
) -> tuple[Stored, tuple[Step, ...]]:
    q, matrices = _activations(p), p.batch if p.a.batched else 1
    given = a.global_scale != NULL
    problem = Quantize(matrices, p.m, p.k, p.a.dtype, replace(q, batched=True), rule, given)
    at = {"x": a.data, "q_global": a.global_scale}
    at |= {buffer.name: scratch.take(buffer.nbytes) for buffer in problem.outputs}
    steps = quantize_steps(problem, target, at, scratch)
    return Stored(q, at["q"], at["q_scales"], at["q_global"]), steps


GEMM = Kernel(
    "cublaslt_nvfp4_gemm",
    "cublaslt",
    Matmul,
    why_not,
    lambda *_: (None,),
    plan,
    fuses=frozenset({"bias"}),
)
