"""The child process of `_backend.child`: checks GPU kernels or times them."""

import contextlib
import dataclasses
import functools
import pickle
import re
import sys
from collections.abc import Callable
from typing import Any

import jax

from jax_fp4._backend import child, first_use, gpu
from jax_fp4._backend.verify import Sample, describe, random_inputs
from jax_fp4._cli import timing
from jax_fp4_kernels import select
from jax_fp4_kernels.core.kernel import Kernel, Unavailable
from jax_fp4_kernels.core.plan import LaunchPlan
from jax_fp4_kernels.core.problem import Matmul, Mlp, Problem
from jax_fp4_kernels.core.target import Target

# The user's process may hold most of the GPU's memory. K stays, as it decides how work is split.
_ENOUGH = {"batch": 4, "m": 1024, "n": 1024, "rows": 1024}
_FEW_SMS = 4
_WEIGHTS = re.compile("(up_|down_)?b(_scales)?")
_CALLS = 8  # In each timed span.
# Errors that come from the state of the machine, such as a full GPU, and before the kernel has run.
_NO_VERDICT = re.compile("RESOURCE_EXHAUSTED|OUT_OF_MEMORY|OutOfMemory|ModuleLoadData|LtCreate")


def _cut(problem: Problem, name: str, enough: int) -> Problem:
    """`problem` with one size near `enough`, if it is much larger. Ragged edges are kept."""
    if isinstance(problem, Mlp) and name == "m":
        rows = enough * (problem.routing.choices if problem.routing else 1)
        products: dict[str, Any] = {x: _cut(getattr(problem, x), "m", rows) for x in ("up", "down")}
        return dataclasses.replace(problem, **products)
    size = getattr(problem, name, 0)
    if size < 2 * enough:
        return problem
    sizes: dict[str, Any] = {name: enough + size % enough}
    if name == "n" and isinstance(problem, Matmul) and problem.parts:
        parts = tuple(min(n, enough + n % enough) for n in problem.parts)
        sizes = {"parts": parts, "n": sum(parts)}
    return dataclasses.replace(problem, **sizes)


def smaller(kernel: Kernel, problem: Problem, target: Target, config: object) -> Problem:
    """`problem`, with each size reduced if that does not change the code that runs."""

    def code(problem: Problem) -> list[str]:
        return first_use.code_of(kernel.plan(problem, target, config), problem, target)

    for name, enough in _ENOUGH.items():
        cut = _cut(problem, name, enough)
        with contextlib.suppress(Unavailable):
            # Triton's configurations suit any size. Other kernels list those that suit this one.
            if cut != problem and kernel.why_not(cut, target) is None:
                suits = kernel.family == "triton" or config in kernel.configs(cut, target)
                problem = cut if suits and code(cut) == code(problem) else problem
    return problem


def _check(kernel: Kernel, problem: Problem, target: Target, config: object) -> Callable[[], str]:
    problem = smaller(kernel, problem, target, config)
    if kernel.family == "triton":  # So that a persistent program takes several tiles even here.
        target = dataclasses.replace(target, sm_count=_FEW_SMS)
    plan, sample = kernel.plan(problem, target, config), Sample(problem)
    call = jax.jit(lambda x: gpu.launch(plan, problem, x, kernel.name))
    compiled = call.lower(sample.inputs).compile()
    return lambda: sample.mismatch(compiled(sample.inputs), kernel.family) or child.PASSED


def timer(plan: LaunchPlan, problem: Problem, inputs: Any, name: str, **calls: int) -> timing.Timer:
    """A timer for `plan`, which keeps the weights cold."""
    weights = {key: x for key, x in inputs.items() if _WEIGHTS.fullmatch(key)}
    rest = {key: x for key, x in inputs.items() if key not in weights}
    call = timing.Call(lambda a, w: gpu.launch(plan, problem, a | w, name), rest, weights, **calls)
    return timing.Timer(call, timing.machine())


@functools.lru_cache(maxsize=1)  # All the candidates for one problem come in a row.
def _inputs(problem: Problem) -> Any:
    return jax.device_put(random_inputs(problem))


def _time(kernel: Kernel, problem: Problem, target: Target, config: object) -> Callable[[], str]:
    plan = kernel.plan(problem, target, config)
    compiled = timer(plan, problem, _inputs(problem), kernel.name, calls=_CALLS)
    return lambda: f"{child.TOOK}{compiled.measure()[0]['us']}"


def answer(request: child.Request) -> str:
    try:
        kernel = next(k for k in select.KERNELS if k.name == request.kernel)
        prepare = _check if request.task == "check" else _time
        run = prepare(kernel, request.problem, request.target, request.config)
    except Exception as error:
        return child.NOT_TRIED + describe(error)
    print(child.LAUNCHING, flush=True)
    try:
        return run()
    except Exception as error:
        return child.NOT_TRIED * bool(_NO_VERDICT.search(str(error))) + describe(error)


def main() -> None:
    is_first = True
    while sys.stdin.buffer.peek(1):  # type: ignore[union-attr]
        request = pickle.load(sys.stdin.buffer)  # From the parent alone.
        if is_first and request.ordinal is not None:
            platform = request.target.platform
            jax.config.update("jax_platforms", platform)
            jax.config.update(f"jax_{platform}_visible_devices", str(request.ordinal))
        is_first = False
        print(child.ANSWER + answer(request), flush=True)


if __name__ == "__main__":
    main()
