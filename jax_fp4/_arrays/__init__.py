"""FP4 arrays: their bits, layouts and placement."""
