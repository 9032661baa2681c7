"""Operands and results past 2^31 elements, where a 32-bit offset wraps.

Rows repeat with a prime period, so a wrapped offset lands on other values, the oracle's work stays
small, and every element can be compared on the device.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_fp4
import oracle

pytestmark = pytest.mark.gpu

PERIOD = 61


@pytest.fixture(autouse=True)
def enough_memory():
    if jax.devices()[0].memory_stats()["bytes_limit"] < 24e9:
        pytest.skip("needs 24 GB of GPU memory")


def repeated(rows, count):
    return jax.jit(lambda x: x[jnp.arange(count) % PERIOD])(rows)


def repeated_fp4(format, rows, k):
    data, scales, factor = oracle.random_parts(0, (PERIOD, k), format)
    w = jax_fp4.FP4Array.from_parts(
        repeated(data, rows), repeated(scales, rows), format, global_scale=factor
    )
    return w, oracle.decode(data, scales, format, factor)


def assert_repeats(got, want, tolerance):
    @jax.jit
    def wrong_rows(got, want):
        rows, columns = (jnp.arange(n) % p for n, p in zip(got.shape, want.shape, strict=True))
        return jnp.sum(~jnp.all(abs(got - want[rows[:, None], columns]) <= tolerance, axis=1))

    assert wrong_rows(got, want.astype(np.float32)) == 0


@pytest.mark.parametrize(
    ("format", "m", "n", "k"),
    [
        ("nvfp4", 3, 2**18 + 200, 2**14),  # 2^32 weights, so that their bytes pass 2^31 too.
        ("mxfp4", 130, 2**18 + 200, 2**14),
        ("nvfp4", 2**17 + 70, 200, 2**14),  # The activations.
        ("mxfp4", 2**16 + 70, 2**15 + 8, 64),  # The result.
    ],
)
def test_product(format, m, n, k):
    a, a_values = oracle.random_dense(1, (PERIOD, k))
    w, w_values = repeated_fp4(format, n, k)
    want = a_values @ w_values.T
    got = jax.jit(jax_fp4.matmul)(repeated(a, m), w.T)
    assert got.shape == (m, n)
    assert_repeats(got, want, 2**-8 * np.abs(want).max())


@pytest.mark.parametrize("format", oracle.FORMATS)
def test_quantize_and_dequantize(format):
    x, _ = oracle.random_dense(2, (PERIOD, 2**14))
    data, scales, factor = oracle.quantize(x, format)
    w = jax_fp4.quantize(repeated(x, 2**17 + 70), format)
    assert_repeats(w.data, data, 0)
    assert_repeats(w.scales, scales, 0)
    want = oracle.decode(data, scales, format, factor)
    assert_repeats(w.dequantize(jnp.bfloat16), want, 2**-8 * np.abs(want).max())
