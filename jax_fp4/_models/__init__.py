"""Whole models: pytrees of parameters and Flax layers."""
