"""Tries a kernel that has never run on this kind of GPU before the user's program does.

The trial runs in a child process. Its verdict is cached under a key made of the driver's version
and the code that would run: the kernel's binaries, and a BLAS library's version and algorithms. So
new sizes need no new trial, but changed code does.
"""

import contextlib
import hashlib
import os
import re
import threading
from pathlib import Path

from jax_fp4._backend import child, devices, native, ranks
from jax_fp4._backend.child import NOT_TRIED, PASSED
from jax_fp4_kernels.core import cache, nvrtc
from jax_fp4_kernels.core.encoding import encode
from jax_fp4_kernels.core.kernel import Kernel, Unavailable
from jax_fp4_kernels.core.plan import BlasMatmul, Launch, LaunchPlan
from jax_fp4_kernels.core.problem import Problem
from jax_fp4_kernels.core.target import Target

SWITCH = "JAX_FP4_FIRST_USE_CHECK"
TIME_LIMIT = 120.0  # Seconds for each check. Starting JAX and compiling take most of the time.

_FORMAT = "3"
_SIZES = re.compile(r"\b(batch|m|n|k|rows|experts|choices)=\d+|(?<=parts=\()[\d, ]+")
_verdicts: dict[tuple[str, ...], str] = {}
_lock = threading.Lock()


def failure(kernel: Kernel, problem: Problem, target: Target, config: object) -> str | None:
    """Why this configuration of `kernel` must not be used on the attached GPU, or None if it may.

    Raises what `kernel.plan` and `code_of` raise.
    """
    attached = devices.attached_target(target.platform)
    if attached is None or target not in (attached, attached.as_ampere()):
        return None
    key = _key(kernel, problem, target, config)
    if target.name in kernel.ran_on or os.environ.get(SWITCH) == "0":
        return None
    with _lock:
        if key not in _verdicts:
            _verdicts[key] = _verdict(key, kernel, problem, target, config)
    if _verdicts[key] == PASSED:
        return None
    return (
        f"it did not pass its first-use check on this {target.name} ({_verdicts[key]}); "
        f"`python -m jax_fp4 check` prints a report, and {SWITCH}=0 skips the check"
    )


def record_failure(
    kernel: Kernel, problem: Problem, target: Target, config: object, verdict: str
) -> None:
    """Stores a failure that was seen outside a check, as the verdict on that code."""
    key = _key(kernel, problem, target, config)
    cache.write_record("verdict", (*key, _driver(target)), verdict)


def _key(kernel: Kernel, problem: Problem, target: Target, config: object) -> tuple[str, ...]:
    code = code_of(kernel.plan(problem, target, config), problem, target)
    return _FORMAT, kernel.name, repr(target), _SIZES.sub("", repr(problem)), *code


def code_of(plan: LaunchPlan, problem: Problem, target: Target) -> list[str]:
    """Names for the binaries and library algorithms that `plan` runs on the attached GPU.

    Raises:
        Unavailable: if the BLAS library is missing, or has no algorithm without a known fault.
    """
    images = dict.fromkeys(step.binary.image for step in plan.steps if isinstance(step, Launch))
    names = [hashlib.sha256(image).hexdigest() for image in images]
    calls_library = any(isinstance(step, BlasMatmul) for step in plan.steps)
    if not calls_library or (ordinal := child.ordinal(target)) is None:
        return names
    encoded = encode(plan, problem.inputs, problem.outputs).plan
    try:
        chosen = native.module.blas_algorithms(target.platform, ordinal, encoded)
    except RuntimeError as error:
        raise Unavailable(str(error)) from error
    names += (f"{version} {algorithm.hex()}" for version, algorithm in chosen)
    return list(dict.fromkeys(names))


def _verdict(
    key: tuple[str, ...], kernel: Kernel, problem: Problem, target: Target, config: object
) -> str:
    """The verdict. All processes of a job get the same, or they would compile different code."""
    shared, stored = hashlib.sha256(repr(key).encode()).hexdigest(), (*key, _driver(target))
    own = cache.read_record("verdict", stored) or ranks.published(shared)
    if own is None:
        own = check(child.SHARED, kernel, problem, target, config)
        if not own.startswith(NOT_TRIED):  # Such an answer says nothing about the kernel.
            cache.write_record("verdict", stored, own)
    agreed = ranks.agree(shared, own)
    if agreed == PASSED != own and not own.startswith(NOT_TRIED):
        raise RuntimeError(
            f"jax_fp4 kernel {kernel.name} failed its first-use check on this process's GPU "
            f"({own}), but another process of the job has passed it and is using it. Run `python "
            "-m jax_fp4 check` on this machine, or pass another `kernel=` in every process."
        )
    return agreed


def check(by: child.Child, kernel: Kernel, problem: Problem, target: Target, config: object) -> str:
    """`PASSED`, `NOT_TRIED` and why, or what went wrong."""
    request = child.Request("check", kernel.name, problem, target, config, child.ordinal(target))
    return by.ask(request, TIME_LIMIT)


def _driver(target: Target) -> str:
    """A string that identifies the driver's version, for cache keys."""
    device, release = devices.attached_device(target.platform), ""
    with contextlib.suppress(OSError):
        module = "nvidia" if target.platform == "cuda" else "amdgpu"
        release = Path(f"/sys/module/{module}/version").read_text(encoding="utf-8")
    return f"{release} {nvrtc.driver_version()} {device and device.client.platform_version}"
