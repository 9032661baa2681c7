"""Fits the cost model to timings from measure.py, and writes core/costs/<device>.json.

    python benchmarks/costs/fit.py benchmarks/costs/timings/CARD.jsonl

It prints the regret: how much slower the predicted winner is than the fastest that was timed.
"""

import argparse
import dataclasses
import json
import re
from collections import defaultdict
from pathlib import Path

import numpy as np
import trials
from scipy import optimize, sparse
from tabulate import tabulate

from jax_fp4_kernels.core import estimate
from jax_fp4_kernels.core.target import TARGETS, Target

_CLOCKS_PER_US = 1755  # An H200 under load. Only comparisons with unfitted costs depend on it.


@dataclasses.dataclass
class Timing:
    case: trials.Case
    family: str
    label: str
    estimate: estimate.Estimate
    clocks: float


def read(path: Path) -> tuple[Target, list[Timing]]:
    """The GPU that was timed, and the timings of those configurations that still exist."""
    card, *rows = map(json.loads, path.read_text(encoding="utf-8").splitlines())
    target = dataclasses.replace(TARGETS[card["name"]], **card)
    return target, [
        Timing(case, t.name.split("_")[0], t.label, t.estimate(), times[t.label] * _CLOCKS_PER_US)
        for case, times in ((trials.Case(*fields), times) for fields, times in rows)
        for t in trials.every(case, target)
        if t.label in times
    ]


def contests(timings: list[Timing]) -> dict[tuple[trials.Case, str], list[Timing]]:
    found = defaultdict(list)
    for timing in timings:
        found[timing.case, timing.family].append(timing)
    return found


def fit(timings: list[Timing], kept: dict[str, float]) -> dict[str, float]:
    """Least squares on the logarithms, for all costs but the `kept` ones.

    A timing has more weight the closer it is to the fastest one for its case.
    """
    best = {key: min(t.clocks for t in some) for key, some in contests(timings).items()}
    winners = np.array([best[t.case, t.family] for t in timings])
    parts = [(t.estimate.serial, *t.estimate.bounds, {})[:4] for t in timings]
    names = sorted({name for part in parts for counts in part for name, n in counts.items() if n})
    column = {name: i for i, name in enumerate(names)}
    serial, *bounds = (sparse.lil_array((len(timings), len(names))) for _ in range(4))
    for row, part in enumerate(parts):
        for matrix, counts in zip((serial, *bounds), part, strict=True):
            for name in filter(counts.get, counts):
                matrix[row, column[name]] = counts[name]
    serial, bounds = serial.tocsr(), [matrix.tocsr() for matrix in bounds]
    tensor = np.array([t.estimate.tensor_clocks for t in timings])
    measured, p = np.array([t.clocks for t in timings]), estimate.NORM

    def norm(x: np.ndarray) -> np.ndarray:
        return (sum((matrix @ x) ** p for matrix in bounds) + tensor**p) ** (1 / p)

    x = np.array([kept.get(name, np.nan) for name in names])
    is_free = np.isnan(x)

    def residuals(free: np.ndarray) -> np.ndarray:
        x[is_free] = free
        return weights * np.log((serial @ x + norm(x)) / measured)

    def jacobian(free: np.ndarray) -> np.ndarray:
        x[is_free] = free
        shares = (m * ((m @ x / norm(x)) ** (p - 1))[:, None] for m in bounds)
        return (sum(shares, serial) * (weights / (serial @ x + norm(x)))[:, None]).toarray()[
            :, is_free
        ]

    largest = (sum(bounds, serial) / measured[:, None]).max(axis=0).toarray()[is_free]
    x[is_free], fastest = 0.3 / largest, measured
    for _ in range(2):  # The second fit also gives weight to those that the first wrongly favours.
        weights = np.minimum(winners / fastest, 1) ** 6
        x[is_free] = optimize.least_squares(
            residuals, x[is_free], jacobian, (0, np.inf), x_scale=1 / largest, ftol=1e-4
        ).x
        fastest = np.minimum(measured, serial @ x + norm(x))
    return {name: float(f"{x:.4g}") for name, x in zip(names, x.round(6), strict=True)}


def regrets(target: Target, timings: list[Timing]) -> list[list[object]]:
    found = defaultdict(list)
    for (case, family), some in contests(timings).items():
        chosen = min(some, key=lambda t: t.estimate.clocks(target))
        kind = "grouped" if case.experts > 1 else case.activations
        found[family, kind].append(chosen.clocks / min(t.clocks for t in some))
    return [[*key, len(r), np.exp(np.log(r).mean()), max(r)] for key, r in sorted(found.items())]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("timings", type=Path)
    parser.add_argument(
        "--only", default="", help="refit only the costs that match this regular expression"
    )
    args = parser.parse_args()
    target, timings = read(args.timings)
    path = estimate.costs_path(target.device)
    # Costs that these timings do not cover keep the values that this device already has.
    costs = json.loads(path.read_text(encoding="utf-8")) if path.exists() else {}
    kept = {name: cost for name, cost in costs.items() if not re.search(args.only, name)}
    text = json.dumps(costs | fit(timings, kept), indent=1, sort_keys=True)
    path.write_text(text + "\n", encoding="utf-8")
    estimate.costs.cache_clear()
    print(f"Wrote {path}")
    headers = ["family", "kind", "cases", "mean", "worst"]
    print(tabulate(regrets(target, timings), headers, floatfmt=".3f"))


if __name__ == "__main__":
    main()
