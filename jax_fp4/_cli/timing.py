"""Times one function of activations and weights, with the weights cold.

On a GPU the calls are unrolled into one program, each on its own copy of the weights. On an NVIDIA
GPU that program is one CUDA graph whose first and last kernels read the device's clock, so the
span holds every launch gap and no host time. Elsewhere the host's clock is used.
"""

import functools
import statistics
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax import lax

from jax_fp4._backend import devices, gpu
from jax_fp4_kernels import probes
from jax_fp4_kernels.core.kernel import Unavailable
from jax_fp4_kernels.core.target import Target

REPEATS = 9

# For when the size cannot be asked: the last-level caches of an MI300X and of a desktop CPU.
_GPU_CACHE = 256 << 20
_CPU_CACHE = 32 << 20
_MOST_COPIES = 512
_MOST_WARM_UP = 32
_REST = 3  # After a span, the card idles for this many times as long.
_ROOM = 2 << 30  # The bytes to spend on more copies than those that keep the weights cold.

# XLA leaves short programs out of graphs, and may run a graph's independent nodes side by side.
ONE_SERIAL_GRAPH = {
    "xla_gpu_graph_min_graph_size": 1,
    "xla_gpu_command_buffer_scheduling_mode": "SERIALIZE",
}
# Dense products go to cuBLAS, tuned among its own algorithms, which takes no compiling.
_QUICK_TUNING = {
    "xla_gpu_enable_triton_gemm": False,
    "xla_gpu_experimental_scaled_dot_with_triton": False,
    "xla_gpu_experimental_enable_fusion_autotuner": False,
    "xla_gpu_autotune_level": 2,
}


@dataclass(frozen=True)
class Call:
    """`function(a, w)`, where `a` is the same for every call and `w` is kept cold.

    Attributes:
        calls: how many calls a span should have at least.
        bytes_read: how much of `w` one call reads, if not all.
    """

    function: Callable[[Any, Any], Any]
    a: Any
    w: Any
    calls: int = 16
    bytes_read: int | None = None


@dataclass(frozen=True)
class Machine:
    """The default device. `device_clock` says whether the probes can run on it."""

    platform: str
    target: Target | None
    cache_bytes: int
    device_clock: bool


@functools.cache
def machine() -> Machine:
    if jax.default_backend() != "gpu":
        return Machine(jax.default_backend(), None, _cpu_cache_bytes(), False)
    target = devices.attached_target("cuda")
    if target is None:
        return Machine("rocm", devices.attached_target("rocm"), _GPU_CACHE, False)
    try:
        probes.binary(target)
    except Unavailable:
        return Machine("cuda", target, _GPU_CACHE, False)
    from cuda.bindings import driver

    driver.cuInit(0)
    _, device = driver.cuDeviceGet(jax.local_devices()[0].local_hardware_id)
    attribute = driver.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE
    return Machine("cuda", target, driver.cuDeviceGetAttribute(attribute, device)[1], True)


def cold_copies(nbytes: int, cache_bytes: int) -> int:
    """How many copies of the weights it takes to fill the cache four times over."""
    return min(4 * cache_bytes // nbytes + 1, _MOST_COPIES)


def calls_in_span(copies: int, wanted: int, nbytes: int) -> int:
    """Each call has weights of its own, so large ones get fewer calls than `wanted`."""
    return max(copies, min(wanted, _ROOM // nbytes))


def rest(span: float) -> None:
    """Idles after a span of so many microseconds, or the power limit would set in partway."""
    time.sleep(_REST * span / 1e6)


def summary(spans: Sequence[float], calls: int, copies: int) -> dict[str, Any]:
    """From spans in microseconds, the median per call and its relative interquartile range."""
    low, median, high = statistics.quantiles(spans, n=4)
    return {"us": median / calls, "spread": (high - low) / median, "calls": calls, "copies": copies}


def compiler_options(on: Machine, autotune: bool) -> dict[str, Any]:
    return {} if autotune or on.target is None else _QUICK_TUNING


def run_probe(probe: probes.Probe, name: str, **inputs: jax.Array) -> jax.Array:
    return gpu.launch(probe.plan, probe, inputs, name)["out"]


class Timer:
    """Compiles `call` when it is made, which several threads may do at once."""

    def __init__(self, call: Call, on: Machine, *, autotune: bool = False) -> None:
        self._call, self._on = call, on
        nbytes = sum(x.nbytes for x in jax.tree.leaves(call.w))
        self._copies = cold_copies(call.bytes_read or nbytes, on.cache_bytes)
        self._calls = 1
        options = compiler_options(on, autotune)
        if on.target is not None:
            self._calls = self._copies = calls_in_span(self._copies, call.calls, nbytes)
            options = options | ONE_SERIAL_GRAPH
        lowered = jax.jit(self._program).lower(call.a, [call.w] * self._calls)
        self.compiled = lowered.compile(compiler_options=options)

    def measure(self) -> tuple[dict[str, Any], Any]:
        """The figures, and the result of the last call."""
        weights = jax.device_put([self._call.w] * self._copies, may_alias=False)
        jax.block_until_ready(weights)
        spans = []
        # The first runs load code, record the graph and meet each copy for the first time.
        warm_up = max(2, min(self._copies // self._calls, _MOST_WARM_UP))
        for repeat in range(warm_up + REPEATS):
            first = repeat * self._calls % self._copies
            results: Any = None  # Freeing them lets XLA reuse their addresses, and so its graph.
            start = time.perf_counter()
            results, nanoseconds = self.compiled(self._call.a, weights[first : first + self._calls])
            jax.block_until_ready(results)
            spans.append((time.perf_counter() - start) * 1e6)
            if nanoseconds is not None:
                spans[-1] = np.asarray(nanoseconds).view(np.uint32).item() / 1e3
                rest(spans[-1])
        figures = summary(spans[warm_up:], self._calls, self._copies)
        if (memory := self.compiled.memory_analysis()) is not None:
            figures["scratch_bytes"] = memory.temp_size_in_bytes
        return figures, results[-1]

    def _program(self, a: Any, weights: Sequence[Any]) -> tuple[list[Any], jax.Array | None]:
        return in_sequence(jax.jit(self._call.function), a, weights, self._on, clock(self._on))


def in_sequence(
    function: Callable[[Any, Any], Any], a: Any, weights: Iterable[Any], on: Machine, start: Any
) -> tuple[list[Any], jax.Array | None]:
    """Calls `function(a, w)` for each `w` in turn, after the reading `start` of the clock.

    Returns the results, and the nanoseconds from `start` to the end of the last call.
    """
    results, last = [], None
    for w in weights:
        # The barrier orders the calls, and keeps XLA from sharing any work between them.
        start, last, a, w = lax.optimization_barrier((start, last, a, w))
        results.append(last)
        last = function(a, w)
    start, last = lax.optimization_barrier((start, last))
    return [*results[1:], last], clock(on, since=start)


def clock(on: Machine, **since: Any) -> jax.Array | None:
    """The device's time in nanoseconds, less `since` if that is given. None if it has no clock."""
    if on.target is None or not on.device_clock:
        return None
    return run_probe(probes.clock(on.target, elapsed=bool(since)), probes.CLOCK, **since)


def _cpu_cache_bytes() -> int:
    sizes = Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size")
    return max((int(p.read_text().rstrip("K\n")) << 10 for p in sizes), default=_CPU_CACHE)
