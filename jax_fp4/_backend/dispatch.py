"""Chooses the kernel for a problem and emits its call."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax

from jax_fp4._backend import cpu, devices, fallback, first_use, gpu, measure
from jax_fp4._reference.matmul import Arrays
from jax_fp4_kernels import select
from jax_fp4_kernels.core import tuning
from jax_fp4_kernels.core.kernel import CompileError, Kernel, Unavailable
from jax_fp4_kernels.core.plan import LaunchPlan
from jax_fp4_kernels.core.problem import Matmul, Problem, ScaledDot
from jax_fp4_kernels.core.target import Target

Reference = Callable[[Any, Arrays], Arrays]

GPU_PLATFORMS = ("cuda", "rocm")


@dataclass(frozen=True)
class Choice:
    """What computes a problem.

    Attributes:
        family: "reference", "cpu", or the family of `kernel`.
        reason: why, as a sentence.
        kernel, plan: set for a GPU kernel.
        warning: the text of a `FallbackWarning`, if a faster kernel could not be used.
    """

    problem: Any
    family: str
    reason: str
    kernel: Kernel | None = None
    plan: LaunchPlan | None = None
    warning: str | None = None


def check_kernel_name(caller: str, kernel: str | None) -> None:
    """Raises unless `kernel` is None, a family or the name of one kernel."""
    families = ("reference", "cpu", *select.families())
    if kernel is None or kernel in families or any(kernel == k.name for k in select.KERNELS):
        return
    raise ValueError(
        f"{caller}: unknown `kernel` {kernel!r}. Leave it out, or pass one of "
        f"{', '.join(map(repr, families))}."
    )


def target_of(platform: str) -> Target | None:
    return devices.target_for(platform) if platform in GPU_PLATFORMS else None


def run(
    problem: Problem, inputs: Arrays, platform: str, reference: Reference, kernel: str | None = None
) -> dict[str, jax.Array]:
    """Computes `problem` with the best kernel, or `reference`. Call it from a lowering rule."""
    return launch(choose([[problem]], platform, target_of(platform), kernel), inputs, reference)


def launch(choice: Choice, inputs: Arrays, reference: Reference) -> dict[str, jax.Array]:
    if choice.warning is not None:
        # Sizes are left out of the cause, or a model would warn once per layer shape.
        fallback.warn(choice.warning, re.sub(r"\b\d+\b", "", choice.warning))
    if choice.kernel is not None and choice.plan is not None:
        return gpu.launch(choice.plan, choice.problem, inputs, choice.kernel.name)
    if choice.family == "cpu":
        return cpu.run(choice.problem, inputs)
    return dict(reference(choice.problem, inputs))


def choose(
    tiers: Sequence[Sequence[Problem]], platform: str, target: Target | None, kernel: str | None
) -> Choice:
    """Picks a kernel, and with it one of several forms of the same problem.

    Args:
        tiers: the forms. A later tier is tried only if no kernel serves an earlier one; within a
            tier `select.rank` decides. The reference gets the last form.
        kernel: the family or kernel that the caller asked for.
    """
    last = tiers[-1][-1]
    if kernel == "reference":
        return Choice(last, "reference", "it was asked for")
    if platform == "cpu" and kernel in (None, "cpu") and not isinstance(last, Matmul):
        for problem in (p for tier in tiers for p in tier if cpu.why_not(p) is None):
            return Choice(problem, "cpu", "it is the SIMD kernel of the CPU")
    if platform not in GPU_PLATFORMS and (platform != "cpu" or not isinstance(last, Matmul)):
        why = f"plain XLA serves this on {platform}"
        return _unserved(last, kernel, [], why) if kernel else Choice(last, "reference", why)
    if any(not isinstance(n, int) for buffer in last.inputs for n in buffer.shape):
        return _unserved(last, kernel, [], "kernels need concrete sizes, and a size is symbolic")
    if platform in GPU_PLATFORMS:
        if target is None:
            why = f"no {platform} GPU is attached; set JAX_FP4_TARGET to the one to compile for"
            return _unserved(last, kernel, [], why)
        return _choose_on_gpu(tiers, target, kernel)
    for problem in (p for tier in tiers for p in tier if isinstance(p, Matmul)):
        refusal = cpu.why_not(problem)
        if refusal is None and kernel in (None, "cpu"):
            return Choice(problem.fusing(cpu.FUSES), "cpu", "it is the SIMD kernel of the CPU")
        if refusal is None:
            return _unserved(last, kernel, ["cpu"], "it needs a GPU, and this call is for the CPU")
    return _unserved(last, kernel, [], f"cpu: {refusal}")


def _choose_on_gpu(tiers: Sequence[Sequence[Problem]], target: Target, name: str | None) -> Choice:
    failures: dict[str, str] = {}
    attached, (target, _) = target, select.as_named(target, name)
    for tier in tiers:
        for kernel, problem, reason in measure.rank(tier, attached, name):
            try:
                config = tuning.config_for(kernel, problem, target)
                plan = kernel.plan(problem, target, config)
                failure = first_use.failure(kernel, problem, target, config)
            except (Unavailable, CompileError) as error:
                failure = str(error)
            if failure is not None:
                failures[kernel.family] = f"{kernel.name} cannot be used: {failure}"
                continue
            slow = None if name == kernel.name else select.why_slow(kernel, problem, target)
            warning = None
            if failures or slow:
                reason = "; ".join(filter(None, (*failures.values(), slow)))
                warning = f"jax_fp4 is using {kernel.name} on {target.name}, because {reason}"
            return Choice(problem, kernel.family, reason, kernel, plan, warning)

    verdicts = [v for tier in tiers for p in tier for v in select.verdicts(p, target)]
    able = [k.family for k, refusal in verdicts if refusal is None and k.family not in failures]
    refusals = {
        k.name: f"{k.name}: {refusal}"
        for k, refusal in verdicts
        if refusal is not None and name in (None, k.family, k.name)
    }
    last = tiers[-1][-1]
    why = "; ".join((failures or refusals).values()) or "it is not a kernel for this GPU"
    return _unserved(last, name, able, f"on {target.name}, {why}")


def _unserved(problem: Problem, kernel: str | None, able: Sequence[str], why: str) -> Choice:
    """The reference with a warning, or an error if a kernel was asked for."""
    if kernel is not None:
        options = ", ".join(map(repr, dict.fromkeys([*able, "reference"])))
        raise ValueError(
            f"`kernel={kernel!r}` cannot serve this call: {why.rstrip('.')}. "
            f"Kernels that can: {options}."
        )
    if isinstance(problem, ScaledDot):  # XLA's own dense product is fast, so do not warn.
        return Choice(problem, "reference", why)
    step = type(problem).__name__.lower()
    warning = f"jax_fp4 is using plain XLA for {step}, which is much slower: {why}"
    return Choice(problem, "reference", why, warning=warning)
