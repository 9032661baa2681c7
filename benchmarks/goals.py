"""Holds the project's speed goals against one run of `python -m jax_fp4 bench --json FILE`.

python benchmarks/goals.py FILE [--ampere] [--before EARLIER_FILE]
"""

import argparse
import json
import statistics
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from tabulate import tabulate

from jax_fp4._cli.bench.cases import STANDARD, WIDE_ROWS, Case
from jax_fp4._cli.bench.report import Figures, Results, fastest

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
    if (time := fastest(figures, names.split())) is None:
        raise KeyError(names)
    return time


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

_HUMMING = _speed(_OURS, "humming")


def _layers(model: str, m: tuple[int, int] = (1, 2**31)) -> Callable[[Case], bool]:
    return lambda case: _within("layers", m=m)(case) and case.label == model


GPU_GOALS = (
    Goal("wide and experts over Humming", _within("wide", "experts"), _HUMMING, 0.97),
    Goal("wide, M <= 128 over Humming", _within("wide", m=(1, 128)), _HUMMING, 1.35, mean=True),
    Goal("wide, M to 512 over bf16", _within("wide", m=(129, 512)), _speed(_OURS, _BF16), 0.9),
    Goal("wide: time over more rows'", _within("wide"), _speed("taller", _OURS), 1.05, True),
    Goal("time over the earlier run's", lambda _: True, _speed("before", _OURS), 1.03, True),
    Goal(
        "experts from 16 tokens over Humming",
        lambda c: c.set == "experts" and c.m >= 16 * c.chosen,
        _HUMMING,
        1.15,
        mean=True,
    ),
    *(
        Goal(f"mlp, M = {m} over bf16", _layers("Llama-3-8B", (m, m)), _speed("ours", _BF16), bound)
        for m, bound in ((1, 2.6), (16, 2.1), (64, 1.85))
    ),
    *(
        Goal(f"moe over composed, {model}", _layers(model), _speed("ours", "ours:composed"), bound)
        for model, bound in (("gpt-oss-20b", 1.25), ("Qwen3-30B-A3B", 1.45))
    ),
    Goal("float16 over bfloat16", _ALL, _speed("ours:float16", "ours"), 0.95),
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
    Goal("experts, few rows over bf16", _within("experts", m=(1, 64)), _speed("ours", _BF16), 2.5),
    Goal("experts over bf16", _within("experts"), _speed("ours", _BF16), 1),
)

AMPERE_GOALS = tuple(
    Goal(
        f"wide, 30 MB or more, M = {m} over bf16",
        lambda c, m=m: c.set == "wide" and c.m == m and c.packed_bytes >= 30e6,
        _speed(_OURS, _BF16),
        2.4 if m == 1 else 1.6 if m <= 16 else 1.1 if m <= 64 else 0.88 if m == 3000 else 0.55,
        mean=True,
    )
    for m in WIDE_ROWS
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


def read(file: Path) -> tuple[dict[str, Any], Results]:
    run = json.loads(file.read_text(encoding="utf-8"))
    results = {}
    for fields in run["cases"]:
        figures = fields.pop("contenders")
        results[Case(**fields)] = figures
    return run["machine"], results


def with_own_rivals(results: Results, before: Results) -> Results:
    """Adds two of our own times to each case: its least with more rows, and its earlier one."""

    def rivals(case: Case) -> Figures:
        taller = [f for c, f in results.items() if c.m > case.m and replace(c, m=case.m) == case]
        found = {}
        for name, runs in ("taller", taller), ("before", [before.get(case, {})]):
            if times := [time for figures in runs if (time := fastest(figures, _OURS.split()))]:
                found[name] = {"us": min(times)}
        return found

    return {case: figures | rivals(case) for case, figures in results.items()}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("file", type=Path)
    parser.add_argument("--ampere", action="store_true", help="the run had --kernel ampere")
    parser.add_argument("--before", type=Path, help="an earlier run on the same card")
    args = parser.parse_args()
    machine, results = read(args.file)
    results = with_own_rivals(results, read(args.before)[1] if args.before else {})
    goals = GPU_GOALS if "target" in machine else CPU_GOALS
    verdicts = list(evaluate(AMPERE_GOALS if args.ampere else goals, results))
    columns = ("goal", "bound", "worst", "at", "verdict")
    rows = [[*(v[c] for c in columns), f"{len(v['missed'])} of {v['cases']}"] for v in verdicts]
    print(tabulate(rows, [*columns, "misses"], "github", floatfmt=".3g"))
    return int(not verdicts or any(v["verdict"] != "met" for v in verdicts))


if __name__ == "__main__":
    sys.exit(main())
