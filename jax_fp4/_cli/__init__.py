"""The commands of `python -m jax_fp4`."""
