"""The kernels written in CUDA C++, which NVRTC compiles at first use."""
