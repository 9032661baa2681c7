"""What every primitive shares: signatures, partitioning, and the rules of transformations."""
