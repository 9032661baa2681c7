"""Every problem in plain XLA: kernels must match these, and they run if no kernel can."""
