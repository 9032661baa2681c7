"""Runs every kernel that this machine can run against the reference, and prints a report.

Each kernel is `ok`, `FAILED` with the problems that it got wrong, or `skipped` with the reason.
Quantisers must match the reference bit for bit. Each element of a product must be within 2^-7 of
its own size plus the result's root mean square. Kernels that round other values than the reference
does, such as aiter's, are allowed more. `--report` needs a GPU.
"""

import argparse
import contextlib
import dataclasses
import io
import os
import queue
import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, TextIO

import jax

from jax_fp4._backend import child, cpu, dispatch, first_use, native
from jax_fp4._backend.verify import Sample, describe
from jax_fp4._cli import options
from jax_fp4._cli.bench import command as bench
from jax_fp4._cli.environment import about
from jax_fp4._cli.timing import machine
from jax_fp4._ops.matmul.activations import named_epilogue
from jax_fp4_kernels import select
from jax_fp4_kernels.core import tuning
from jax_fp4_kernels.core.expression import Expression, Function, Input, Node
from jax_fp4_kernels.core.kernel import CompileError, Kernel, Unavailable
from jax_fp4_kernels.core.problem import (
    Dequantize,
    Dgrad,
    Epilogue,
    Matmul,
    Mlp,
    Operand,
    Problem,
    Quantization,
    Quantize,
    Routing,
    ScaledDot,
    ceil_div,
)
from jax_fp4_kernels.core.target import Target

Verdicts = list[tuple[Problem, str]]

# The checks spend their time compiling, in child processes that each hold a context on the GPU.
_CHILDREN = min(ceil_div(os.cpu_count() or 1, 2), 8)

# `x * gain * rsqrt(sum(x * x))`, which has every kind of step that a norm has.
_NORM = Expression(
    (
        *(Node("input", number=0), Node("input", number=1), Node("mul", (0, 0)), Node("sum", (2,))),
        *(Node("rsqrt", (3,)), Node("mul", (0, 1)), Node("mul", (5, 4))),
    ),
    (Input("matrix", "bfloat16"), Input("column", "float32")),
)
_RESIDUAL = Function(
    Expression(
        (Node("product"), Node("input"), Node("add", (0, 1))), (Input("matrix", "bfloat16"),)
    )
)


class _Trial(NamedTuple):
    """One problem to check a kernel on."""

    problem: Problem
    target: Target
    config: object


def _layer(tokens: int, weights: Operand, activation: str, routing: Routing | None = None) -> Mlp:
    """A gated layer, which has biases if it has experts."""
    count, rows = (1, tokens) if routing is None else (routing.experts, tokens * routing.choices)
    first, second = ("bfloat16", "float32") if routing else (None, None)
    common, grouped = (Operand("bfloat16"), weights, "bfloat16"), routing is not None
    gated = Epilogue(first, function=named_epilogue(activation))
    up = Matmul(count, rows, 768, 512, *common, gated, grouped=grouped)
    return Mlp(
        up, Matmul(count, rows, 256, 384, *common, Epilogue(second), grouped=grouped), routing
    )


