"""The `mma.sync` GEMM and its backward pass, for every NVIDIA GPU from sm_80 on."""
