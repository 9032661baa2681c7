"""Times the CUDA matmul kernels' configurations on the attached GPU, for fit.py.

    python benchmarks/costs/measure.py benchmarks/costs/timings/CARD.jsonl

With `--compile-for sm_90` it needs no GPU, and only fills the kernel cache.
"""

import argparse
import dataclasses
import json
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import trials
from tqdm import tqdm

from jax_fp4_kernels.core.target import TARGETS, Target


def attached() -> Target:
    import torch

    card = torch.cuda.get_device_properties()
    known = TARGETS[f"sm_{card.major}{card.minor}"]
    return dataclasses.replace(known, device=card.name, sm_count=card.multi_processor_count)


def compile_all(found: list[trials.Trial]) -> None:
    for trial in found:
        trial.plan()


def time_case(case: trials.Case, found: list[trials.Trial]) -> dict[str, float]:
    import operands
    from runner import Runner

    p = case.problem
    buffers = operands.buffers(p)
    want, runner = operands.product(p, buffers), Runner(buffers, ("b", "b_scales"))
    tolerance = (0.1 if case.activations == "fp8" else 0.005) * want.abs().max()
    times = {}
    for trial in found:
        buffers["out"].fill_(float("nan"))
        times[trial.label] = round(runner.microseconds(trial.plan(), case.rough_microseconds), 2)
        if not (buffers["out"] - want).abs().max() <= tolerance:
            raise SystemExit(f"{trial.label} gave a wrong result for {case}")
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("timings", type=Path)
    parser.add_argument("--compile-for", choices=list(TARGETS))
    args = parser.parse_args()
    target = TARGETS[args.compile_for] if args.compile_for else attached()
    found = {case: trials.worth_timing(case, target) for case in trials.cases()}
    alike = defaultdict(list)  # Most of these share a binary, which one process should build.
    for trial in (trial for some in found.values() for trial in some):
        alike[trial.label.replace("False", "True")].append(trial)
    with ProcessPoolExecutor() as processes:
        list(
            tqdm(processes.map(compile_all, alike.values()), "compiling", len(alike), disable=None)
        )
    if args.compile_for:
        return
    with args.timings.open("w", encoding="utf-8") as file:
        card = {"name": target.name, "device": target.device, "sm_count": target.sm_count}
        print(json.dumps(card), file=file)
        for case, some in tqdm(found.items(), "timing", disable=None):
            print(json.dumps([case, time_case(case, some)]), file=file, flush=True)


if __name__ == "__main__":
    main()
