"""Times the CUDA matmul kernels' configurations on the attached GPU, for fit.py.

    python benchmarks/costs/measure.py benchmarks/costs/timings/CARD.jsonl

It needs torch, which makes the operands and checks the results without compiling anything. With
`--compile-for sm_90` it needs no GPU, and only fills the kernel cache.
"""

import argparse
import itertools
import json
import math
import multiprocessing
import os
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import trials
from tqdm import tqdm

from jax_fp4._backend import gpu
from jax_fp4._cli import timing
from jax_fp4_kernels.core.target import TARGETS

_WEIGHTS = ("b", "b_scales")
_TRIAL_US = 300  # A trial is repeated for about this long, but from 3 to 11 times.
_PROGRAM_US = 3000  # In a longer program, the power limit would slow the later trials.


def compile_kernels(found: list[trials.Trial]) -> None:
    for trial in found:
        trial.plan()


class Program:
    """Several trials of one case in one CUDA graph, since XLA compiles each program slowly."""

    def __init__(self, case: trials.Case, found: list[trials.Trial], on: timing.Machine) -> None:
        self.case, self.trials, self.calls, self._on = case, found, calls_for(case), on
        types = {b.name: jax.ShapeDtypeStruct(b.shape, b.dtype) for b in case.problem.inputs}
        weights = {name: types.pop(name) for name in _WEIGHTS}
        nbytes = sum(x.size for x in weights.values())
        self.copies = min(timing.cold_copies(nbytes, on.cache_bytes), len(found) * (self.calls + 1))
        lowered = jax.jit(self._trace).lower(types, [weights] * self.copies)
        self.run = lowered.compile(compiler_options=timing.ONE_SERIAL_GRAPH)

    def _trace(self, rest: Any, copies: list[Any]) -> tuple[list[Any], jax.Array]:
        """Every result of each trial, and each trial's nanoseconds."""
        weights, results, spans = itertools.cycle(copies), [], []
        span, zero = None, jnp.zeros(1, jnp.int32)
        for trial in self.trials:

            @jax.jit
            def launch(a: Any, w: Any, trial: trials.Trial = trial) -> jax.Array:
                return gpu.launch(trial.plan(), trial.problem, a | w, trial.name)["out"]

            # An untimed call brings the code and the activations into L2. The barriers put it after
            # the last trial, and the clock's reading after it.
            span, a = jax.lax.optimization_barrier((span, rest))
            warm, origin = jax.lax.optimization_barrier((launch(a, next(weights)), zero))
            start = timing.clock(self._on, since=origin)
            timed = itertools.islice(weights, self.calls)
            spans.append(span)
            outputs, span = timing.in_sequence(launch, a, timed, self._on, start)
            results.append([warm, *outputs])
        return results, jnp.concatenate([*spans[1:], span])


def calls_for(case: trials.Case) -> int:
    return max(3, min(11, int(_TRIAL_US / case.rough_microseconds)))


def programs_for(case: trials.Case, found: list[trials.Trial], on: timing.Machine) -> list[Program]:
    size = math.ceil(_PROGRAM_US / (calls_for(case) * case.rough_microseconds))
    return [Program(case, found[i : i + size], on) for i in range(0, len(found), size)]


def time_case(case: trials.Case, programs: list[Program]) -> dict[str, float]:
    import operands
    import torch

    buffers = operands.buffers(case.problem)
    want = operands.product(case.problem, buffers)
    tolerance = (0.1 if case.activations == "fp8" else 0.005) * want.abs().max()
    rest = {name: jnp.from_dlpack(x) for name, x in buffers.items()}
    weights, times = {name: rest.pop(name) for name in _WEIGHTS}, {}
    for program in programs:
        copies, rounds = jax.device_put([weights] * program.copies, may_alias=False), []
        torch.cuda.synchronize()
        for _ in range(5):
            results = None  # Freeing them lets XLA reuse their addresses, and so its graph.
            results, nanoseconds = program.run(rest, copies)
            rounds.append(jax.device_get(nanoseconds) / 1e3)
            timing.rest(rounds[-1].sum())
        for trial, outputs, *spans in zip(program.trials, results, *rounds, strict=True):
            if not (torch.from_dlpack(outputs[-1]).float() - want).abs().max() <= tolerance:
                raise SystemExit(f"{trial.label} gave a wrong result for {case}")
            times[trial.label] = round(float(min(spans)) / program.calls, 2)
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("timings", type=Path)
    parser.add_argument("--compile-for", choices=list(TARGETS))
    args = parser.parse_args()
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # torch needs memory too.
    on = timing.machine()
    if not args.compile_for and not on.device_clock:
        parser.error("timing needs an NVIDIA GPU and the `cuda` extra")
    target = TARGETS[args.compile_for] if args.compile_for else on.target
    found = {case: trials.worth_timing(case, target) for case in trials.cases()}
    alike = defaultdict(list)  # Most of these share a binary, which one process should build.
    for trial in (trial for some in found.values() for trial in some):
        alike[trial.label.replace("False", "True")].append(trial)
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as processes:
        list(tqdm(processes.map(compile_kernels, alike.values()), "kernels", len(alike)))
    if args.compile_for:
        return
    with ThreadPoolExecutor() as threads:
        compiled = threads.map(programs_for, found, found.values(), itertools.repeat(on))
        programs = dict(zip(found, tqdm(compiled, "programs", len(found)), strict=True))
    with args.timings.open("w", encoding="utf-8") as file:
        card = {"name": target.name, "device": target.device, "sm_count": target.sm_count}
        print(json.dumps(card), file=file)
        for case, some in tqdm(programs.items(), "timing", disable=None):
            print(json.dumps([case, time_case(case, some)]), file=file, flush=True)


if __name__ == "__main__":
    main()
