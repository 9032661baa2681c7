"""The benchmark's figures as tables and JSON."""

import itertools
import json
import statistics
from collections.abc import Iterable, Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from tabulate import tabulate

from jax_fp4._cli.bench.cases import CONTENDERS, Case
from jax_fp4_kernels.core.atomic import staged

Figures = Mapping[str, Mapping[str, Any]]
Results = Mapping[Case, Figures]

_FORMAT = 1
DENSE = ("dense", "cublas")
_RIVALS = {
    "dense": DENSE,
    "Humming": ("humming",),
    "by hand": ("ours:composed", "ours:by-hand"),
    "baseline": ("baseline",),
}
_BY_ROWS = ("wide", "decode", "fp8")  # These sets are also summarised for each M.


def line(case: Case, contender: str, figure: Mapping[str, Any]) -> str:
    outcome = figure.get("failure") or f"{figure['us']:.1f} us {figure.get('kernel', '')}"
    return f"{case.set} {case.format} {case.shape} {contender}: {outcome}".rstrip()


def tables(results: Results) -> str:
    """Microseconds per call, in a table for each set, and then the failures."""
    parts = []
    for name, group in itertools.groupby(results, key=lambda case: case.set):
        cases = list(group)
        columns = [c for c in CONTENDERS if any(c in results[case] for case in cases)]
        rows = [
            [f"{case.label} {case.shape}".strip(), case.format]
            + [_cell(results[case].get(c)) for c in columns]
            for case in cases
        ]
        table = tabulate(
            rows,
            [f"{name} ([L,]M,N,K)", "format", *columns],
            "github",
            disable_numparse=True,
            colalign=["left", "left", *["right"] * len(columns)],
        )
        parts.append(table)
    failures: dict[str, list[str]] = {}
    for case, figures in results.items():
        for contender, figure in figures.items():
            if "failure" in figure:
                where = f"{contender} on {case.format} {case.shape}"
                failures.setdefault(figure["failure"], []).append(where)
    parts += [f"Failed: {', '.join(where)}: {why}" for why, where in failures.items()]
    return "\n\n".join(["Microseconds per call, or per decoder layer:", *parts])


def fastest(figures: Figures, names: Iterable[str]) -> float | None:
    """The least time of those contenders, if any has one."""
    return min((figures[n]["us"] for n in names if "us" in figures.get(n, {})), default=None)


def with_shared_dense(results: Results) -> Results:
    """Fills in each missing dense time from the same case in another format."""
    timed = {replace(c, format=""): f for c, f in results.items() if fastest(f, DENSE)}
    return {
        case: {n: f for n, f in timed.get(replace(case, format=""), {}).items() if n in DENSE}
        | dict(figures)
        for case, figures in results.items()
    }


def speedups(results: Results, earlier: Results) -> str:
    """A table of our speed relative to each other contender, and to an `earlier` run."""
    groups: dict[tuple[str, str, int], list[Figures]] = {}
    for case, figures in with_shared_dense(results).items():
        for ours, variant in ("ours", ""), ("ours:fp8", f", {case.format} by FP8"):
            baseline = earlier.get(case, {}).get(ours, {})
            pair = {**figures, "ours": figures.get(ours, {}), "baseline": baseline}
            for m in (0, case.m) if case.set in _BY_ROWS else (0,):
                groups.setdefault((case.set, variant, m), []).append(pair)

    def cell(group: list[Figures], rivals: Iterable[str]) -> str:
        pairs = ((fastest(figures, rivals), fastest(figures, ["ours"])) for figures in group)
        ratios = [theirs / ours for theirs, ours in pairs if theirs and ours]
        if not ratios:
            return ""
        mean = statistics.geometric_mean(ratios)
        return f"{mean:.2f} ({min(ratios):.2f} to {max(ratios):.2f}; {len(ratios)})"

    rows = [
        [name + variant + f", M = {m}" * (m > 0), *(cell(group, r) for r in _RIVALS.values())]
        for (name, variant, m), group in sorted(groups.items())
    ]
    if not (rows := [row for row in rows if any(row[1:])]):
        return ""
    table = tabulate(rows, ["set", *_RIVALS], "github", disable_numparse=True)
    return f"Times as fast as each rival, in the geometric mean (range; cases):\n\n{table}"


def write_json(path: Path, about: Mapping[str, Any], results: Results) -> None:
    """Replaces the file whole, so that a run cut short leaves what it had measured."""
    cases = [asdict(case) | {"contenders": figures} for case, figures in results.items() if figures]
    document = {"version": _FORMAT, "machine": about, "cases": cases}
    with staged(path) as stage:
        stage.write_text(json.dumps(document, indent=1) + "\n", encoding="utf-8")


def read_json(path: Path) -> tuple[str, Results]:
    """The name of the device, and the figures."""
    try:
        document, results = json.loads(path.read_text(encoding="utf-8")), {}
        device = document["machine"]["device"]
        for fields in document["cases"]:
            figures = fields.pop("contenders")
            results[Case(**fields)] = figures
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"{path} is not a file from `bench --json`: {error!r}") from None
    return device, results


def _cell(figure: Mapping[str, Any] | None) -> str:
    if figure is None:
        return ""
    if "failure" in figure:
        return "failed"
    return f"{figure['us']:.{1 if figure['us'] < 1000 else 0}f}"
