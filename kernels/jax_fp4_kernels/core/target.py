"""The GPUs that kernels are compiled for."""

import enum
from dataclasses import dataclass, replace


class Feature(enum.Flag):
    """Instructions that only some GPUs have. Kernels test for these, and not for a GPU's name."""

    NONE = 0
    MMA_SYNC = enum.auto()  # bfloat16 `mma.sync`, `ldmatrix` and `cp.async`
    CVT_E4M3 = enum.auto()
    MUL_BF16 = enum.auto()
    PDL = enum.auto()  # programmatic dependent launch
    CLUSTERS = enum.auto()
    WGMMA = enum.auto()
    CVT_E2M1 = enum.auto()
    SCALED_MMA = enum.auto()  # FP4 operands with block scales
    TCGEN05 = enum.auto()
    MFMA = enum.auto()
    WMMA = enum.auto()
    TMA = enum.auto()
    FP8_MMA = enum.auto()  # on AMD GPUs; NVIDIA's have it together with CVT_E4M3
    FP8_FNUZ = enum.auto()  # E4M3 has a bias of 8, and NaN in place of -0


@dataclass(frozen=True)
class Target:
    """A GPU.

    Attributes:
        name: its architecture, such as "sm_90" or "gfx950".
        device: its model, such as "NVIDIA H200".
        sm_count: SMs or compute units. It steers how work is split, never whether the result is
            right.
        shared_bytes: the most shared memory that one block may use.
        bytes_per_clock: an SM's share of the memory bandwidth, by the data sheet.
        fma_per_clock: an SM's dense 16-bit multiply-adds into float32, by the data sheet.
    """

    name: str
    device: str
    sm_count: int
    shared_bytes: int
    bytes_per_clock: float
    fma_per_clock: int
    features: Feature

    @property
    def platform(self) -> str:
        return "cuda" if self.name.startswith("sm_") else "rocm"

    @property
    def has_bfloat16_mma(self) -> bool:
        return bool(self.features & (Feature.MMA_SYNC | Feature.MFMA | Feature.WMMA))

    def has(self, features: Feature) -> bool:
        return features in self.features

    def as_ampere(self) -> "Target":
        """This GPU with no more than an A100's instructions and shared memory."""
        a100 = TARGETS["sm_80"]
        shared_bytes = min(self.shared_bytes, a100.shared_bytes)
        return replace(self, shared_bytes=shared_bytes, features=self.features & a100.features)


_KIB = 1024
_AMPERE = Feature.MMA_SYNC
_ADA = _AMPERE | Feature.CVT_E4M3
_SINCE_HOPPER = _ADA | Feature.MUL_BF16 | Feature.PDL | Feature.CLUSTERS | Feature.TMA
_FP4 = Feature.CVT_E2M1 | Feature.SCALED_MMA
_BLACKWELL = _SINCE_HOPPER | _FP4
_TCGEN05 = _BLACKWELL | Feature.TCGEN05
_CDNA3 = Feature.MFMA | Feature.FP8_MMA | Feature.FP8_FNUZ
_CDNA4 = Feature.MFMA | Feature.FP8_MMA | _FP4

# The flagship of each architecture. An attached device brings its own model and count of SMs.
TARGETS = {
    target.name: target
    for target in (
        Target("sm_75", "Tesla T4", 40, 64 * _KIB, 5.0, 512, Feature.NONE),
        Target("sm_80", "NVIDIA A100", 108, 163 * _KIB, 13.4, 1024, _AMPERE),
        Target("sm_86", "NVIDIA GeForce RTX 3090 Ti", 84, 99 * _KIB, 6.5, 256, _AMPERE),
        Target("sm_87", "Orin", 16, 163 * _KIB, 9.8, 1024, _AMPERE),
        Target("sm_89", "NVIDIA L40S", 142, 99 * _KIB, 2.4, 512, _ADA),
        Target("sm_90", "NVIDIA H200", 132, 227 * _KIB, 18.4, 2048, _SINCE_HOPPER | Feature.WGMMA),
        Target("sm_100", "NVIDIA B200", 148, 227 * _KIB, 27.5, 4096, _TCGEN05),
        Target("sm_103", "NVIDIA B300", 160, 227 * _KIB, 25.4, 4096, _TCGEN05),
        Target("sm_110", "NVIDIA Thor", 20, 227 * _KIB, 8.7, 4096, _TCGEN05),
        Target("sm_120", "NVIDIA GeForce RTX 5090", 170, 99 * _KIB, 4.4, 256, _BLACKWELL),
        Target("sm_121", "NVIDIA GB10", 48, 99 * _KIB, 2.3, 512, _BLACKWELL),
        Target("gfx90a", "AMD Instinct MI250X", 110, 64 * _KIB, 8.8, 512, Feature.MFMA),
        Target("gfx942", "AMD Instinct MI300X", 304, 64 * _KIB, 8.3, 1024, _CDNA3),
        Target("gfx950", "AMD Instinct MI355X", 256, 160 * _KIB, 13.0, 2048, _CDNA4),
        Target("gfx1100", "AMD Radeon RX 7900 XTX", 96, 64 * _KIB, 4.0, 256, Feature.WMMA),
        Target("gfx1201", "AMD Radeon RX 9070 XT", 64, 64 * _KIB, 3.4, 512, Feature.WMMA),
    )
}
