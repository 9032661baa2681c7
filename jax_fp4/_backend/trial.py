"""The child of `_backend.first_use`: runs a GPU kernel and compares it with the reference."""

import contextlib
import dataclasses
import pickle
import re
import sys
from typing import Any

import jax

from jax_fp4._backend import first_use, gpu
from jax_fp4._backend.verify import Sample, describe
from jax_fp4_kernels import select
from jax_fp4_kernels.core.kernel import Kernel, Unavailable
from jax_fp4_kernels.core.problem import Problem
from jax_fp4_kernels.core.target import Target

# The user's process may hold most of the GPU's memory. K stays, as it decides how work is split.
_ENOUGH = {"batch": 4, "m": 1024, "n": 1024, "rows": 1024}
# Errors that come from the state of the machine, such as a full GPU, and before the kernel has run.
_NO_VERDICT = re.compile("RESOURCE_EXHAUSTED|OUT_OF_MEMORY|OutOfMemory|ModuleLoadData|LtCreate")


def smaller(kernel: Kernel, problem: Problem, target: Target, config: object) -> Problem:
    """`problem`, with each size cut down that can be while the same code runs it."""

    def code(problem: Problem) -> list[str]:
        return first_use.code_of(kernel.plan(problem, target, config), problem, target)

    for name, enough in _ENOUGH.items():
        if (size := getattr(problem, name, 0)) >= 2 * enough:
            sizes: dict[str, Any] = {name: enough + size % enough}  # Ragged edges stay as they are.
            cut = dataclasses.replace(problem, **sizes)
            offered = kernel.why_not(cut, target) is None and config in kernel.configs(cut, target)
            with contextlib.suppress(Unavailable):
                if offered and code(cut) == code(problem):
                    problem = cut
    return problem


def _verdict(kernel: Kernel, problem: Problem, target: Target, config: object) -> str:
    try:
        problem = smaller(kernel, problem, target, config)
        plan, sample = kernel.plan(problem, target, config), Sample(problem)
        call = jax.jit(lambda x: gpu.launch(plan, problem, x, kernel.name))
        compiled = call.lower(sample.inputs).compile()
    except Exception as error:
        return first_use.NOT_TRIED + describe(error)
    print(first_use.LAUNCHING, flush=True)
    try:
        return sample.mismatch(compiled(sample.inputs), kernel.family) or first_use.PASSED
    except Exception as error:
        return first_use.NOT_TRIED * bool(_NO_VERDICT.search(str(error))) + describe(error)


def main() -> None:
    name, target, ordinal, trials = pickle.load(sys.stdin.buffer)  # From the parent alone.
    if ordinal is not None:
        jax.config.update("jax_platforms", target.platform)
        jax.config.update(f"jax_{target.platform}_visible_devices", str(ordinal))
    kernel = next(k for k in select.KERNELS if k.name == name)
    for problem, config in trials:
        print(first_use.VERDICT + _verdict(kernel, problem, target, config), flush=True)


if __name__ == "__main__":
    main()
