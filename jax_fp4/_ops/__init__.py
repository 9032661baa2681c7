"""The operations, as JAX primitives with their rules."""
