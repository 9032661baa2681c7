"""Configurations that between them reach every main loop and every way of dividing the work."""

from harness.forcing import Forced
from jax_fp4_kernels.cuda.gemm_sm80 import config as mma
from jax_fp4_kernels.cuda.gemm_sm90 import config as wgmma
from jax_fp4_kernels.cuda.gemv import plan as gemv
from jax_fp4_kernels.cuda.small_m import plan as small_m

GEMV = Forced(gemv.Config(3))
DECODE = Forced(small_m.Config(8, 32, 4))
ORDERED = Forced(wgmma.Config("ordered", 64, 128, 128, 64, 1, 1))
PERMUTED = Forced(wgmma.Config("permuted", 16, 128, 256, 64, 2, 2))
STREAM_K = Forced(wgmma.Config("permuted", 16, 64, 256, 64, 4, 1, "stream_k"), sm_count=7)
FP8 = Forced(wgmma.Config("fp8", 128, 128, 256, 256, 1, 1))
FP8_SUBTILES = Forced(wgmma.Config("fp8", 256, 128, 256, 256, 1, 1))
MMA = Forced(mma.Config(16, 128, 256, 4, 2, 4, 2, True), "ampere", sm_count=5)
FP8_HEIGHTS = Forced(wgmma.Config("fp8", 160, 128, 256, 256, 1, 1, "hybrid"), sm_count=5)
HEIGHTS = [
    FP8_HEIGHTS,
    Forced(wgmma.Config("permuted", 160, 128, 128, 32, 1, 1, "hybrid"), sm_count=5),
    Forced(wgmma.Config("ordered", 160, 128, 128, 32, 1, 1, "hybrid")),
    Forced(wgmma.Config("ordered", 256, 128, 128, 32, 1, 1, "hybrid"), sm_count=7),
    Forced(wgmma.Config("permuted", 160, 128, 128, 32, 1, 1, "hybrid"), sm_count=6),  # multicast
    Forced(wgmma.Config("permuted", 96, 192, 128, 32, 1, 1, "hybrid"), sm_count=5),
    Forced(wgmma.Config("permuted", 160, 192, 128, 32, 1, 1, "hybrid"), sm_count=6),  # multicast
]
MMA_WIDE = Forced(mma.Config(48, 128, 128, 4, 2, 2, 1, True), "ampere")

GEMVS = [GEMV, GEMV._replace(gpu="ampere"), GEMV._replace(gpu="blackwell")]
# One of each kernel, main loop and way of decoding.
EVERY_LOOP = [
    *GEMVS,
    DECODE,
    ORDERED,
    PERMUTED,
    STREAM_K,
    MMA,
    MMA_WIDE,
    MMA._replace(gpu="blackwell"),
]
EVERY_DIVISION = [
    *(forced for forced in EVERY_LOOP if forced not in GEMVS),
    Forced(small_m.Config(16, 32, 8), "ampere"),
    DECODE._replace(gpu="blackwell"),
    Forced(wgmma.Config("ordered", 256, 128, 128, 32, 1, 3)),
    Forced(wgmma.Config("ordered", 128, 64, 128, 32, 2, 1)),
    Forced(wgmma.Config("ordered", 72, 64, 128, 64, 2, 3)),
    Forced(wgmma.Config("ordered", 32, 64, 256, 64, 2, 1, "stream_k"), sm_count=5),
    Forced(wgmma.Config("permuted", 16, 64, 256, 64, 4, 1)),
    Forced(wgmma.Config("permuted", 8, 192, 256, 128, 1, 1, "stream_k")),
    Forced(wgmma.Config("permuted", 16, 256, 256, 64, 1, 1, "stream_k")),
    Forced(wgmma.Config("permuted", 24, 128, 256, 64, 2, 1, "stream_k")),
    Forced(wgmma.Config("permuted", 64, 64, 128, 64, 2, 3)),
    Forced(wgmma.Config("permuted", 96, 128, 128, 64, 1, 1, "hybrid")),
    Forced(mma.Config(8, 16, 512, 1, 8, 2, 1, False), "ampere"),
    Forced(mma.Config(24, 128, 256, 2, 4, 2, 1, True), "ampere"),
    Forced(mma.Config(64, 192, 128, 4, 1, 4, 2, True), "ampere"),
    Forced(mma.Config(104, 256, 128, 8, 1, 2, 1, True), "ampere", sm_count=3),
]
FP8_CONFIGS = [
    FP8,
    Forced(wgmma.Config("fp8", 208, 128, 256, 256, 1, 1, "hybrid"), sm_count=3),
    FP8_SUBTILES,
    Forced(wgmma.Config("fp8", 176, 128, 256, 256, 1, 1), sm_count=2),
    Forced(wgmma.Config("fp8", 256, 128, 256, 256, 1, 2)),
    Forced(wgmma.Config("fp8", 32, 64, 256, 256, 2, 2)),
    Forced(wgmma.Config("fp8", 16, 256, 256, 256, 1, 1)),
    Forced(wgmma.Config("fp8", 64, 64, 256, 256, 2, 1, "stream_k"), sm_count=5),
]
FP8_SUMS = 1e-3  # The tolerance of the FP8 tensor cores' sums, relative to the size of the terms.
