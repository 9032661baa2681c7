"""What is fixed when the GEMV is compiled. Sizes, layouts and global scales are arguments."""

from dataclasses import dataclass

MAX_WARPS = 8


@dataclass(frozen=True)
class Variant:
    """One binary of the GEMV.

    Attributes:
        hardware_decode: whether to use Blackwell's FP4 conversion instruction.
        block_n: the columns of the result that one thread block computes.
        chunk: the scale blocks in one load: 2, or 1 if K has an odd number of them, which leaves
            the columns unaligned.
    """

    hardware_decode: bool
    block_n: int
    chunk: int
    out_dtype: str
    bias_dtype: str | None
