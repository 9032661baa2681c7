"""`flax.serialization` keeps every kind of weight, and refuses a target that would misread one."""

import dataclasses
import subprocess
import sys

import jax
import numpy as np
import pytest

import jax_fp4
import oracle
from jax_fp4 import lora
from jax_fp4._arrays.adapted import DenseWeight
from models.intercepting import normal

serialization = pytest.importorskip("flax.serialization", exc_type=(ImportError, AttributeError))

SQUARE = oracle.random_fp4(0, (32, 32), "nvfp4")[0]
ADAPTED = lora.Adapted(SQUARE, normal(32, 4), normal(4, 32), 0.5)


def test_every_kind_of_weight_comes_back():
    tree = {
        "packed": [SQUARE, oracle.random_fp4(1, (2, 3, 40), "mxfp4")[0]],
        "adapted": dataclasses.replace(ADAPTED, base=DenseWeight(normal(32, 32))),
        "transformed": jax_fp4.Transformed(ADAPTED, input_scale=normal(32)),
        "factors alone": jax_fp4.partition(ADAPTED, include="lora_")[0],
    }
    got = serialization.from_bytes(jax.tree.map(np.zeros_like, tree), serialization.to_bytes(tree))
    jax.tree.map(lambda x, y: np.testing.assert_array_equal(x, y, strict=True), got, tree)


@pytest.mark.parametrize(
    ("saved", "target"),
    [(SQUARE, SQUARE.T), (ADAPTED, dataclasses.replace(ADAPTED, scale=2.0)), (normal(2), SQUARE)],
    ids=["axis", "alpha", "dense"],
)
def test_another_target_is_refused(saved, target):
    with pytest.raises(ValueError, match=r"target at \./w is .* but the saved state has"):
        serialization.from_bytes({"w": target}, serialization.to_bytes({"w": saved}))


def test_flax_may_be_imported_first():  # In the tests above, it is imported after jax_fp4.
    code = "import flax, jax_fp4; assert flax.serialization.is_serializable(jax_fp4.FP4Array)"
    subprocess.run([sys.executable, "-c", code], check=True)
