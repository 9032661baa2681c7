"""The project's speed goals, held against the figures of one run."""

import statistics
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from jax_fp4._cli.bench.cases import STANDARD, Case

Figures = Mapping[str, Mapping[str, Any]]
Results = Mapping[Case, Figures]
Value = Callable[[Case, Figures], float]


@dataclass(frozen=True)
class Goal:
    """`value` is at least `bound`, or with `at_most` no more, in each case that `applies`.

    `value` raises KeyError where a figure is missing. With `mean`, the geometric mean counts.
    """

    text: str
    applies: Callable[[Case], bool]
    value: Value
    bound: float
    at_most: bool = False
    mean: bool = False


def _best(figures: Figures, names: str) -> float:
    times = [figures[n]["us"] for n in names.split() if "us" in figures.get(n, {})]
    if not times:
        raise KeyError(names)
    return min(times)


def _speed(ours: str, rivals: str) -> Value:
    """How many times as fast the best of `ours` is as the best of `rivals`."""
    return lambda _, figures: _best(figures, rivals) / _best(figures, ours)


def _of_copy(ours: str) -> Value:
    """Bytes moved a second, over those of a copy of the bfloat16 matrix."""

    def value(case: Case, figures: Figures) -> float:
        dense = 2 * case.n * case.k
        return _speed(ours, "copy")(case, figures) * (dense + case.packed_bytes) / (2 * dense)

    return value


def _scratch(contender: str, unit: Callable[[Case], float]) -> Value:
    return lambda case, figures: figures[contender]["scratch_bytes"] / unit(case)


def _seconds(contender: str) -> Value:
    return lambda _, figures: _best(figures, contender) / 1e6


def _within(
    *sets: str, m: tuple[int, int] = (1, 2**31), format: str = ""
) -> Callable[[Case], bool]:
    return lambda c: c.set in sets and m[0] <= c.m <= m[1] and format in ("", c.format)


def _layer_bytes(case: Case) -> int:
    return 2 * case.n * case.k


_OURS, _BF16 = "ours ours:prepared", "dense cublas"
_ALL, _GEMV, _MX = _within(*STANDARD), _within("gemv"), _within(*STANDARD, format="mxfp4")
_LARGE = _within(*STANDARD, m=(1024, 2**31))
_LARGE_MX = _within(*STANDARD, m=(1024, 2**31), format="mxfp4")

GPU_GOALS = (
    Goal("gemv over bf16", _GEMV, _speed(_OURS, _BF16), 2),
    Goal("gemv with FP4 activations over bf16", _GEMV, _speed("ours:fp4", _BF16), 2),
    Goal("over scaled_dot", _ALL, _speed(_OURS, "scaled_dot"), 1),
    Goal("FP4 activations over scaled_dot", _ALL, _speed("ours:fp4", "scaled_dot"), 1),
    Goal(
        "M <= 16, 30 MB or more: of the read floor",
        lambda c: _ALL(c) and c.m <= 16 and c.packed_bytes >= 30e6,
        _speed(_OURS, "floor"),
        0.85,
    ),
    Goal("over Humming", _ALL, _speed(_OURS, "humming"), 1 / 1.03),
    Goal("over Humming, geometric mean", _ALL, _speed(_OURS, "humming"), 1.25, mean=True),
    Goal("FP8 activations over Humming's", _MX, _speed("ours:fp8", "humming:fp8"), 1 / 1.03),
    Goal("M <= 128 over bf16", _within(*STANDARD, m=(1, 128)), _speed(_OURS, _BF16), 1),
    Goal("M >= 1024 over bf16", _LARGE, _speed(_OURS, _BF16), 0.95),
    Goal("M >= 1024, MXFP4 by FP8 over bf16", _LARGE_MX, _speed("ours:fp8", _BF16), 1.6),
    Goal("M >= 1024, MXFP4 by FP4 over bf16", _LARGE_MX, _speed("ours:fp4", _BF16), 1.6),
    Goal("plain time over prepared", _ALL, _speed("ours:prepared", "ours"), 1.15, at_most=True),
    Goal(
        "M <= 256: scratch, in dense weights",
        _within(*STANDARD, m=(1, 256)),
        _scratch("ours", _layer_bytes),
        0.99,
        at_most=True,
    ),
    Goal("M > 256: scratch, in dense weights", _LARGE, _scratch("ours", _layer_bytes), 1.01, True),
    Goal("scratch, MB", _ALL, _scratch("ours", lambda _: 1e6), 256, at_most=True),
    Goal("quantize, of memory speed", _within("convert"), _of_copy("ours:to-fp4"), 0.8),
    Goal("quantize, global scale given", _within("convert"), _of_copy("ours:to-fp4-given"), 0.8),
    Goal("dequantize, of memory speed", _within("convert"), _of_copy("ours:from-fp4"), 0.8),
    Goal("first call, empty cache, s", _within("latency"), _seconds("ours:cold"), 5, True),
    Goal("first call, warm cache, s", _within("latency"), _seconds("ours:warm"), 0.3, True),
    Goal("forward and backward over bf16", _within("backward"), _speed("ours", "dense"), 0.9),
    Goal("scan time over unrolled", _within("scan"), _speed("ours", "ours:scan"), 1.15, True),
    Goal(
        "scan: scratch, in one layer's dense weights",
        _within("scan"),
        _scratch("ours:scan", _layer_bytes),
        1,
        at_most=True,
    ),
    Goal(
        "experts, few rows over bf16", _within("experts", m=(1, 64)), _speed("ours", "dense"), 2.5
    ),
    Goal("experts over bf16", _within("experts"), _speed("ours", "dense"), 1),
)

CPU_GOALS = (
    Goal("M = 1 over float32", _within("cpu", m=(1, 1)), _speed("ours", "dense"), 4),
    Goal("M = 512 over float32", _within("cpu", m=(512, 512)), _speed("ours", "dense"), 0.8),
)


def evaluate(goals: tuple[Goal, ...], results: Results) -> Iterator[dict[str, Any]]:
    """A verdict on each goal with figures in this run. One that lacks some is never "met"."""
    for goal in goals:
        values, failed = {}, 0
        for case, figures in results.items():
            if goal.applies(case):
                try:
                    values[f"{case.format} {case.shape}"] = goal.value(case, figures)
                except KeyError:
                    failed += any("failure" in f for f in figures.values())
        if not values:
            continue
        cases = len(values) + failed
        if goal.mean:
            values = {"geometric mean": statistics.geometric_mean(values.values())}
        sign = -1 if goal.at_most else 1
        worst = min(values, key=lambda name: sign * values[name])
        missed = [name for name, v in values.items() if sign * v < sign * goal.bound]
        yield {
            "goal": goal.text,
            "bound": f"{'<=' if goal.at_most else '>='} {goal.bound:.3g}",
            "worst": values[worst],
            "at": worst,
            "cases": cases,
            "missed": missed,
            "verdict": "missed" if missed else "incomplete" if failed else "met",
        }
