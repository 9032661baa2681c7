"""The products that the cost model is fitted on, and the configurations timed for each."""

import dataclasses
import random
from typing import Any, NamedTuple

from jax_fp4_kernels.core.estimate import Estimate
from jax_fp4_kernels.core.plan import LaunchPlan
from jax_fp4_kernels.core.problem import Dgrad, Matmul, Operand, Quantization, ceil_div
from jax_fp4_kernels.core.target import Feature, Target
from jax_fp4_kernels.cuda import ampere, hopper
from jax_fp4_kernels.cuda.common.planner import Planner

_ROWS = (1, 2, 4, 8, 16, 24, 32, 48, 64, 80, 96, 128, 144, 200, 256, 320, 384, 512, 1024, 3000)
# Format, experts, N and K.
_EXPERTS = (
    ("mxfp4", 32, 5760, 2880),
    ("mxfp4", 32, 1440, 2880),
    ("nvfp4", 128, 1536, 2048),
    ("nvfp4", 128, 2048, 768),
    ("nvfp4", 8, 4096, 7168),
)


class Case(NamedTuple):
    """A product to time. For a backward pass, the type of the activations is "cotangent"."""

    format: str
    activations: str
    experts: int
    m: int
    n: int
    k: int

    @property
    def problem(self) -> Matmul | Dgrad:
        grouped, fp8 = self.experts > 1, self.activations == "fp8"
        b = Operand(self.format, "plain", grouped, "matrix" if self.format == "nvfp4" else None)
        if self.activations == "cotangent":
            return Dgrad(self.experts, self.m, self.n, self.k, "bfloat16", b, "bfloat16", grouped)
        a = Operand("bfloat16" if fp8 else self.activations)
        options = {"quantize_a": Quantization("fp8") if fp8 else None, "grouped": grouped}
        options["round_b_to_fp8"] = fp8
        return Matmul(self.experts, self.m, self.n, self.k, a, b, a.dtype, **options)

    @property
    def rough_microseconds(self) -> float:
        return self.n * self.k * max(2e-7 * min(self.experts, self.m), 3e-9 * self.m)


