"""Widening of whole operands. A program owns one BLOCK_ROWS x BLOCK_K tile of one matrix."""

import triton
import triton.language as tl

from jax_fp4_kernels.triton.device.formats import (
    INF_BITS,
    as_bits,
    decode_e4m3,
    decode_float32,
    decode_scales,
    spread,
    truncate_to_bfloat16,
)
from jax_fp4_kernels.triton.device.layouts import (
    load_dense,
    load_fp4,
    load_global_scale,
    locate_tile,
    store_dense,
)


@triton.jit
def to_bfloat16(
    out, x, rows, k, out_k, PAIR: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_K: tl.constexpr
):
    """Dense or E4M3 rows as bfloat16, padded with zeros to `out_k`.

    With PAIR, each matrix becomes two that add up to it: its leading 8 bits and the next 8.
    """
    matrix, row, step = locate_tile(rows, out_k, BLOCK_ROWS, BLOCK_K)
    tile = load_dense(x, matrix, row, row < rows, step, rows, k, BLOCK_K)
    if PAIR:
        tile = tile.to(tl.float32)
        high = truncate_to_bfloat16(tile)
        low = tl.where(as_bits(tile) & 0x7FFFFFFF == INF_BITS, 0.0, tile - high.to(tl.float32))
        store_dense(out, high, 2 * matrix, row, step, rows, out_k)
        store_dense(out, low, 2 * matrix + 1, row, step, rows, out_k)
    else:
        if tile.dtype == tl.uint8:
            tile = truncate_to_bfloat16(decode_e4m3(tile))
        store_dense(out, tile, matrix, row, step, rows, out_k)


@triton.jit
def dequantize(
    out, data, scales, global_scale, rows, k, blocks,
    SCALE_BLOCK: tl.constexpr, LAYOUT: tl.constexpr,
    BLOCK_ROWS: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    matrix, row, step = locate_tile(rows, k, BLOCK_ROWS, BLOCK_K)
    live = row < rows
    packed, scale = load_fp4(
        data, scales, matrix, row, live, step, rows, blocks, SCALE_BLOCK, LAYOUT, BLOCK_K
    )
    factor = load_global_scale(global_scale, matrix, row, live)
    values = decode_float32(packed) * spread(
        decode_scales(scale, SCALE_BLOCK) * factor[:, None], SCALE_BLOCK
    )
    store_dense(out, values, matrix, row, step, rows, k)
