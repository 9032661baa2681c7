"""Times every kernel and configuration for your shapes, and keeps the fastest correct one.

A winner replaces the default if it is 2% faster. It holds for one GPU model, version of jax_fp4,
shape and set of types. So describe your call with the options below, and give one shard's shape
for a sharded product. The products inside `hopper_layer` and `ampere_layer` cannot be tuned.

A process reads the winners once, at its first product. To forget them, delete the `*.tuning1` files
in the cache.
"""

import argparse
import os
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
from tabulate import tabulate
from tqdm import tqdm

from jax_fp4._arrays.formats import DENSE_DTYPES
from jax_fp4._backend import dispatch, first_use, serve
from jax_fp4._backend.verify import Sample, describe
from jax_fp4._cli import options, timing, trial
from jax_fp4._models.prepare import prepare
from jax_fp4._ops.quantize.quantize import Quantizer, quantize
from jax_fp4_kernels import select
from jax_fp4_kernels.core import cache, tuning
from jax_fp4_kernels.core.format import FORMATS
from jax_fp4_kernels.core.kernel import Kernel
from jax_fp4_kernels.core.problem import Matmul, Operand, Quantization
from jax_fp4_kernels.core.target import Target

_NOISE = 1.02  # A candidate must beat the default by this factor to replace it.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("shapes", nargs="+", type=options.shape, metavar="[L,]M,N,K")
    parser.add_argument("--format", choices=list(FORMATS), required=True, help="of the weights")
    parser.add_argument(
        "--activations",
        choices=[*DENSE_DTYPES, *FORMATS],
        default="bfloat16",
        help="default: bfloat16",
    )
    parser.add_argument("--quantize-a", choices=[*FORMATS, "fp8"], help="as in matmul")
    parser.add_argument("--scale-rule", metavar="RULE", help="of --quantize-a")
    parser.add_argument("--out-dtype", choices=DENSE_DTYPES, help="as in matmul")
    parser.add_argument("--prepared", action="store_true", help="weights come from prepare")
    parser.add_argument("--grouped", action="store_true", help="grouped_matmul with L experts")
    parser.add_argument("--kernel", help="only this kernel or family")


def run(args: argparse.Namespace) -> int:
    """Returns 1 if some shape is left without a stored winner."""
    dispatch.check_kernel_name("tune", args.kernel)
    problems = [problem_of(args, shape) for shape in args.shapes]
    on = timing.machine()
    if on.target is None:
        raise ValueError(
            f"tuning needs a GPU, and JAX's default device is a {on.platform.upper()}, "
            "whose kernel has nothing to tune"
        )
    stored = []
    for shape, asked in zip(args.shapes, problems, strict=True):
        print(f"\n{args.format} {','.join(map(str, shape))}", flush=True)
        served = serve.choose(asked, on.platform, on.target, args.kernel).problem
        stored.append(_tune(served, *select.as_named(on.target, args.kernel)))
    return int(not all(stored))


def problem_of(args: argparse.Namespace, shape: tuple[int, ...]) -> Matmul:
    """The problem that `matmul` or `grouped_matmul` makes of such operands."""
    if args.quantize_a and args.activations in FORMATS:
        raise ValueError(f"--quantize-a needs dense --activations; got {args.activations}")
    if args.scale_rule and not args.quantize_a:
        raise ValueError("--scale-rule applies to --quantize-a, which was not given")
    if args.grouped and len(shape) == 3:
        raise ValueError("--grouped needs the number of experts: give each shape as L,M,N,K")
    batch, m, n, k = (1, *shape)[-4:]
    layout = "plain"
    if args.prepared:
        layout = jax.eval_shape(lambda: prepare(quantize(jnp.ones((n, k)), args.format))).layout

    def operand(dtype: str, layout: str, batched: bool) -> Operand:
        is_scaled = dtype in FORMATS and FORMATS[dtype].has_global_scale
        scale = ("matrix" if batched else "tensor") if is_scaled else None
        return Operand(dtype, layout, batched, scale)

    request = None
    if args.quantize_a:
        quantizer = Quantizer(args.quantize_a, scale_rule=args.scale_rule)
        request = Quantization(quantizer.format, quantizer.rule)
    a = operand(args.activations, "plain", batch > 1 and not args.grouped)
    b = operand(args.format, layout, batch > 1 or args.grouped)
    out_dtype = args.out_dtype or ("bfloat16" if a.is_fp4 else a.dtype)
    return Matmul(batch, m, n, k, a, b, out_dtype, quantize_a=request, grouped=args.grouped)


def _candidates(problem: Matmul, target: Target, only: str | None) -> list[tuple[Kernel, Any]]:
    """The kernels and configurations to time, starting with the current choice."""
    kernels = [
        kernel
        for kernel, refusal in select.verdicts(problem, target)
        if refusal is None and kernel.repeatable
        if only in (None, kernel.family, kernel.name)
    ]
    ranked = [c.kernel for c in select.rank([problem], target, only) if c.kernel in kernels]
    kernels = list(dict.fromkeys(ranked + kernels))
    return [(kernel, config) for kernel in kernels for config in kernel.configs(problem, target)]


def _tune(problem: Matmul, target: Target, only: str | None) -> bool:
    candidates, sample = _candidates(problem, target, only), Sample(problem)

    def compile_one(kernel: Kernel, config: Any) -> timing.Timer:
        if failure := first_use.failure(kernel, problem, target, config):
            raise RuntimeError(failure)
        return trial.timer(
            kernel.plan(problem, target, config), problem, sample.inputs, kernel.name
        )

    def measure(kernel: Kernel, timer: "Future[timing.Timer]") -> float | str:
        try:
            figures, outputs = timer.result().measure()
            return sample.mismatch(outputs, kernel.family) or figures["us"]
        except Exception as error:
            return describe(error)

    with ThreadPoolExecutor(os.cpu_count()) as threads:
        timers = [threads.submit(compile_one, *candidate) for candidate in candidates]
        for timer in tqdm(timers, "compiling", disable=None, leave=False):
            timer.exception()
    outcomes = [measure(kernel, t) for (kernel, _), t in zip(candidates, timers, strict=True)]
    rows = [
        (kernel.name, config, outcome if isinstance(outcome, str) else f"{outcome:.1f}")
        for (kernel, config), outcome in zip(candidates, outcomes, strict=True)
    ]
    print(tabulate(rows, ["kernel", "configuration", "microseconds"], disable_numparse=True))

    times = {i: us * (_NOISE if i else 1) for i, us in enumerate(outcomes) if isinstance(us, float)}
    if not times:
        print("No candidate gave the right result, so nothing is stored.")
        return False
    kernel, config = candidates[min(times, key=times.__getitem__)]
    stored = tuning.record(kernel, config, problem, target)
    print(f"{kernel.name} {config}: {'stored' if stored else 'NOT stored'} in {cache.cache_dir()}")
    return stored
