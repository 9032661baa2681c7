"""A program in another Bazel workspace that uses jax_fp4: `bazel run //:main`."""

import jax
import jax.numpy as jnp
import numpy as np

import jax_fp4

x = jnp.arange(128.0).reshape(2, 64)
w = jax_fp4.quantize(jnp.full((64, 3), 1.5), "mxfp4", axis=-2)
y = jax.jit(jax_fp4.matmul)(x, w)
np.testing.assert_array_equal(y, [[3024] * 3, [9168] * 3])
print(f"{y}\ncomputed by the {jax_fp4.explain(x, w).kernel} kernel of {jax_fp4.__file__}")
