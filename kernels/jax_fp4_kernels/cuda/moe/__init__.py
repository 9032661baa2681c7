"""Whole MLP and expert layers as one plan."""
