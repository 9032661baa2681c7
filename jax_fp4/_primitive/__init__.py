"""What every primitive shares: signatures, partitioning, and JAX's private names."""
