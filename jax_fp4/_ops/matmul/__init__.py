"""The products and their derivatives."""
