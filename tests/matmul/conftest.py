import math

import numpy as np
import pytest

import oracle
from jax_fp4._arrays.array import assemble
from jax_fp4._backend import fallback


@pytest.fixture
def random_weights():
    """Makes an NVFP4 array with blocks along any axes, and a global scale per stored matrix."""

    def make(seed, shape, axis):
        axes = tuple(int(i) - len(shape) for i in np.atleast_1d(axis))
        outer = [size for i, size in enumerate(shape, -len(shape)) if i not in axes]
        stored = (*outer, math.prod(shape[i] for i in axes))
        return assemble(*oracle.random_parts(seed, stored, "nvfp4"), "nvfp4", shape, axes)

    return make


@pytest.fixture(autouse=True)
def nothing_reported_yet(monkeypatch):
    monkeypatch.setattr(fallback, "_reported", set())
