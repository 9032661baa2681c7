"""The GEMV, which multiplies one row at a time: `hopper_gemv` and `ampere_gemv`."""