def _problems() -> Iterator[Problem]:
    """Problems that cover every operand type, layout and option, at aligned and ragged sizes."""
    bf16, f16, f32 = (Operand(dtype) for dtype in ("bfloat16", "float16", "float32"))
    for format, rule, scale, tiled in (
        ("mxfp4", "floor", None, "aiter"),
        ("nvfp4", "nearest", "matrix", "blocked"),
    ):
        plain, stack = (Operand(format, "plain", batched, scale) for batched in (False, True))
        prepared = Operand(format, tiled, False, scale)
        fp4, fp8 = Quantization(format, rule), Quantization("fp8")
        yield Matmul(1, 1, 512, 2048, bf16, plain, "bfloat16")
        yield Matmul(1, 200, 2056, 1056, bf16, plain, "bfloat16", Epilogue("float32"))
        yield Matmul(1, 140, 1027, 512, bf16, plain, "bfloat16")
        yield Matmul(1, 5, 77, 203, f32, plain, "float32")
        yield Matmul(1, 70, 2048, 1024, f16, prepared, "float16")
        yield Matmul(3, 1, 256, 1024, stack, stack, "float16")
        yield Matmul(1, 128, 2048, 1024, prepared, prepared, "bfloat16")
        yield Matmul(1, 40, 512, 1024, bf16, prepared, "bfloat16", quantize_a=fp4)
        yield Matmul(1, 288, 512, 1024, bf16, plain, "bfloat16", quantize_a=fp4)
        yield Matmul(1, 130, 2048, 1024, bf16, plain, "bfloat16", quantize_a=fp8)
        yield Matmul(4, 300, 1032, 512, bf16, stack, "bfloat16", Epilogue("bfloat16"), grouped=True)
        yield Matmul(4, 300, 1040, 512, plain, stack, "bfloat16", grouped=True)
        yield Matmul(
            1, 300, 2048, 1024, bf16, plain, "bfloat16", Epilogue(), fp8, round_b_to_fp8=True
        )
        yield Matmul(1, 9, 512, 1024, bf16, plain, "bfloat16", Epilogue(function=_RESIDUAL))
        yield Matmul(
            1, 3, 768, 1024, bf16, plain, "bfloat16", prologue=_NORM, parts=(512, 128, 128)
        )
        rotated = dataclasses.replace(_NORM, rotation=32)
        yield Matmul(
            1, 150, 512, 1024, bf16, prepared, "bfloat16", quantize_a=fp4, prologue=rotated
        )
        yield _layer(9, plain, "silu")
        yield (experts := _layer(37, stack, "gpt_oss", Routing(8, 2, "float32")))
        up, down = (dataclasses.replace(p, quantize_a=fp4) for p in (experts.up, experts.down))
        yield dataclasses.replace(experts, up=up, down=down)
        yield Dgrad(1, 70, 520, 256, "bfloat16", plain, "bfloat16")
        yield Dgrad(4, 300, 264, 512, "bfloat16", stack, "bfloat16", grouped=True)
        yield Quantize(2, 67, 203, "float32", stack, rule)
        yield Quantize(1, 256, 1024, "bfloat16", Operand(format, tiled, True, scale), "mse")
        yield Quantize(1, 96, 128, "bfloat16", stack, rule, square_blocks=True)
        yield Quantize(
            1, 72, 128, "bfloat16", stack, rule, stochastic=True, transposed=True, hadamard=True
        )
        yield Dequantize(2, 67, 203, stack, "bfloat16")
    yield ScaledDot(72, 200, 136)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--kernel", help="only this kernel or family")
    parser.add_argument(
        "--report",
        type=options.new_file,
        metavar="FILE",
        help="also time GPU MODE's shapes beside bfloat16, and write everything to FILE to send us",
    )


def run(args: argparse.Namespace) -> int:
    """Returns 1 if a kernel failed, or none ran."""
    # The family of NVIDIA's quantisers is in the report, though `matmul` cannot be asked for it.
    if all(args.kernel != kernel.family for kernel in select.KERNELS):
        dispatch.check_kernel_name("check", args.kernel)
    if args.report is None:
        return _check(args.kernel)
    if machine().target is None:
        raise ValueError("--report describes a GPU, and JAX has none here")
    bench.add_arguments(parser := argparse.ArgumentParser())
    timed = ["--sets", "gemv,gemm,amd", "--contenders", "dense,ours,ours:fp4,ours:quantize"]
    with (
        args.report.open("w", encoding="utf-8") as file,
        contextlib.redirect_stdout(_Tee(sys.stdout, file)),
    ):
        status = _check(args.kernel) | bench.run(parser.parse_args(timed))
    print(f"\nThe report is in {args.report}.")
    return status


class _Tee(io.StringIO):
    """Writes to several files at once, so that a report cut short keeps what it has."""

    def __init__(self, *files: TextIO) -> None:
        super().__init__()
        self._files = files

    def write(self, text: str) -> int:
        for file in self._files:
            print(text, end="", file=file, flush=True)
        return len(text)


def _check(only: str | None) -> int:
    print(*(f"{key}: {value}" for key, value in about().items()), "", sep="\n", flush=True)
    passed = failed = 0
    for name, verdicts in _results(only):
        if isinstance(verdicts, str):
            print(f"skipped  {name}: {verdicts}", flush=True)
            continue
        wrong = [(problem, v) for problem, v in verdicts if v != child.PASSED]
        right = len(verdicts) - len(wrong)
        print(f"{'FAILED' if wrong else 'ok':<8} {name}: {right} of {len(verdicts)}", flush=True)
        for problem, verdict in wrong:
            print(f"    {verdict}\n        {problem}")
        passed, failed = passed + (not wrong), failed + bool(wrong)
    print(f"\nKernels passed: {passed}. Failed: {failed}.")
    return int(failed > 0 or passed == 0)


