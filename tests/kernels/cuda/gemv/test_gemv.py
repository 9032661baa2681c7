"""The GEMV on a Hopper GPU, against the oracle. common/test_products.py also runs it."""

import ml_dtypes
import numpy as np
import pytest

import oracle
from harness.configs import (
    GEMVS,
)
from harness.forcing import Forced, each
from jax_fp4_kernels.cuda.gemv import plan as gemv

pytestmark = pytest.mark.gpu
each_format = pytest.mark.parametrize("format", oracle.FORMATS)


@each(*GEMVS, Forced(gemv.Config(1)), Forced(gemv.Config(16)))
@each_format
@pytest.mark.parametrize("m, n, k", [(1, 203, 2880), (2, 7, 64), (1, 130, 8192)])
def test_one_row_at_a_time(run_forced, format, m, n, k):
    x, xv = oracle.random_dense(0, (m, k))
    w, wv = oracle.random_fp4(1, (n, k), format, "row")
    bias = np.random.default_rng(2).standard_normal(n).astype(ml_dtypes.bfloat16)
    oracle.assert_product(run_forced(x, w.T, bias=bias), xv, wv.T, bias=bias)
