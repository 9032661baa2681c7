"""The two FP4 formats. Everything that differs between them is a field of `Format`."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Format:
    """A block-scaled format whose elements are E2M1.

    Attributes:
        name: what users pass as `format`.
        block_size: the number of elements along K that share one scale.
        scale_dtype: the name of the scales' float8 type.
        nan_scale: the scale byte that marks a block as NaN.
        scale_rules: the ways to choose a block's scale. The first is the default.
        has_global_scale: whether the block scales have so little range that a float32 global
            scale goes with them.
    """

    name: str
    block_size: int
    scale_dtype: str
    nan_scale: int
    scale_rules: tuple[str, ...]
    has_global_scale: bool


MXFP4 = Format(
    name="mxfp4",
    block_size=32,
    scale_dtype="float8_e8m0fnu",
    nan_scale=0xFF,
    scale_rules=("floor", "rceil", "even", "mse"),
    has_global_scale=False,
)
NVFP4 = Format(
    name="nvfp4",
    block_size=16,
    scale_dtype="float8_e4m3fn",
    nan_scale=0x7F,
    scale_rules=("nearest", "mse"),
    has_global_scale=True,
)
FORMATS = {format.name: format for format in (MXFP4, NVFP4)}
