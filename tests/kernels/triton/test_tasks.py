"""`kernel="triton"` through the public call on a GPU, at the test shapes of GPU MODE's tasks."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_fp4
import oracle

pytestmark = pytest.mark.gpu

GEMV = [(128, 256, 1), (128, 1536, 1), (128, 3072, 1), (256, 7168, 1), (2432, 4608, 2)]
GEMV += [(384, 7168, 2), (512, 512, 2), (512, 4096, 2), (512, 1536, 2)]
GEMM = [(128, 256, 256), (128, 1536, 7168), (128, 3072, 1536), (256, 7168, 256), (256, 7168, 2048)]
GEMM += [(2304, 4608, 7168), (384, 7168, 2304), (512, 512, 7168), (512, 4096, 512)]
GEMM += [(512, 1536, 7168)]
MXFP4_MM = [(8, 2112, 7168), (16, 3072, 1536), (64, 3072, 1536), (256, 2880, 512)]


def matmul(a, b, **options):
    """The product, which must have the same bits when it is run again."""
    call = jax.jit(lambda a, b: jax_fp4.matmul(a, b.mT, kernel="triton", **options))
    first = np.asarray(call(a, b))
    np.testing.assert_array_equal(call(a, b), first)
    return first


@pytest.mark.parametrize(
    "batch,m,n,k", [(batch, 1, n, k) for n, k, batch in GEMV] + [(1, *shape) for shape in GEMM]
)
def test_nvfp4(batch, m, n, k):
    a, a_values = oracle.random_fp4(0, (batch, m, k), "nvfp4", layout="blocked")
    b, b_values = oracle.random_fp4(1, (batch, n, k), "nvfp4", layout="blocked")
    got = matmul(a, b, out_dtype=jnp.float32)
    oracle.assert_product(got, a_values, b_values.swapaxes(1, 2))


@pytest.mark.parametrize("m,n,k", MXFP4_MM)
def test_mxfp4(m, n, k):
    x, _ = oracle.random_dense(0, (m, k))
    w, values = oracle.random_fp4(1, (n, k), "mxfp4", layout="aiter")
    got = matmul(x, w, quantize_a=jax_fp4.Quantizer("mxfp4", scale_rule="even"))
    oracle.assert_product(got, oracle.quantized(x, "mxfp4", "even"), values.T, 2.0**-8)


def test_offsets_beyond_32_bits():
    experts, n, k = 130, 8192, 8192  # The last expert starts past 2^32 bytes.
    data, scales, _ = oracle.random_parts(0, (64, k), "mxfp4")
    w = jax_fp4.FP4Array.from_parts(
        jnp.pad(data[None], [(experts - 1, 0), (n - 64, 0), (0, 0)]),
        jnp.pad(scales[None], [(experts - 1, 0), (n - 64, 0), (0, 0)]),
        "mxfp4",
    )
    x, values = oracle.random_dense(1, (3, k))
    sizes = np.array([0] * (experts - 1) + [3], np.int32)
    got = jax_fp4.grouped_matmul(x, w.mT, sizes, out_dtype=jnp.float32, kernel="triton")
    oracle.assert_product(got[:, -64:], values, oracle.decode(data, scales, "mxfp4").T)
