"""Times every public function, eagerly and under `jit`, beside its twin on dense weights.

    python benchmarks/api/run.py --sizes small large

It prints the first call, later calls and the memory that a call takes, and then the worst ratios.
A first call includes tracing and compiling. Memory is XLA's own count under `jit`. Otherwise it is
the growth of the process and the device while one call runs, which misses short peaks.
"""

import argparse
import functools
import inspect
import re
import statistics
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import psutil
from calls import CALLS, SIZES, Operands
from tabulate import tabulate

from jax_fp4._cli import wall_clock

_SECONDS_A_TURN = 0.02
_LONG_SECONDS = 1  # A call that takes longer is timed once, while its memory is watched.
_WORST = 5


class Figures(NamedTuple):
    first_ms: float
    later_ms: float
    megabytes: float


def memory_growth(run: Callable[[], Any]) -> int:
    def in_use() -> int:
        on_device = (jax.devices()[0].memory_stats() or {}).get("bytes_in_use", 0)
        return psutil.Process().memory_info().rss + on_device

    def sample() -> None:
        while not done.wait(0.001):
            samples.append(in_use())

    samples, done = [in_use()], threading.Event()
    threading.Thread(target=sample).start()
    try:
        jax.block_until_ready(run())
    finally:
        done.set()
    return max(samples) - samples[0]


def measure(
    function: Callable[..., Any], operands: Operands, jit: bool, clock: Callable[[], float]
) -> Figures:
    given = {name: operands.get(name) for name in inspect.signature(function).parameters}
    arrays = jax.block_until_ready({name: x for name, x in given.items() if not callable(x)})
    function = functools.partial(function, **{n: x for n, x in given.items() if n not in arrays})
    run = functools.partial(jax.jit(function) if jit else function, **arrays)

    jax.clear_caches()
    start = clock()
    jax.block_until_ready(run())
    first = clock() - start

    def later(calls: int, rounds: int) -> float:
        turns = wall_clock.take_turns({"": run}, rounds=rounds, calls=calls, clock=clock)
        return statistics.median(turns[""])

    start = clock()
    nbytes = memory_growth(run)
    if (seconds := clock() - start) < _LONG_SECONDS:
        seconds = later(int(_SECONDS_A_TURN / max(later(1, 1), 1e-4)) + 1, 3)
    if jit:
        memory = run.func.lower(**arrays).compile().memory_analysis()
        nbytes = memory.temp_size_in_bytes + memory.output_size_in_bytes
    return Figures(1e3 * first, 1e3 * seconds, nbytes / 1e6)


def compare(size: str, pattern: str, clock: Callable[[], float]) -> list[dict[str, Any]]:
    rows = []
    for name, call in CALLS.items():
        if not re.search(pattern, name):
            continue
        with tempfile.TemporaryDirectory() as folder:
            fp4, dense = (Operands(SIZES[size], is_fp4, Path(folder)) for is_fp4 in (True, False))
            for jit in (False, True)[: 1 + call.can_jit]:
                row: dict[str, Any] = {"call": name, "size": size, "jit": "jit" * jit}
                try:
                    ours = measure(call.ours, fp4, jit, clock)
                    twin = measure(call.twin, dense, jit, clock) if call.twin else None
                except (ImportError, jax.errors.JaxRuntimeError) as error:  # such as out of memory
                    print(f"Skipped {name}, {size}: {str(error)[:200]}")
                    continue
                for i, unit in enumerate(("first, ms", "later, ms", "MB")):
                    row |= {unit: ours[i], f"twin's {unit}": twin and twin[i]}
                rows.append(row)
                print(
                    *(f"{x:.3g}" if isinstance(x, float) else x for x in row.values()), flush=True
                )
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--sizes", nargs="+", choices=list(SIZES), default=["small", "large"])
    parser.add_argument("--only", default="", metavar="REGEX", help="the calls to time")
    parser.add_argument(
        "--cpu-time", action="store_true", help="count the process's CPU time, on a busy machine"
    )
    args = parser.parse_args()
    clock = time.process_time if args.cpu_time else time.perf_counter
    jax.jit(lambda x: x + 1)(0).block_until_ready()  # XLA's own start belongs to no call.
    rows = [row for size in args.sizes for row in compare(size, args.only, clock)]
    print(f"\n{jax.devices()[0].device_kind}\n\n{tabulate(rows, 'keys', 'github', floatfmt='.3g')}")
    for unit in "later, ms", "first, ms":
        ratios = [
            (row[unit] / twin, row["call"], row["size"], row["jit"])
            for row in rows
            if (twin := row[f"twin's {unit}"])
        ]
        headers = (f"ratio of {unit.partition(',')[0]} calls", "call", "size", "jit")
        print(f"\n{tabulate(sorted(ratios)[: -_WORST - 1 : -1], headers, 'github', '.2f')}")


if __name__ == "__main__":
    main()
