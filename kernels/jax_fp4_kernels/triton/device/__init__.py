"""Device code. These modules import Triton, so only `compiler` loads them, on a cache miss."""
