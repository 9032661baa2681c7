"""Chooses among the plausible kernels by timing them, on a GPU model that has no fitted costs.

It happens once for each weight shape and range of rows. The winner is cached, so later runs use the
same kernel and get the same bits.
"""

import dataclasses
import hashlib
import json
import os
import threading
import time
from collections.abc import Sequence

from jax_fp4._backend import child, devices, first_use, ranks
from jax_fp4_kernels import select
from jax_fp4_kernels.core import cache, estimate, tuning
from jax_fp4_kernels.core.kernel import CompileError, Kernel, Unavailable
from jax_fp4_kernels.core.problem import Epilogue, Matmul, Mlp, Problem
from jax_fp4_kernels.core.target import TARGETS, Target

TIME_LIMIT = 20.0  # Seconds for each shape, compiling included.

_KIND = "measured1"  # The number is the version of these records.
_SLOWEST_CANDIDATE = 5.0  # Seconds. No candidate is started with less than this left.
_PLAUSIBLE = 3.0  # A kernel is timed if its predicted time is at most this many times the best.
_MAX_KERNELS = 3
_MIN_WEIGHTS = 1 << 22  # Launching takes most of the time of a smaller product, on any kernel.
_NOISE = 1.02  # A candidate must beat the predicted one by this factor to replace it.

_settled: set[str] = set()
_lock = threading.Lock()


def rank(forms: Sequence[Problem], target: Target, name: str | None) -> list[select.Candidate]:
    """`select.rank`, after timing the candidates if this GPU has no fitted costs."""
    problem = _worth_measuring(forms, target)
    if problem is not None:
        kernels = _plausible(problem, target)
        if name is None or any(name in (kernel.family, kernel.name) for kernel in kernels):
            with _lock:
                _settle(problem, target, kernels)
    return select.rank(forms, target, name)


def _worth_measuring(forms: Sequence[Problem], target: Target) -> Problem | None:
    """The form that is predicted to run, without fused steps, which do not change the winner."""
    is_off = os.environ.get(first_use.SWITCH) == "0" or _has_costs(target)
    if is_off or devices.attached_target(target.platform) != target:
        return None
    if isinstance(layer := forms[0], Mlp):  # It is worth timing if several kernels compete for it.
        is_large = layer.up.batch * layer.up.n * layer.up.k >= _MIN_WEIGHTS
        return layer if is_large and len(select.predict([layer], target)) > 1 else None
    bare = [
        dataclasses.replace(p, epilogue=Epilogue(p.epilogue.bias), prologue=None, parts=())
        for p in forms
        if isinstance(p, Matmul) and p.batch * p.n * p.k >= _MIN_WEIGHTS
    ]
    predicted = select.predict(bare, target) if bare else []
    problem = predicted[0].problem if predicted else None
    if not isinstance(problem, Matmul) or any(tuning.preferred(p, target) for p in bare):
        return None
    return problem


def _has_costs(target: Target) -> bool:
    """Costs are in SM clocks, so the H200's also hold for other cards with the same chip."""
    fitted = TARGETS["sm_90"]
    is_same_chip = (target.name, target.sm_count) == (fitted.name, fitted.sm_count)
    return is_same_chip or estimate.has_fitted_costs(target)


def _plausible(problem: Problem, target: Target) -> list[Kernel]:
    """The kernels worth timing, the predicted one first. Any without a cost model is included."""
    kernels = [c.kernel for c in select.predict([problem], target)]
    kernels = [k for k in kernels if not select.copies_result(k, problem, target)]
    costs = {kernel.name: select.cost(kernel, problem, target) for kernel in kernels}
    best = min(filter(None, costs.values()), default=0)
    return [k for k in kernels if costs[k.name] <= _PLAUSIBLE * best][:_MAX_KERNELS]


def _settle(problem: Problem, target: Target, kernels: Sequence[Kernel]) -> None:
    """Makes `select.rank` follow the winner that is cached, agreed in the job, or measured now."""
    key = tuning.range_key(problem, target)
    if key in _settled:
        return
    shared, stored = hashlib.sha256(key.encode()).hexdigest(), cache.read_record(_KIND, (key,))
    own = stored or ranks.published(shared) or _measure(problem, target, kernels)
    agreed = ranks.agree(shared, own or "null")
    if (winner := json.loads(agreed)) is not None:
        tuning.adopt(key, winner)
        if agreed != stored:
            cache.write_record(_KIND, (key,), agreed)
    _settled.add(key)


def _candidates(
    problem: Problem, target: Target, kernels: Sequence[Kernel]
) -> list[tuple[Kernel, object]]:
    """Each kernel's first configuration, and then the others by their predicted time."""

    def predicted(candidate: tuple[Kernel, object]) -> float:
        kernel, config = candidate
        return kernel.cost(problem, target, config) if kernel.cost else 0

    others = [(k, config) for k in kernels for config in k.configs(problem, target)[1:]]
    return [(k, k.configs(problem, target)[0]) for k in kernels] + sorted(others, key=predicted)


def _measure(problem: Problem, target: Target, kernels: Sequence[Kernel]) -> str | None:
    """The fastest candidate that passes its check, as JSON, or None if nothing could be timed."""
    listed = _candidates(problem, target, kernels)
    if len(listed) < 2:
        return None
    deadline, timed = time.monotonic() + TIME_LIMIT, []
    child.SHARED.start()
    for i, (kernel, config) in enumerate(listed):
        if deadline - time.monotonic() < _SLOWEST_CANDIDATE:
            break
        try:
            # This puts the binaries in the cache for the child, and tries the BLAS library.
            first_use.code_of(kernel.plan(problem, target, config), problem, target)
        except (Unavailable, CompileError):
            continue
        request = child.Request("time", kernel.name, problem, target, config, child.ordinal(target))
        answer = child.SHARED.ask(request, max(deadline - time.monotonic(), 0))
        if answer.startswith(child.TOOK):
            timed.append((float(answer.removeprefix(child.TOOK)) * (_NOISE if i else 1), i))
        elif child.NO_ANSWER in answer:  # The shape is too slow to time. Do not try on every run.
            timed = timed or [(0.0, i)]
            break
        elif answer.startswith(child.NOT_TRIED):
            return None
        else:
            first_use.record_failure(kernel, problem, target, config, answer)
    for _, i in sorted(timed):
        kernel, config = listed[i]
        if first_use.failure(kernel, problem, target, config) is None:
            return json.dumps({"kernel": kernel.name, "config": repr(config)})
    return None
