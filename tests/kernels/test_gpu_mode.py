import runpy
from pathlib import Path

import numpy as np
import pytest

EXAMPLE = Path(__file__).parents[2] / "examples" / "gpu_mode.py"


@pytest.mark.parametrize(
    ("task", "shape"), [("gemv", (256, 512, 2)), ("gemm", (128, 256, 256)), ("amd", (8, 64, 512))]
)
def test_each_task_meets_its_tolerance(task, shape, capsys):
    runpy.run_path(str(EXAMPLE))[f"check_{task}"](np.random.default_rng(0), *shape)
    assert "within" in capsys.readouterr().out
