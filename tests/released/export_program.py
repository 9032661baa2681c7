"""Exports `program` for the CPU and Hopper. Run it with a release installed, and keep the file:

JAX_FP4_TARGET=sm_90 PYTHONPATH=tests python tests/released/export_program.py VERSION.exported
"""

import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import jax_fp4
import oracle

SIZES = np.int32([3, 0, 5])


def operands():
    """Each of the program's arguments, with its values in float64."""
    return {
        "x": oracle.random_dense(0, (8, 256)),
        "bias": oracle.random_dense(1, (128,)),
        "w": oracle.random_fp4(2, (128, 256), "nvfp4"),
        "experts": oracle.random_fp4(3, (3, 128, 256), "mxfp4"),
    }


def program(x, bias, w, experts):
    return {
        "row": jax_fp4.matmul(x[:1], w.T, out_dtype=jnp.float32),
        "rows": jax_fp4.matmul(x, w.T, bias=bias, out_dtype=jnp.float32),
        "grouped": jax_fp4.grouped_matmul(x, experts.mT, SIZES, out_dtype=jnp.float32),
        "dense": w.dequantize(jnp.float32),
    }


if __name__ == "__main__":
    jax.config.update("jax_traceback_in_locations_limit", 0)  # They would name local paths.
    arguments = [array for array, _ in operands().values()]
    exported = jax.export.export(jax.jit(program), platforms=["cpu", "cuda"])(*arguments)
    Path(sys.argv[1]).write_bytes(exported.serialize())