def _results(only: str | None) -> Iterator[tuple[str, Verdicts | str]]:
    """For each kernel, its verdicts or why it cannot run here."""
    if only in (None, "cpu"):
        yield from _check_cpu()
    kernels = [k for k in select.KERNELS if only in (None, k.family, k.name)]
    if (target := machine().target) is not None:
        yield from _check_gpu(kernels, target)
    elif kernels:
        yield ", ".join(dict.fromkeys(k.family for k in kernels)), "JAX has no GPU here"


def _check_gpu(kernels: Sequence[Kernel], target: Target) -> Iterator[tuple[str, Verdicts | str]]:
    """Any idle child takes the next trial, because a few kernels have most of the problems."""
    idle: queue.SimpleQueue[child.Child] = queue.SimpleQueue()

    def run(kernel: Kernel, trial: _Trial) -> tuple[Problem, str]:
        own = idle.get()
        try:
            return trial.problem, first_use.check(own, kernel, *trial)
        finally:
            idle.put(own)

    with contextlib.ExitStack() as stack:
        for _ in range(_CHILDREN):
            idle.put(own := child.Child())
            stack.callback(own.stop)
        threads = ThreadPoolExecutor(_CHILDREN)
        stack.callback(threads.shutdown, cancel_futures=True)
        started: dict[str, Any] = {}
        for kernel in kernels:
            trials = _trials(kernel, target)
            started[kernel.name] = (
                trials
                if isinstance(trials, str)
                else [threads.submit(run, kernel, t) for t in trials]
            )
        for name, found in started.items():
            yield name, found if isinstance(found, str) else [each.result() for each in found]


def _trials(kernel: Kernel, target: Target) -> list[_Trial] | str:
    """What to try `kernel` on, or why it cannot run here."""
    target, _ = select.as_named(target, kernel.name)
    problems = [kernel.share(p) for p in _problems() if isinstance(p, kernel.solves)]
    refusals = [kernel.refusal(p, target) for p in problems]
    taken = [p for p, refusal in zip(problems, refusals, strict=True) if refusal is None]
    if not taken:
        return str(max(refusals, key=refusals.count))
    trials = [_Trial(p, target, tuning.config_for(kernel, p, target)) for p in taken]
    try:
        kernel.plan(*trials[0])
    except Unavailable as error:
        return str(error)
    except CompileError:
        pass  # The child gets the same error, and reports it with the problem.
    return trials


def _check_cpu() -> Iterator[tuple[str, Verdicts | str]]:
    try:
        device = jax.local_devices(backend="cpu")[0]
    except RuntimeError:
        yield "cpu", "JAX_PLATFORMS leaves out the CPU"
        return
    with jax.default_device(device):
        products = [p for p in _problems() if isinstance(p, Matmul) and not (p.prologue or p.parts)]
        problems: list[Problem] = [p.fusing(cpu.FUSES) for p in products if cpu.why_not(p) is None]
        problems += (p for p in _problems() if not isinstance(p, Matmul) and not cpu.why_not(p))
        samples = {problem: Sample(problem) for problem in problems}
        for isa in native.module.cpu_variants():
            with _variable("JAX_FP4_CPU_ISA", isa):
                verdicts: Verdicts = [(p, _cpu_verdict(p, s)) for p, s in samples.items()]
            yield f"cpu ({isa})", verdicts


def _cpu_verdict(problem: Problem, sample: Sample) -> str:
    try:
        outputs = jax.jit(lambda inputs: cpu.run(problem, inputs))(sample.inputs)
        return sample.mismatch(outputs, "cpu") or child.PASSED
    except Exception as error:
        return describe(error)


@contextlib.contextmanager
def _variable(name: str, value: str) -> Iterator[None]:
    before = os.environ.get(name)
    os.environ[name] = value
    try:
        yield
    finally:
        del os.environ[name]
        os.environ.update({} if before is None else {name: before})
