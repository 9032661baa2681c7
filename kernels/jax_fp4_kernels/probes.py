"""Plans for the benchmark's instruments in probes.cu, on NVIDIA GPUs."""

from dataclasses import dataclass

from jax_fp4_kernels.core.nvrtc import compile_cuda
from jax_fp4_kernels.core.plan import NULL, Binary, Launch, LaunchPlan, Pointer, i64
from jax_fp4_kernels.core.problem import Buffer, ceil_div
from jax_fp4_kernels.core.target import Target

CLOCK = "bench_clock"
READ = "bench_read"

_THREADS = 256
_LOADS = 4


@dataclass(frozen=True)
class Probe:
    """A plan with its buffers, which the launcher takes in place of a problem's."""

    plan: LaunchPlan
    inputs: tuple[Buffer, ...]
    outputs: tuple[Buffer, ...]


def binary(target: Target) -> Binary:
    return compile_cuda("probes.cu", target, {"THREADS": _THREADS, "LOADS": _LOADS})


def clock(target: Target, *, elapsed: bool) -> Probe:
    """`out` is the device's time in nanoseconds, or the time `elapsed` from `since`."""
    arguments = (Pointer("since") if elapsed else NULL, Pointer("out"))
    plan = LaunchPlan((Launch(binary(target), CLOCK, (1, 1, 1), 1, arguments),))
    inputs = (Buffer("since", "int32", (1,)),) if elapsed else ()
    return Probe(plan, inputs, (Buffer("out", "int32", (1,)),))


def read(target: Target, vectors: int) -> Probe:
    """Reads that many 16-byte vectors. The words of `out` have the same XOR as those of `data`."""
    blocks = ceil_div(vectors, _THREADS * _LOADS)
    arguments = (Pointer("data"), i64(vectors), Pointer("out"))
    return Probe(
        LaunchPlan((Launch(binary(target), READ, (blocks, 1, 1), _THREADS, arguments),)),
        (Buffer("data", "int32", (4 * vectors,)),),
        (Buffer("out", "int32", (blocks * _THREADS // 32,)),),
    )
