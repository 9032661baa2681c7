"""Tries a kernel that has never run on this kind of GPU before the user's program does.

A bad address or a hang would take the process with it, so the trial runs in a child. Its verdict
is cached by the driver and by the code that would run: the kernel's binaries, and the version and
algorithms of a BLAS library. So new sizes need no new trial, and changed code gets one.
"""

import contextlib
import dataclasses
import hashlib
import os
import pickle
import signal
import subprocess
import sys
import threading
from collections.abc import Sequence
from pathlib import Path

from jax_fp4._backend import devices, native, ranks
from jax_fp4_kernels.core import cache, nvrtc, tuning
from jax_fp4_kernels.core.encoding import encode
from jax_fp4_kernels.core.kernel import Kernel, Unavailable
from jax_fp4_kernels.core.plan import BlasMatmul, Launch, LaunchPlan
from jax_fp4_kernels.core.problem import Problem
from jax_fp4_kernels.core.target import Target

SWITCH = "JAX_FP4_FIRST_USE_CHECK"
TIME_LIMIT = 120.0  # Seconds a problem, most of them for starting JAX and compiling the reference.

# The child's lines of output. Whatever goes wrong after LAUNCHING is the kernel's doing.
_PREFIX = "jax_fp4 trial: "
LAUNCHING = f"{_PREFIX}launching"
VERDICT = f"{_PREFIX}verdict "
PASSED = "passed"
NOT_TRIED = "not tried: "

_CHILD = ("-m", "jax_fp4._backend.trial")
_FORMAT = "2"
_verdicts: dict[tuple[str, ...], str] = {}
_lock = threading.Lock()


def failure(kernel: Kernel, problem: Problem, target: Target) -> str | None:
    """Why `kernel` must not be used on the attached GPU, or None if it may be.

    Raises what `kernel.plan` and `code_of` raise.
    """
    attached = devices.attached_target(target.platform)
    if attached is None or target not in (attached, attached.as_ampere()):
        return None
    config = tuning.config_for(kernel, problem, target)
    code = code_of(kernel.plan(problem, target, config), problem, target)
    if target.name in kernel.ran_on or os.environ.get(SWITCH) == "0":
        return None
    kind = [v for v in dataclasses.astuple(problem) if type(v) is not int]
    key = (_FORMAT, kernel.name, repr(target), repr(kind), *code)
    with _lock:
        if key not in _verdicts:
            _verdicts[key] = _verdict(key, kernel, problem, target, config)
    if _verdicts[key] == PASSED:
        return None
    return (
        f"it did not pass its first-use check on this {target.name} ({_verdicts[key]}); "
        f"`python -m jax_fp4 check` prints a report, and {SWITCH}=0 skips the check"
    )


def code_of(plan: LaunchPlan, problem: Problem, target: Target) -> list[str]:
    """Names for the binaries and library algorithms that `plan` runs on the attached GPU.

    Raises:
        Unavailable: if the BLAS library is missing, or has no algorithm without a known fault.
    """
    images = dict.fromkeys(step.binary.image for step in plan.steps if isinstance(step, Launch))
    names = [hashlib.sha256(image).hexdigest() for image in images]
    calls_library = any(isinstance(step, BlasMatmul) for step in plan.steps)
    if not calls_library or (ordinal := _ordinal(target)) is None:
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
    """The same in every process of a distributed job, or they would compile different programs."""
    shared, stored = hashlib.sha256(repr(key).encode()).hexdigest(), (*key, _driver(target))
    own = cache.read_record("verdict", stored) or ranks.published(shared)
    if own is None:
        (own,) = try_in_child(kernel, target, [(problem, config)])
        if not own.startswith(NOT_TRIED):  # Which says nothing about the kernel.
            cache.write_record("verdict", stored, own)
    agreed = ranks.agree(shared, own)
    if agreed == PASSED != own and not own.startswith(NOT_TRIED):
        raise RuntimeError(
            f"jax_fp4 kernel {kernel.name} failed its first-use check on this process's GPU "
            f"({own}), but another process of the job has passed it and is using it. Run `python "
            "-m jax_fp4 check` on this machine, or pass another `kernel=` in every process."
        )
    return agreed


def try_in_child(
    kernel: Kernel, target: Target, trials: Sequence[tuple[Problem, object]]
) -> list[str]:
    """For each problem and configuration: `PASSED`, `NOT_TRIED` and why, or what went wrong."""
    limit = TIME_LIMIT * len(trials)
    try:
        child = subprocess.run(
            [sys.executable, *_CHILD],
            input=pickle.dumps((kernel.name, target, _ordinal(target), trials)),
            capture_output=True,
            timeout=limit,
            env=child_environment(),
        )
    except subprocess.TimeoutExpired as expired:
        output, ending = expired.stdout or b"", f"no answer in {limit:g} s"
    except OSError as error:
        output, ending = b"", str(error)
    else:
        last_words = child.stderr.decode(errors="replace").strip().splitlines()[-1:]
        output, ending = child.stdout, ": ".join([f"exit status {child.returncode}", *last_words])
        if child.returncode == -signal.SIGKILL:  # From outside, as when the host's memory is full.
            ending, output = "it was killed", output.removesuffix(f"{LAUNCHING}\n".encode())
    lines = [s for s in output.decode(errors="replace").splitlines() if s.startswith(_PREFIX)]
    verdicts = [line.removeprefix(VERDICT) for line in lines if line != LAUNCHING]
    if lines[-1:] == [LAUNCHING]:
        verdicts.append(ending)
    return verdicts + [NOT_TRIED + ending] * (len(trials) - len(verdicts))


def child_environment() -> dict[str, str]:
    """For a Python that imports what this one does, and leaves it the GPU's memory."""
    return os.environ | {
        "PYTHONPATH": os.pathsep.join(filter(None, sys.path)),
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
    }


def _ordinal(target: Target) -> int | None:
    """The driver's number for this process's GPU."""
    device = devices.attached_device(target.platform)
    return None if device is None else device.local_hardware_id


def _driver(target: Target) -> str:
    """A text that changes with the driver."""
    device, release = devices.attached_device(target.platform), ""
    with contextlib.suppress(OSError):
        module = "nvidia" if target.platform == "cuda" else "amdgpu"
        release = Path(f"/sys/module/{module}/version").read_text(encoding="utf-8")
    return f"{release} {nvrtc.driver_version()} {device and device.client.platform_version}"
