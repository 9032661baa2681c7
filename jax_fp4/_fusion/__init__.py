"""Finds the arithmetic around products that can run inside their launches."""
