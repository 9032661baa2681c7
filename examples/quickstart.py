"""Quantises a weight matrix to each FP4 format and multiplies by it, on any device."""

import jax
import jax.numpy as jnp

import jax_fp4


def main() -> None:
    x_key, w_key = jax.random.split(jax.random.key(0))
    x = jax.random.normal(x_key, (4, 2048), jnp.bfloat16)
    weights = jax.random.normal(w_key, (2048, 2048), jnp.bfloat16)
    dense = jnp.matmul(x, weights, preferred_element_type=jnp.float32)
    print(f"bfloat16 weights: {weights.nbytes / 1e6:.1f} MB")

    for format in "mxfp4", "nvfp4":
        w = jax_fp4.quantize(weights, format, axis=-2)  # Blocks run along K.
        y = jax.jit(jax_fp4.matmul)(x, w)  # The same as x @ w.

        exact = jnp.matmul(x, w.dequantize(), precision="highest")
        if not relative_error(y, exact) < jnp.finfo(y.dtype).eps:
            raise SystemExit("The product differs from x @ w.dequantize() by more than rounding.")
        print(
            f"{format} weights:    {w.nbytes / 1e6:.1f} MB, kernel {jax_fp4.explain(x, w).kernel}, "
            f"quantisation error {relative_error(y, dense):.1%}"
        )


def relative_error(y: jax.Array, reference: jax.Array) -> float:
    return float(jnp.linalg.norm(y - reference) / jnp.linalg.norm(reference))


if __name__ == "__main__":
    main()
