"""The weights that only the few-row kernel can read, on a Hopper GPU, against the oracle."""

import pytest

import oracle
from harness.configs import (
    DECODE,
)
from harness.forcing import each

pytestmark = pytest.mark.gpu


@each(DECODE)
@pytest.mark.parametrize("format, layout, k", [("nvfp4", "plain", 1168), ("mxfp4", "aiter", 1184)])
def test_rows_that_only_the_decode_kernel_reads(run_forced, format, layout, k):
    x, xv = oracle.random_dense(0, (11, k))
    w, wv = oracle.random_fp4(1, (45, k), format, layout=layout)
    oracle.assert_product(run_forced(x, w.T), xv, wv.T)
