"""The benchmark's figures as tables, JSON and a plot."""

import itertools
import json
import statistics
from collections.abc import Iterable, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from tabulate import tabulate

from jax_fp4._cli.bench.cases import CONTENDERS, Case
from jax_fp4_kernels.core.atomic import staged

Figures = Mapping[str, Mapping[str, Any]]
Results = Mapping[Case, Figures]

_FORMAT = 1
_RIVALS = {
    "dense": ("dense", "cublas"),
    "Humming": ("humming",),
    "by hand": ("ours:composed", "ours:by-hand"),
    "baseline": ("baseline",),
}
_BY_ROWS = ("wide", "decode")  # These sets are also summarised for each M.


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


def speedups(results: Results, earlier: Results) -> str:
    """How many times as fast `ours` is as each rival, and as `ours` in an `earlier` run."""
    groups: dict[tuple[str, int], list[Figures]] = {}
    for case, figures in results.items():
        baseline = {"baseline": earlier.get(case, {}).get("ours", {})}
        for m in (0, case.m) if case.set in _BY_ROWS else (0,):
            groups.setdefault((case.set, m), []).append({**figures, **baseline})

    def cell(group: list[Figures], rivals: Iterable[str]) -> str:
        pairs = ((fastest(figures, rivals), fastest(figures, ["ours"])) for figures in group)
        ratios = [theirs / ours for theirs, ours in pairs if theirs and ours]
        if not ratios:
            return ""
        mean = statistics.geometric_mean(ratios)
        return f"{mean:.2f} ({min(ratios):.2f} to {max(ratios):.2f}; {len(ratios)})"

    rows = [
        [f"{name}, M = {m}" if m else name, *(cell(group, r) for r in _RIVALS.values())]
        for (name, m), group in sorted(groups.items())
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


def read_json(path: Path) -> Results:
    try:
        results = {}
        for fields in json.loads(path.read_text(encoding="utf-8"))["cases"]:
            figures = fields.pop("contenders")
            results[Case(**fields)] = figures
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"{path} is not a file from `bench --json`: {error!r}") from None
    return results


def plot(path: Path, device: str, results: Results) -> bool:
    """Draws speed against M for each weight shape timed at several M, and says if there was one."""
    from matplotlib.figure import Figure

    curves: dict[tuple[str, int, int, int], dict[int, Figures]] = {}
    for case, figures in results.items():
        if case.set in ("sweep", "cpu", "custom") and "us" in figures.get("dense", {}):
            curves.setdefault(_weights(case), {})[case.m] = figures
    curves = {weights: by_m for weights, by_m in curves.items() if len(by_m) > 1}
    if not curves:
        return False
    figure = Figure(figsize=(5.5 * len(curves), 4.4), layout="constrained")
    panels = figure.subplots(1, len(curves), sharey=True, squeeze=False)[0]
    for axes, ((format, _, n, k), by_m) in zip(panels, curves.items(), strict=True):
        for color, name in enumerate(c for c in CONTENDERS if c not in ("dense", "floor")):
            ms = [m for m in sorted(by_m) if "us" in by_m[m].get(name, {})]
            if ms:
                speeds = [by_m[m]["dense"]["us"] / by_m[m][name]["us"] for m in ms]
                style = "o-" if name.startswith("ours") else ".--"
                axes.plot(ms, speeds, style, color=f"C{color}", label=name)
        axes.axhline(1, color="black", linewidth=0.8)
        axes.set_xscale("log", base=2)
        axes.set_xticks(sorted(by_m), labels=map(str, sorted(by_m)))
        axes.set(xlabel="M", title=f"{format.upper()}, N = {n}, K = {k}")
        axes.grid(alpha=0.3)
        axes.legend(fontsize="small")
    panels[0].set(ylabel="times as fast as dense", ylim=(0, None))
    figure.suptitle(device)
    figure.savefig(path, dpi=120)
    return True


def _weights(case: Case) -> tuple[str, int, int, int]:
    return case.format, case.batch, case.n, case.k


def _cell(figure: Mapping[str, Any] | None) -> str:
    if figure is None:
        return ""
    if "failure" in figure:
        return "failed"
    return f"{figure['us']:.{1 if figure['us'] < 1000 else 0}f}"
