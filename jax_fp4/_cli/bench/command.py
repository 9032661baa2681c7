"""Times FP4 products beside dense ones and other libraries.

sets:
  decode, prefill  16 decoder layers in plain JAX, with the sizes of Llama-3.2-3B, Llama-3-8B,
                   Qwen3-14B and Qwen3-30B-A3B. `decode` is one token for 1, 16 and 64 sequences,
                   with a KV cache of 256 tokens. `prefill` is a prompt of 2048. Both ignore
                   --kernel, and always let XLA autotune.
  wide             128 products with M from 1 to 3000, from 16 public models
  fp8              six such layers of 30 MB or more, at M = 512 and 3000, on the FP8 tensor cores
  gemv, gemm, amd  the shapes of GPU MODE's nvfp4_gemv, nvfp4_gemm and amd-mxfp4-mm
  sweep            N = K = 8192, with M up to 4096
  cpu              N = K = 4096, with M up to 512. `all` leaves this set out.
  models           the layers of Llama-3-8B, Qwen2.5-7B and gpt-oss-20b, at M = 1, 64 and 2048
  experts          `grouped_matmul` with the experts of gpt-oss-20b and Qwen3-30B-A3B, routed at
                   random. M counts a token once for each of its experts.
  layers           `moe` with those two models' sizes and no router, and `mlp` with Llama-3-8B's
  convert          `quantize` and `dequantize` of 8192 x 8192, beside a copy of the dense matrix
  latency          a shape's first call in a new process, with an empty kernel cache and a full one
  backward         forward and backward through frozen weights, at M = 4096
  scan             32 layers at M = 1: as a Python loop, under `lax.scan`, and with `unroll=True`

contenders:
  ours             our product or layer on dense activations, or the unedited decoder layers
                   through `quantize_for` and `intercept`
  ours:by-hand     decoder layers that are edited to use one weight for q, k and v, and mlp or moe
  ours:composed    a layer written with `matmul` or `grouped_matmul`
  ours:float16     float16 activations
  ours:fp4         activations that are already FP4
  ours:quantize    `quantize_a` with the weights' format
  ours:fp8         quantize_a="fp8" and quantize_b="fp8". Its check allows for the rounding.
  ours:prepared    weights after `prepare`, where that changes their layout
  dense            JAX on dense weights: bfloat16 on a GPU, and float32 on a CPU
  scaled_dot       `lax.scaled_dot` with both operands in FP4. Without --autotune or FP4
                   instructions, XLA dequantises them and calls cuBLAS.
  floor            a kernel that only reads as many bytes as the FP4 weights have
  cublas           torch's bfloat16 product, if torch is installed
  humming          humming-kernels, if it is installed. A batch is folded into N, and shapes that
                   it refuses are padded. `humming:fp8` has FP8 activations.
"""

import argparse
import contextlib
import functools
import importlib.util
import os
import sys
import tempfile
import time
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from typing import Any

from tqdm import tqdm

