"""examples/train.py, at its smallest."""

import runpy
import sys
from pathlib import Path

import pytest


def test_fp4_learns_as_bfloat16_does(monkeypatch, capsys, tmp_path):
    pytest.importorskip("matplotlib")
    pytest.importorskip("optax")
    (text := tmp_path / "text").write_text("the quick brown fox " * 4000)
    sizes = ["--steps=40", "--batch=1", "--width=32", "--layers=2"]
    files = [f"--text={text}", f"--plot={tmp_path / 'loss.png'}"]
    monkeypatch.setattr(sys, "argv", ["train.py", "mxfp4", *sizes, *files])
    runpy.run_path(str(Path(__file__).parents[2] / "examples/train.py"), run_name="__main__")
    dense, fp4 = (float(row.split()[1]) for row in capsys.readouterr().out.splitlines()[-2:])
    assert dense < 4 and fp4 != dense and fp4 == pytest.approx(dense, rel=0.1)  # From 5.5.
    assert (tmp_path / "loss.png").read_bytes().startswith(b"\x89PNG")
