"""`python -m jax_fp4 bench`."""
