"""`quantize`, `dequantize` and `prepare`."""
