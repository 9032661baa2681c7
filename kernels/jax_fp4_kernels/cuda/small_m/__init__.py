"""The kernel for a few rows, as in batched decoding: `hopper_decode` and `ampere_decode`."""
