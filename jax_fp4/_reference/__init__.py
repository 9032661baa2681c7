"""Every problem in plain XLA: what kernels must equal, and what runs where none does."""
