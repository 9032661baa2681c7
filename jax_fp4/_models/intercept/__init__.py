"""Runs unmodified model code on FP4 weights, by interpreting its jaxpr."""
