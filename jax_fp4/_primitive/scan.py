"""Says why `lax.scan` cannot slice an NVFP4 array whose global scale is a scalar.

JAX reads `shape[0]` of each leaf before any code of ours runs, and raises a bare IndexError. The
scalar cannot be given an axis, since users have stored these leaves.
"""

from collections.abc import Sequence

import jax

from jax_fp4._backend import private_jax


def _refuse_scalar_global_scale(leaves: Sequence[jax.Array]) -> None:
    types = [jax.typeof(leaf) for leaf in leaves]
    for data, scales, global_scale in zip(types, types[1:], types[2:], strict=False):
        dtypes = data.dtype.name, scales.dtype.name, global_scale.dtype.name
        is_nvfp4 = dtypes == ("uint8", "uint8", "float32") and data.size <= 8 * scales.size
        if is_nvfp4 and global_scale.ndim == 0:
            raise ValueError(
                f"scan cannot slice the FP4Array whose `data` has shape {data.shape}: its "
                "`global_scale` is a scalar, since it has no batch axis before the block axis and "
                "the rows. Make one with jax_fp4.stack, move another axis to the front with "
                "w.transpose(...), or call the function through jax_fp4.intercept, where every "
                "axis is the dense one's."
            ) from None


private_jax.on_scan_of_a_scalar(_refuse_scalar_global_scale)
