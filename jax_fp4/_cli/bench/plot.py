"""Draws the benchmark's figures as speeds relative to dense weights."""

import collections
import functools
import statistics
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from jax_fp4._cli.bench.cases import CONTENDERS, Case
from jax_fp4._cli.bench.report import DENSE, Results, fastest, with_shared_dense

# For each line or group of bars, its name and then its speed at each place along the axis.
Series = Mapping[str, Mapping[Any, float]]


def draw(path: Path, device: str, results: Results) -> bool:
    """Draws a panel for each comparison that `results` hold, and says whether there was one."""
    from matplotlib.figure import Figure

    panels = list(_panels(with_shared_dense(results)))
    if not panels:
        return False
    figure = Figure(figsize=(5.5 * len(panels), 4.4), layout="constrained")
    grid = figure.subplots(1, len(panels), sharey=True, squeeze=False)[0]
    colors: dict[str, str] = collections.defaultdict(lambda: f"C{len(colors)}")
    for axes, (title, fill) in zip(grid, panels, strict=True):
        fill(axes, colors)
        axes.axhline(1, color="black", linewidth=0.8)
        axes.set(title=title, axisbelow=True)
        axes.grid(axis="y", alpha=0.3)
        axes.legend(fontsize="small", ncols=2, loc="upper center")
    grid[0].set(ylabel="times as fast as dense", ylim=(0, 1.15 * grid[0].get_ylim()[1]))
    figure.suptitle(device)
    figure.savefig(path, dpi=120)
    return True


def _panels(results: Results) -> Iterator[tuple[str, Callable[..., None]]]:
    groups: dict[str, dict[Case, Any]] = {}
    for case, figures in results.items():
        title = {
            "wide": "Public models' layers, geometric mean",
            "decode": "Decoder layers, one token",
            "prefill": "Decoder layers, a prompt",
        }.get(case.set)
        if case.set in ("sweep", "cpu", "custom"):
            title = f"{case.format.upper()}, N = {case.n}, K = {case.k}"
            title += f", L = {case.batch}" * (case.batch > 1)
        if title and fastest(figures, DENSE):
            groups.setdefault(title, {})[case] = figures
    for title, group in groups.items():
        if next(iter(group)).set in ("decode", "prefill"):
            series = _speeds(group, lambda case: (case.label, case.m), by_format=True)
            if series:
                yield title, functools.partial(_bars, series)
        elif len({case.m for case in group}) > 1 and (series := _speeds(group, lambda c: c.m)):
            yield title, functools.partial(_lines, series)


def _speeds(results: Results, place: Callable[[Case], Any], by_format: bool = False) -> Series:
    """The geometric mean of each contender's speeds over the cases that share a place."""
    ratios: dict[str, dict[Any, list[float]]] = {}
    for name in (name for name in CONTENDERS if name not in (*DENSE, "floor")):
        for case, figures in results.items():
            if (time := fastest(figures, [name])) and (dense := fastest(figures, DENSE)):
                label = f"{name}, {case.format.upper()}" if by_format else name
                ratios.setdefault(label, {}).setdefault(place(case), []).append(dense / time)
    return {
        label: {at: statistics.geometric_mean(some) for at, some in by_place.items()}
        for label, by_place in ratios.items()
    }


def _lines(series: Series, axes: Any, colors: Mapping[str, str]) -> None:
    for name, speeds in series.items():
        style = "o-" if name.startswith("ours") else ".--"
        axes.plot(*zip(*sorted(speeds.items()), strict=True), style, label=name, color=colors[name])
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:.0f}")
    axes.set(xlabel="rows, M")


def _bars(series: Series, axes: Any, colors: Mapping[str, str]) -> None:
    places = list(dict.fromkeys(at for speeds in series.values() for at in speeds))
    width = 0.8 / len(series)
    for i, (name, speeds) in enumerate(series.items()):
        centres = [places.index(at) - 0.4 + (i + 0.5) * width for at in speeds]
        axes.bar(centres, list(speeds.values()), width, label=name, color=colors[name])
    models = [model for model, _ in places]
    axes.set_xticks(range(len(places)), labels=[m for _, m in places])
    middles = {m: models.index(m) + (models.count(m) - 1) / 2 for m in models}
    names = axes.secondary_xaxis(-0.08)
    names.set_xticks(list(middles.values()), labels=list(middles))
    names.tick_params(length=0)
    names.spines["bottom"].set_visible(False)
    names.set_xlabel("tokens in a step, by model")
