"""Each device has its own fitted costs, and the H200's are the default."""

import dataclasses
import json
import runpy
import shutil
import sys
from pathlib import Path

import pytest

from jax_fp4_kernels.core import estimate
from jax_fp4_kernels.core.target import TARGETS

SCRIPTS = Path(__file__).parents[2] / "benchmarks" / "costs"
H200 = TARGETS["sm_90"]
H100 = dataclasses.replace(H200, device="NVIDIA H100 80GB HBM3")


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """A private folder of costs, which holds only the H200's."""
    shutil.copy(estimate.costs_path(H200.device), tmp_path)
    monkeypatch.setattr(estimate, "COSTS_FOLDER", tmp_path)
    estimate.costs.cache_clear()
    yield tmp_path
    estimate.costs.cache_clear()


def test_a_device_without_costs_uses_those_of_the_h200(folder):
    work = estimate.Estimate({"memory": 1000}, ())
    assert estimate.has_fitted_costs(H200) and not estimate.has_fitted_costs(H100)
    assert work.clocks(H100) == work.clocks(H200) > 0


def test_a_device_uses_its_own_costs_where_it_has_them(folder):
    (folder / "nvidia-h200.json").write_text('{"memory": 1, "launch": 100}')
    (folder / "nvidia-h100-80gb-hbm3.json").write_text('{"memory": 3}')
    work = estimate.Estimate({"memory": 10, "launch": 1}, ())
    assert estimate.has_fitted_costs(H100)
    assert (work.clocks(H200), work.clocks(H100)) == (110, 130)


def test_a_refit_for_another_card_writes_only_that_cards_file(folder, monkeypatch):
    pytest.importorskip("scipy")
    card, *rows = (SCRIPTS / "timings" / "h200.jsonl").read_text().splitlines()
    timings = folder / "h100.jsonl"
    timings.write_text("\n".join([card.replace(H200.device, H100.device), *rows[:3]]))
    before = estimate.costs_path(H200.device).read_text()
    monkeypatch.syspath_prepend(SCRIPTS)
    monkeypatch.setattr(sys, "argv", ["fit.py", str(timings)])
    runpy.run_path(str(SCRIPTS / "fit.py"), run_name="__main__")
    assert estimate.costs_path(H200.device).read_text() == before
    assert "memory" in json.loads(estimate.costs_path(H100.device).read_text())