from jax_fp4._backend import dispatch
from jax_fp4._backend.verify import describe
from jax_fp4._cli import options, timing
from jax_fp4._cli.bench import cases, data, plot, report
from jax_fp4._cli.bench.cases import Case
from jax_fp4._cli.bench.programs import Program, Programs
from jax_fp4._cli.bench.worker import Job, Measure, Worker
from jax_fp4._cli.environment import about
from jax_fp4_kernels.core.format import FORMATS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "shapes", nargs="*", type=options.shape, metavar="[L,]M,N,K", help="your own shapes"
    )
    parser.add_argument(
        "--sets",
        type=options.names([*cases.SETS, "standard", "all"]),
        metavar="A,B",
        help=f"of {', '.join(cases.SETS)}, standard ({'+'.join(cases.STANDARD)}) and all "
        "(default: standard on a GPU, cpu on a CPU, none beside your own shapes)",
    )
    parser.add_argument(
        "--seed", type=int, default=0, help="which sample of `wide` and `fp8` (default: 0)"
    )
    parser.add_argument("--format", choices=list(FORMATS), help="only this format")
    parser.add_argument(
        "--contenders",
        type=options.names(cases.CONTENDERS),
        default=cases.CONTENDERS,
        metavar="A,B",
        help=f"of {', '.join(cases.CONTENDERS)} (default: all that are installed)",
    )
    parser.add_argument("--kernel", help="force this kernel or family, as `matmul(kernel=...)`")
    parser.add_argument(
        "--autotune", action="store_true", help="let XLA try its own kernels too (minutes)"
    )
    parser.add_argument("--json", type=options.new_file, metavar="FILE", help="write all figures")
    parser.add_argument(
        "--baseline", type=Path, metavar="FILE", help="compare with this earlier run's --json"
    )
    parser.add_argument(
        "--show",
        type=Path,
        metavar="FILE",
        help="time nothing, and present this earlier run's --json",
    )
    parser.add_argument(
        "--plot", type=options.image_file, metavar="FILE", help="draw speed against dense"
    )


def run(args: argparse.Namespace) -> int:
    """Returns 1 if a contender of ours failed or gave a wrong result."""
    started = time.perf_counter()
    dispatch.check_kernel_name("bench", args.kernel)
    earlier = report.read_json(args.baseline)[1] if args.baseline else {}
    if args.show:
        device, saved = report.read_json(args.show)
        names = _set_names(args.sets or cases.SETS.keys() | {"custom"})
        kept = {
            case: {name: f for name, f in figures.items() if name in args.contenders}
            for case, figures in saved.items()
            if case.set in names and args.format in (None, case.format)
        }
        return _present(args, device, kept, earlier)
    on = timing.machine()
    chosen = _cases(args, on)
    jobs = [(c, n) for c in chosen for n in c.contenders if n in args.contenders and _runs(n, on)]
    if not jobs:
        raise ValueError("nothing to time: no contender chosen is installed and fits a case chosen")
    # Our contenders run last, because a fault on a GPU would fail everything after it.
    jobs.sort(key=lambda job: job[1].startswith("ours"))
    machine = about() | {"clock": "device" if on.device_clock else "host", "seed": args.seed}
    print(*(f"{key}: {value}" for key, value in machine.items()), sep="\n", flush=True)

    results: dict[Case, dict[str, Any]] = {case: {} for case in chosen}
    with contextlib.ExitStack() as stack:
        measures = _prepare(jobs, args, on, stack)
        machine["seconds_compiling"] = round(time.perf_counter() - started, 1)
        progress = tqdm([job for job in jobs if job in measures], "timing", disable=None)
        for case, name in progress:
            results[case][name] = figures = _figures(measures.pop((case, name)))
            if progress.disable:  # In a log, a line for each figure stands in for the bar.
                line = report.line(case, name, figures)
                print(f"[{time.perf_counter() - started:5.1f} s] {line}", file=sys.stderr)
            if args.json:
                report.write_json(args.json, machine, results)
    results = {case: figures for case, figures in results.items() if figures}
    machine["seconds"] = round(time.perf_counter() - started, 1)
    print(f"\n{machine['seconds']} s, of which {machine['seconds_compiling']} s compiling")
    if args.json:
        report.write_json(args.json, machine, results)
    return _present(args, machine["device"], results, earlier)


def _present(
    args: argparse.Namespace, device: str, results: report.Results, earlier: report.Results
) -> int:
    print(f"\n{report.tables(results)}")
    if speedups := report.speedups(results, earlier):
        print(f"\n{speedups}")
    if args.plot and not plot.draw(args.plot, device, results):
        print("No plot: it needs a dense rival, and decoder layers or products at two or more M.")
    ours = (f for by_name in results.values() for n, f in by_name.items() if n.startswith("ours"))
    return int(any("failure" in figures for figures in ours))


