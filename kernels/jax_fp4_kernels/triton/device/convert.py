"""Conversions of whole operands. A program owns one TILE_ROWS x TILE_K tile of one matrix."""

import triton
import triton.language as tl

from jax_fp4_kernels.triton.device.formats import (
    INF_BITS,
    NAN_BITS,
    as_bits,
    as_float,
    blocks_and_amax,
    decode_e4m3,
    decode_float32,
    decode_scales,
    encode_e4m3,
    quantize_mxfp4,
    quantize_nvfp4,
    spread,
    truncate_to_bfloat16,
)
from jax_fp4_kernels.triton.device.layouts import (
    data_offsets,
    load_dense,
    load_fp4,
    load_global_scale,
    scale_offsets,
)


@triton.jit
def _locate(rows, k, TILE_ROWS: tl.constexpr, TILE_K: tl.constexpr):
    """This program's matrix, rows and step along K, when the grid covers `[matrices, rows, k]`."""
    across, down = tl.cdiv(k, TILE_K), tl.cdiv(rows, TILE_ROWS)
    band = tl.program_id(0) // across
    row = band % down * TILE_ROWS + tl.arange(0, TILE_ROWS)
    return (band // down).to(tl.int64), row, tl.program_id(0) % across


@triton.jit
def _store_dense(out, tile, matrix, row, step, rows, k):
    column = step * tile.shape[1] + tl.arange(0, tile.shape[1])
    out += ((matrix * rows + row) * k)[:, None] + column[None, :]
    tl.store(out, tile.to(out.dtype.element_ty), (row < rows)[:, None] & (column < k)[None, :])


@triton.jit
def to_bfloat16(
    out, x, rows, k, out_k, PAIR: tl.constexpr, TILE_ROWS: tl.constexpr, TILE_K: tl.constexpr
):
    """Dense or E4M3 rows as bfloat16, padded with zeros to `out_k`.

    With PAIR, each matrix becomes two that add up to it: its leading 8 bits and the next 8.
    """
    matrix, row, step = _locate(rows, out_k, TILE_ROWS, TILE_K)
    tile = load_dense(x, matrix, row, row < rows, step, rows, k, TILE_K)
    if PAIR:
        tile = tile.to(tl.float32)
        high = truncate_to_bfloat16(tile)
        low = tl.where(as_bits(tile) & 0x7FFFFFFF == INF_BITS, 0.0, tile - high.to(tl.float32))
        _store_dense(out, high, 2 * matrix, row, step, rows, out_k)
        _store_dense(out, low, 2 * matrix + 1, row, step, rows, out_k)
    else:
        if tile.dtype == tl.uint8:
            tile = truncate_to_bfloat16(decode_e4m3(tile))
        _store_dense(out, tile, matrix, row, step, rows, out_k)


@triton.jit
def dequantize(
    out, data, scales, global_scale, rows, k, blocks,
    BLOCK: tl.constexpr, LAYOUT: tl.constexpr, TILE_ROWS: tl.constexpr, TILE_K: tl.constexpr,
):  # fmt: skip
    matrix, row, step = _locate(rows, k, TILE_ROWS, TILE_K)
    live = row < rows
    packed, scale = load_fp4(
        data, scales, matrix, row, live, step, rows, blocks, BLOCK, LAYOUT, TILE_K
    )
    factor = load_global_scale(global_scale, matrix, row, live)
    values = decode_float32(packed) * spread(decode_scales(scale, BLOCK) * factor[:, None], BLOCK)
    _store_dense(out, values, matrix, row, step, rows, k)


@triton.jit
def quantize(
    data, scales, x, global_scale, rows, k, blocks, carry,
    data_rows, data_bytes, scale_rows, scale_columns,
    BLOCK: tl.constexpr, DATA_LAYOUT: tl.constexpr, SCALE_LAYOUT: tl.constexpr,
    TILE_ROWS: tl.constexpr, TILE_K: tl.constexpr,
):  # fmt: skip
    """Fills both arrays to their padded extents, of which the scales' are the larger."""
    matrix, row, step = _locate(scale_rows, scale_columns * BLOCK, TILE_ROWS, TILE_K)
    live = row < rows
    tile = load_dense(x, matrix, row, live, step, rows, k, TILE_K)
    if BLOCK == 32:
        packed, scale = quantize_mxfp4(tile, carry)
    else:
        factor = load_global_scale(global_scale, matrix, row, live)
        packed, scale = quantize_nvfp4(tile, factor[:, None])

    byte = step * (TILE_K // 2) + tl.arange(0, TILE_K // 2)
    data += data_offsets(matrix, row, byte, rows, blocks, BLOCK, DATA_LAYOUT)
    tl.store(data, packed, (row < data_rows)[:, None] & (byte < data_bytes)[None, :])

    block = step * (TILE_K // BLOCK) + tl.arange(0, TILE_K // BLOCK)
    PADDING: tl.constexpr = 127 if SCALE_LAYOUT == "aiter" else 0
    scale = tl.where(live[:, None] & (block < blocks)[None, :], scale, PADDING)
    scales += scale_offsets(matrix, row, block, rows, blocks, SCALE_LAYOUT)
    tl.store(scales, scale, (row < scale_rows)[:, None] & (block < scale_columns)[None, :])


@triton.jit
def find_scales(out, x, k, FINAL: tl.constexpr, TILE_K: tl.constexpr):
    """Each row's amax over its finite NVFP4 blocks, or if FINAL the global scale for that amax."""
    row = tl.program_id(0) + tl.arange(0, 1)
    largest = tl.zeros((1, TILE_K // 16), tl.int32)
    for step in range(tl.cdiv(k, TILE_K)):
        tile = load_dense(x, 0, row.to(tl.int64), row >= 0, step, 0, k, TILE_K)
        _, amax = blocks_and_amax(tile, 16)
        largest = tl.maximum(largest, tl.where(amax < INF_BITS, amax, 0))
    result = as_float(tl.max(largest, 1))
    if FINAL:
        # The floor keeps the quantiser's multiplier finite.
        result = tl.where(result == 0, 1.0, tl.maximum(tl.div_rn(result, 2688.0), 2.0**-120))
    tl.store(out + row, result)


@triton.jit
def quantize_fp8(out, scales, x, rows, k, TILE_K: tl.constexpr):
    """A row as E4M3 with the scale amax / 448, which is NaN if the row is not finite."""
    row = (tl.program_id(0) + tl.arange(0, 1)).to(tl.int64)
    largest = tl.zeros((1, TILE_K), tl.int32)
    for step in range(tl.cdiv(k, TILE_K)):
        tile = load_dense(x, 0, row, row >= 0, step, 0, k, TILE_K).to(tl.float32)
        largest = tl.maximum(largest, as_bits(tile) & 0x7FFFFFFF)
    amax = tl.max(largest, 1)
    finite = amax < INF_BITS
    scale = tl.maximum(tl.div_rn(as_float(amax), 448.0), 2.0**-126)
    scale = tl.where(finite & (amax > 0), scale, 1.0)
    tl.store(scales + row, as_float(tl.where(finite, as_bits(scale), NAN_BITS)))
    for step in range(tl.cdiv(k, TILE_K)):
        tile = load_dense(x, 0, row, row >= 0, step, 0, k, TILE_K).to(tl.float32)
        codes = encode_e4m3(tl.div_rn(tl.where(finite[:, None], tile, 0.0), scale[:, None]))
        _store_dense(out, codes, 0, row, step, rows, k)
