"""GPU MODE's three FP4 tasks, each as one jitted function of the task's own inputs.

    python examples/gpu_mode.py

It makes inputs in each task's layouts, runs on the default device, and compares the results with
NumPy at the task's tolerance. `python -m jax_fp4 bench` times the tasks' benchmark shapes.

The NVIDIA tasks put the batch axis L last in their shapes but first in memory, which a JAX array
cannot do. Where a copy matters, keep L first and leave out `batch_first`.
"""

import jax
import jax.numpy as jnp
import numpy as np

import jax_fp4
from jax_fp4 import FP4Array, layouts


def batch_first(x: jax.Array) -> jax.Array:
    return jnp.moveaxis(x, -1, 0)


@jax.jit
def nvfp4_gemv(a: jax.Array, b: jax.Array, sfa: jax.Array, sfb: jax.Array) -> jax.Array:
    """Float16 `[M, 1, L]` from `a [M, K/2, L]` and the first row of `b [128, K/2, L]`."""
    matrix = FP4Array.from_parts(batch_first(a), batch_first(sfa), "nvfp4")
    vector = FP4Array.from_parts(batch_first(b[:1]), batch_first(sfb[:1]), "nvfp4")
    return jax_fp4.matmul(vector, matrix.mT, out_dtype=jnp.float16).transpose(2, 1, 0)


@jax.jit
def nvfp4_gemm(
    a: jax.Array, b: jax.Array, sfa_permuted: jax.Array, sfb_permuted: jax.Array
) -> jax.Array:
    """Float16 `[M, N, L]` from `a [M, K/2, L]`, `b [N, K/2, L]` and their 6-D scales."""
    x = FP4Array.from_parts(batch_first(a), sfa_permuted, "nvfp4", layout="blocked")
    w = FP4Array.from_parts(batch_first(b), sfb_permuted, "nvfp4", layout="blocked")
    return jax_fp4.matmul(x, w.mT, out_dtype=jnp.float16).transpose(1, 2, 0)


@jax.jit
def amd_mxfp4_mm(a: jax.Array, b_shuffle: jax.Array, b_scale_sh: jax.Array) -> jax.Array:
    """Bfloat16 `[M, N]` from bfloat16 `a [M, K]`, quantised by aiter's rule, and shuffled `b`."""
    w = FP4Array.from_parts(b_shuffle, b_scale_sh, "mxfp4", layout="aiter")
    return jax_fp4.matmul(a, w.T, quantize_a=jax_fp4.Quantizer("mxfp4", scale_rule="even"))


def decode(data: np.ndarray, scales: np.ndarray) -> np.ndarray:
    """The float32 values of packed `[..., K/2]` bytes under plain float8 scales."""
    codes = np.stack([data & 15, data >> 4], axis=-1).reshape(*scales.shape, -1)
    values = codes.view(jnp.float4_e2m1fn).astype(np.float32) * scales.astype(np.float32)[..., None]
    return values.reshape(*data.shape[:-1], -1)


def nvidia_operand(
    rng: np.random.Generator, rows: int, k: int, batch: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Data, scales and 6-D scales as the tasks give them, and the values `[L, rows, K]`."""
    data = rng.integers(0, 256, (batch, rows, k // 2), np.uint8)
    scales = rng.choice([0, 0.25, 0.5, 1], (batch, rows, k // 16)).astype(jnp.float8_e4m3fn)
    permuted = scales.reshape(batch, rows // 128, 4, 32, k // 64, 4).transpose(3, 2, 1, 5, 4, 0)
    return data.transpose(1, 2, 0), scales.transpose(1, 2, 0), permuted, decode(data, scales)


def check_gemv(rng: np.random.Generator, m: int, k: int, batch: int) -> None:
    a, sfa, _, a_values = nvidia_operand(rng, m, k, batch)
    b, sfb, _, b_values = nvidia_operand(rng, 128, k, batch)
    want = (a_values @ b_values[:, :1].mT).transpose(1, 2, 0)
    report(f"nvfp4_gemv    M={m} K={k} L={batch}", nvfp4_gemv(a, b, sfa, sfb), want, 1e-3)


def check_gemm(rng: np.random.Generator, m: int, n: int, k: int) -> None:
    a, _, sfa_permuted, a_values = nvidia_operand(rng, m, k, 1)
    b, _, sfb_permuted, b_values = nvidia_operand(rng, n, k, 1)
    got = nvfp4_gemm(a, b, sfa_permuted, sfb_permuted)
    report(
        f"nvfp4_gemm    M={m} N={n} K={k}", got, (a_values @ b_values.mT).transpose(1, 2, 0), 1e-3
    )


def check_amd(rng: np.random.Generator, m: int, n: int, k: int) -> None:
    a, b = (rng.standard_normal((rows, k), np.float32).astype(jnp.bfloat16) for rows in (m, n))
    a_q, b_q = (jax_fp4.quantize(x, "mxfp4", scale_rule="even") for x in (a, b))
    got = amd_mxfp4_mm(a, layouts.shuffle_weights(b_q.data), layouts.shuffle_scales(b_q.scales))
    a_values, b_values = (
        decode(np.asarray(q.data), np.asarray(q.scales).view(jnp.float8_e8m0fnu))
        for q in (a_q, b_q)
    )
    report(f"amd-mxfp4-mm  M={m} N={n} K={k}", got, a_values @ b_values.T, 1e-2)


def report(name: str, got: jax.Array, want: np.ndarray, tolerance: float) -> None:
    np.testing.assert_allclose(
        np.asarray(got, np.float32), want, tolerance, tolerance, err_msg=name
    )
    print(f"{name}: within {tolerance} on {jax.devices()[0].device_kind}")


if __name__ == "__main__":
    generator = np.random.default_rng(0)
    check_gemv(generator, 512, 1536, 2)
    check_gemm(generator, 128, 3072, 1536)
    check_amd(generator, 16, 3072, 1536)