def _set_names(given: Iterable[str]) -> list[str]:
    groups = {"standard": cases.STANDARD, "all": [s for s in cases.SETS if s != "cpu"]}
    return [name for each in given for name in groups.get(each, [each])]


def _cases(args: argparse.Namespace, on: timing.Machine) -> list[Case]:
    names = _set_names(args.sets or ([] if args.shapes else ["standard" if on.target else "cpu"]))
    sets = cases.SETS | {"wide": cases.wide(args.seed), "fp8": cases.fp8(args.seed)}
    found = [case for name in names for case in sets[name]]
    found += cases.products("custom", FORMATS, args.shapes)
    return [case for case in dict.fromkeys(found) if args.format in (None, case.format)]


def _runs(contender: str, on: timing.Machine) -> bool:
    if contender not in cases.PEERS:
        return True
    needs = ["torch"] if contender == "cublas" else ["torch", "humming"]
    return on.device_clock and all(map(importlib.util.find_spec, needs))


def _has_fp4_hardware(on: timing.Machine) -> bool:
    return on.target is not None and on.target.name.startswith(("sm_1", "gfx95"))


def _prepare(
    jobs: list[Job], args: argparse.Namespace, on: timing.Machine, stack: contextlib.ExitStack
) -> dict[Job, Measure]:
    """Compiles everything, on all cores, and returns once the device is idle."""
    empty_cache = {
        "JAX_FP4_CACHE_DIR": stack.enter_context(tempfile.TemporaryDirectory()),
        "CUDA_CACHE_DISABLE": "1",  # NVRTC keeps its results in the driver's cache too.
    }
    workers = [
        stack.enter_context(Worker(f"{__package__}.{module}", theirs, environment))
        for module, names, environment in (
            ("peers", cases.PEERS, {}),
            ("latency", ["ours:cold"], empty_cache),
            ("latency", ["ours:warm"], empty_cache),
        )
        if (theirs := [job for job in jobs if job[1] in names])
    ]
    measures: dict[Job, Measure] = {
        job: functools.partial(worker.measure, job) for worker in workers for job in worker.jobs
    }
    programs = Programs(on, args.kernel)

    def compile_one(job: Job) -> Measure | None:
        if job[0].set in ("decode", "prefill"):
            return programs.stack(*job).measure
        if (program := programs.build(*job)) is None:
            return None
        # Where the hardware multiplies FP4, XLA's own kernels are the only fair `scaled_dot`.
        autotune = args.autotune or (job[1] == "scaled_dot" and _has_fp4_hardware(on))
        timer = timing.Timer(program.call, on, autotune=autotune)
        return functools.partial(_measure, program, timer)

    # Small weights need the most copies, and so make the longest programs: start those first.
    own = sorted((job for job in jobs if job not in measures), key=lambda job: job[0].packed_bytes)
    threads = ThreadPoolExecutor(os.cpu_count())
    stack.callback(threads.shutdown, cancel_futures=True)
    futures = {threads.submit(compile_one, job): job for job in own}
    for future in tqdm(as_completed(futures), "compiling", len(futures), disable=None):
        if future.exception() or future.result():
            measures[futures[future]] = functools.partial(lambda done: done.result()(), future)
    for worker in workers:
        worker.wait()
    return measures


def _measure(program: Program, timer: timing.Timer) -> dict[str, Any]:
    figures, out = timer.measure()
    named = {"kernel": program.kernel} if program.kernel else {}
    return figures | named | {"error": program.error(out), "tolerance": program.tolerance}


def _figures(measure: Measure) -> dict[str, Any]:
    """What `measure` found, or a failure. A wrong result has no time."""
    try:
        figures = measure()
    except Exception as error:
        return {"failure": describe(error)}
    if "failure" in figures or figures["error"] <= figures.pop("tolerance", data.TOLERANCE):
        return figures
    return {"failure": f"wrong result (error {figures['error']:.3g}, in {figures['us']:.1f} us)"}
