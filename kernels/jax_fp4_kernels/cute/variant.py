"""What is fixed when the GEMV is compiled. Sizes, layouts and global scales are arguments."""

from dataclasses import dataclass

MAX_WARPS = 8


@dataclass(frozen=True)
class Variant:
    """One binary of the GEMV.

    Attributes:
        rows: rows of `b` to a thread block.
        chunk: blocks of 16 to a load: 2, or 1 where rows do not start on 16 bytes.
    """

    hardware_decode: bool
    rows: int
    chunk: int
    out_dtype: str
    bias_dtype: str | None
