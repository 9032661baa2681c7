"""The first call of a shape, from tracing to its result, in a worker that has not made one yet."""

import functools
import time
from typing import Any

import jax
import numpy as np

from jax_fp4._backend.verify import relative_error
from jax_fp4._cli.bench import data, worker
from jax_fp4._cli.bench.cases import Case
from jax_fp4._cli.bench.programs import operand
from jax_fp4._ops.matmul.dense import matmul


def _prepare(jobs: list[worker.Job]) -> list[worker.Measure]:
    jax.config.update("jax_enable_compilation_cache", False)
    jax.jit(lambda x: x + 1)(np.ones(8)).block_until_ready()  # Excludes XLA's own start-up time.
    return [functools.partial(_measure, case) for case, _ in jobs]


def _measure(case: Case) -> dict[str, Any]:
    a = operand(*data.activations(case, "dense", 1), case.format, "dense")
    w = operand(*data.weights(case), case.format, "fp4").mT
    jax.block_until_ready((a, w))
    start = time.perf_counter()
    out = jax.jit(matmul)(a, w).block_until_ready()
    seconds = time.perf_counter() - start
    rows = np.asarray(out)[data.checked_rows(case.m)]
    return {"us": seconds * 1e6, "error": relative_error(rows, data.product(case, "dense"))}


if __name__ == "__main__":
    worker.serve(_prepare)