def cases() -> list[Case]:
    """The products to time. Their shapes are random, so that the fit does not favour `bench`."""
    rng, found = random.Random(0), []
    for i in range(22):
        n, k = 128 * round(2 ** rng.uniform(3, 8)), 512 * round(2 ** rng.uniform(1.2, 5.5))
        k = min(k, 512 * (2**19 // n))
        if i < 18:
            found += [
                Case("nvfp4", "bfloat16", 1, m, n, k) for m in _ROWS if m <= 512 or i % 3 == 0
            ]
        else:
            found += [Case("mxfp4", "fp8", 1, m, n, k) for m in (16, 32, 64, 128, 160, 384, 1024)]
            found += [Case("nvfp4", "float32", 1, 128, n, k)]
    for n, k in (2560, 512), (5120, 512), (3328, 1024), (3584, 1536), (1280, 7680):
        found += [Case("nvfp4", "bfloat16", 1, m, n, k) for m in (1, 4, 16, 32, 64, 128, 256)]
    for n, k in (7680, 6880), (11008, 4384), (2304, 3680), (13824, 5632):  # Most are unaligned.
        rows = (8, 16, 32, 48, 64, 96, 128, 200, 256, 512)
        found += [Case("mxfp4", "bfloat16", 1, m, n, k) for m in rows]
    for n, k in (7680, 7680), (4352, 9728), (8448, 3072), (2560, 768), (13312, 5120):
        found += [Case("mxfp4", "fp8", 1, m, n, k) for m in (8, 16, 32, 64, 96, 200, 512)]
    for n, k in (11008, 3584), (3584, 11008), (2304, 5632), (6656, 1536):
        found += [Case("nvfp4", "cotangent", 1, m, n, k) for m in (16, 32, 64, 96, 160, 256, 768)]
    for _ in range(16):  # Small layers, as tensor parallelism makes them.
        n, k = 128 * round(2 ** rng.uniform(2.6, 6.3)), 512 * round(2 ** rng.uniform(0.5, 4))
        found += [Case("nvfp4", "bfloat16", 1, m, n, k) for m in (*_ROWS[3:-2], 448)]
    for format, experts, n, k in _EXPERTS:
        rows = sorted({4, 16, *(experts * each for each in (1, 2, 4, 16, 32, 64, 128, 256))})
        found += [
            Case(format, "bfloat16", experts, experts * each, n, k) for each in (176, 224, 448)
        ]
        found += [Case(format, "bfloat16", experts, m, n, k) for m in rows]
        found += [Case(format, "cotangent", experts, m, n, k) for m in rows[-5:]]
        found += [Case(format, "fp8", experts, experts * each, n, k) for each in (16, 64, 128, 256)]
    for n, k in (3840, 5632), (5632, 3584), (9472, 7680), (19968, 3072), (4608, 11776):
        rows = (16, 64, 200, 384, 512, 700, 1100, 2048, 3000)
        found += [Case("nvfp4", "fp8", 1, m, n, k) for m in rows]
    return found


class Trial(NamedTuple):
    name: str
    planner: Planner
    problem: Matmul | Dgrad
    target: Target
    config: Any

    @property
    def label(self) -> str:
        return " ".join(map(str, (self.name, *dataclasses.astuple(self.config))))

    def plan(self) -> LaunchPlan:
        return self.planner.plan(self.name, self.problem, self.target, self.config)

    def estimate(self) -> Estimate:
        return self.planner.estimate(self.problem, self.target, self.config)


def every(case: Case, target: Target) -> list[Trial]:
    """Every kernel and configuration for a case. On Hopper, that includes an A100's kernels."""
    families = [("ampere", ampere.PLANNERS, target)]
    if case.activations == "cotangent":
        families = [("hopper", {"dgrad": hopper.dgrad.PLANNER}, target)] * target.has(Feature.WGMMA)
    elif target.has(Feature.WGMMA):
        families = [
            ("hopper", hopper.PLANNERS, target),
            ("ampere", ampere.PLANNERS, target.as_ampere()),
        ]
    return [
        Trial(f"{family}_{name}", planner, case.problem, gpu, config)
        for family, planners, gpu in families
        for name, planner in planners.items()
        if planner.why_not(case.problem, gpu) is None
        for config in planner.configs(case.problem, gpu)
    ]


def worth_timing(case: Case, target: Target) -> list[Trial]:
    """Leaves out the obviously slow trials, by rules that do not depend on the fitted costs."""
    return [trial for trial in every(case, target) if _is_plausible(case, trial)]


def _is_plausible(case: Case, trial: Trial) -> bool:
    p, c = trial.problem, trial.config
    rows, is_ampere = ceil_div(case.m, case.experts), trial.name.startswith("ampere")
    if case.activations not in ("bfloat16", "cotangent"):
        loop = "fp8" if case.activations == "fp8" else "permuted"
        if getattr(c, "mainloop", None) != loop or c.k_splits > (2 if loop == "fp8" else 1):
            return False
    if trial.name.endswith("gemv"):
        return rows <= 2 and c.warps in (2, 4, 8, 16) and not is_ampere
    if trial.name.endswith("decode"):
        return (
            rows <= (32 if p.k < 2048 else 16) and (c.block_m == 16) == (rows > 8) and not is_ampere
        )
    if rows > (384 if is_ampere else 2**31):
        return False
    across = ceil_div(rows, c.block_m)
    tiles = across * ceil_div(p.k if case.activations == "cotangent" else p.n, c.block_n)
    if getattr(c, "k_splits", 1) > 1 and tiles * c.k_splits > 3 * trial.target.sm_count:
        return False
    narrow = across > (2 if c.block_m < 48 else 4 if c.block_m < 128 else rows)
    return not narrow and across * c.block_m <= (2.3 if p.grouped else 1.34) * rows + 15
