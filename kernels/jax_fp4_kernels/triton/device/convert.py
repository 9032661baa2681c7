"""Conversions of whole operands. A program owns one BLOCK_ROWS x BLOCK_K tile of one matrix."""

import triton
import triton.language as tl

from jax_fp4_kernels.triton.device.formats import (
    decode_e4m3,
    decode_float32,
    decode_scales,
    split_terms,
    spread,
    truncate_to_bfloat16,
)
from jax_fp4_kernels.triton.device.layouts import (
    load_dense,
    load_fp4,
    load_global_scale,
    locate_tile,
    scale_offsets,
    store_dense,
)
from jax_fp4_kernels.triton.device.schedule import scheduled


@triton.jit
def to_bfloat16(
    out, x, matrices, rows, k, out_k,
    TERMS: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """Dense or E4M3 rows as bfloat16, padded with zeros to `out_k`.

    With two TERMS, it writes two stacks of matrices that add up to `x`.
    """
    matrix, row, step = locate_tile(rows, out_k, BLOCK_ROWS, BLOCK_K)
    tile = load_dense(x, matrix, row, row < rows, step, rows, k, BLOCK_K)
    if TERMS == 2:
        high, low = split_terms(tile.to(tl.float32))
        store_dense(out, high, matrix, row, step, rows, out_k)
        store_dense(out, low, matrices + matrix, row, step, rows, out_k)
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


@triton.jit
def block_scales(
    out, scales, schedule, rows, stored_rows, offset, blocks,
    LAYOUT: tl.constexpr, GROUP_STRIPS: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """Copies scales to NVIDIA's tiles of 128 x 4, padded with zeros. A strip is 128 rows of tiles.

    It takes `rows` of each matrix's `stored_rows`, from row `offset` on. With GROUP_STRIPS, each
    row tile of the `schedule` gets that many strips instead, so that every group starts a new
    strip. A program writes BLOCK_K scales of each row of one strip.
    """
    steps = tl.cdiv(blocks, BLOCK_K)
    strip, step = tl.program_id(0) // steps, tl.program_id(0) % steps
    if GROUP_STRIPS:
        _, first_row, end_row = scheduled(schedule, strip // GROUP_STRIPS)
        matrix, first_row = strip * 0, first_row + strip % GROUP_STRIPS * 128
    else:
        strips = tl.cdiv(rows, 128)
        matrix, first_row, end_row = strip // strips, strip % strips * 128, rows
    row, block = first_row + tl.arange(0, 128), step * BLOCK_K + tl.arange(0, BLOCK_K)
    scales += scale_offsets(matrix.to(tl.int64), offset + row, block, stored_rows, blocks, LAYOUT)
    plain = tl.load(scales, (row < end_row)[:, None] & (block < blocks)[None, :], 0)
    tiles = plain.reshape(4, 32, BLOCK_K // 4, 4).permute(2, 1, 0, 3).reshape(BLOCK_K // 4, 512)
    tile, across = step * (BLOCK_K // 4) + tl.arange(0, BLOCK_K // 4)[:, None], tl.cdiv(blocks, 4)
    out += (strip.to(tl.int64) * across + tile) * 512 + tl.arange(0, 512)[None, :]
    tl.store(out, tiles, tile < across)
