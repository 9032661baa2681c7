"""The GPU kernels of jax_fp4: from a problem and a target to a launch plan.

This layer knows GPUs and no JAX. It is private to jax_fp4.
"""

__version__ = "0.3.0"  # The one source: pyproject.toml and `jax_fp4` read it.
