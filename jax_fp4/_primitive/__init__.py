"""What every primitive shares: signatures, partitioning, and pieces of their rules."""
