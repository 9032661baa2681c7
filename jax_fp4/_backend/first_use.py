"""Tries a kernel that has never run on this kind of GPU before the user's program does.

A bad address or a hang would take the process with it, so the trial runs in a child. Its verdict
is cached by the kernel's binaries, so new sizes need no new trial and changed code gets one.
"""

import dataclasses
import hashlib
import os
import pickle
import subprocess
import sys
import threading
from collections.abc import Sequence

from jax_fp4._backend import devices
from jax_fp4_kernels.core import cache, tuning
from jax_fp4_kernels.core.kernel import Kernel
from jax_fp4_kernels.core.plan import Launch, LaunchPlan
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
_FORMAT = "1"
_verdicts: dict[tuple[str, ...], str] = {}
_lock = threading.Lock()


def failure(kernel: Kernel, problem: Problem, target: Target) -> str | None:
    """Why `kernel` must not be used on the attached GPU, or None if it may be.

    Raises what `kernel.plan` raises.
    """
    if target.name in kernel.ran_on or os.environ.get(SWITCH) == "0":
        return None
    if devices.attached_target(target.platform) != target:
        return None
    config = tuning.config_for(kernel, problem, target)
    key = _key(kernel, problem, target, kernel.plan(problem, target, config))
    with _lock:
        if key not in _verdicts:
            if (verdict := cache.read_record("verdict", key)) is None:
                (verdict,) = try_in_child(kernel, target, [(problem, config)])
                if not verdict.startswith(NOT_TRIED):  # Which says nothing about the kernel.
                    cache.write_record("verdict", key, verdict)
            _verdicts[key] = verdict
    if _verdicts[key] == PASSED:
        return None
    return (
        f"it did not pass its first-use check on this {target.name} ({_verdicts[key]}); "
        f"`python -m jax_fp4 check` prints a report, and {SWITCH}=0 skips the check"
    )


def try_in_child(
    kernel: Kernel, target: Target, trials: Sequence[tuple[Problem, object]]
) -> list[str]:
    """For each problem and configuration: `PASSED`, `NOT_TRIED` and why, or what went wrong."""
    limit = TIME_LIMIT * len(trials)
    try:
        child = subprocess.run(
            [sys.executable, *_CHILD],
            input=pickle.dumps((kernel.name, target, trials)),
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


def _key(kernel: Kernel, problem: Problem, target: Target, plan: LaunchPlan) -> tuple[str, ...]:
    kind = [v for v in dataclasses.astuple(problem) if type(v) is not int]
    steps = (
        hashlib.sha256(step.binary.image).hexdigest()
        if isinstance(step, Launch)
        else type(step).__name__
        for step in plan.steps
    )
    return (_FORMAT, kernel.name, repr(target), repr(kind), *steps)
