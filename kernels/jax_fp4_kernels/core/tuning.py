"""The kernels that won when they were timed, which replace the predicted choice.

`python -m jax_fp4 tune` stores winners for exact shapes. On a GPU without fitted costs, a shape's
first call also finds a winner for a range of M, and passes it to `adopt`. A winner is the name of a
kernel and of a configuration, and is used only if the kernel still offers that configuration. So a
stale winner can cost speed, but never selects code that does not fit the problem.
"""

import functools
import hashlib
import json
from dataclasses import replace
from typing import Any

from jax_fp4_kernels import __version__
from jax_fp4_kernels.core import cache
from jax_fp4_kernels.core.kernel import Kernel
from jax_fp4_kernels.core.problem import Epilogue, Matmul, Mlp, Problem
from jax_fp4_kernels.core.target import Target

_KIND = "tuning1"  # The number is the version of these records.
_MAX_RANGE_ROWS = 4096  # More rows than this get the same winner.
_measured: dict[str, dict[str, str]] = {}


def preferred(problem: Problem, target: Target) -> str | None:
    """The name of the kernel that won for this problem and device, if it was tuned."""
    return _table().get(_row(problem, target), {}).get("kernel")


def measured(problem: Problem, target: Target) -> str | None:
    """The name of the kernel that was fastest at the first call of a similar problem."""
    return _measured.get(range_key(problem, target), {}).get("kernel")


def adopt(key: str, winner: dict[str, str]) -> None:
    """Makes this process follow a measured "kernel" and "config", for one `range_key`."""
    _measured[key] = winner


def range_key(problem: Problem, target: Target) -> str:
    """A key that is the same for products whose rows round up to the same power of two."""

    def rounded(p: Matmul) -> Matmul:
        return replace(p, m=min(1 << (p.m - 1).bit_length(), _MAX_RANGE_ROWS))

    if isinstance(problem, Matmul):
        problem = rounded(problem)
    elif isinstance(problem, Mlp):
        problem = replace(problem, up=rounded(problem.up), down=rounded(problem.down))
    return _row(problem, target)


def config_for(kernel: Kernel, problem: Problem, target: Target) -> Any:
    """The configuration that won, or else the kernel's default."""
    configs = kernel.configs(problem, target)
    winner = _table().get(_row(problem, target)) or _measured.get(range_key(problem, target), {})
    if winner.get("kernel") == kernel.name:
        return next((c for c in configs if repr(c) == winner.get("config")), configs[0])
    return configs[0]


def record(kernel: Kernel, config: Any, problem: Problem, target: Target) -> bool:
    """Makes `kernel` and `config` the winner, and says whether that reached the disk."""
    row = _row(problem, target)
    _table()[row] = {"row": row, "kernel": kernel.name, "config": repr(config)}
    return cache.write_record(_KIND, (row,), _table()[row])


def fingerprint() -> str:
    """A digest that changes whenever a tuned choice does."""
    return hashlib.sha256(json.dumps(_table(), sort_keys=True).encode()).hexdigest()[:16]


def _row(problem: Problem, target: Target) -> str:
    if isinstance(problem, Matmul):  # Fused steps do not change which kernel is fastest.
        a, b = (replace(x, global_scale=None, global_run=1) for x in (problem.a, problem.b))
        problem = replace(problem, a=a, b=b, epilogue=Epilogue(), prologue=None, parts=())
    return f"{__version__} {target!r} {problem!r}"


@functools.cache
def _table() -> dict[str, dict[str, str]]:
    """The stored winners. They are read once, so that `fingerprint` stays true for the process."""
    return {winner["row"]: winner for winner in cache.read_records(_KIND)}
