"""The W4A16 product for one row to a few tens, in Gluon, which lets it place every value itself.

Ownership: a program owns TILE_N rows of `b` and TILE_M of `a`, over one range of K. Its warps
  divide the rows of `b` and each step of K. They add their sums in a fixed order at the end.
Why fast: reading the weights is the limit. A lane loads 16 bytes of them at a time, a step ahead,
  and widens them in the registers that the MMA reads: see `fragments` and `widen`.
Limits: rows of `b` are whole chunks of 32 elements, and offsets within a matrix take 31 bits.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from jax_fp4_kernels.triton.device.fragments import (
    axis_range,
    coalesced_layout,
    is_amd,
    multiply_add,
    stage,
    warp_size,
    weights_layout,
    zero_sums,
)
from jax_fp4_kernels.triton.device.layouts import data_offsets, scale_offsets
from jax_fp4_kernels.triton.device.product import finish, locate
from jax_fp4_kernels.triton.device.widen import in_decoder_order, shortfall, widen


@gluon.jit
def _load(base, offsets, live, UNIT: gl.constexpr, ZEROS: gl.constexpr = True):
    """What is not `live` is not read. It is zero, or without ZEROS anything."""
    if is_amd(UNIT):
        return gl.amd.cdna3.buffer_load(base, offsets, live)
    else:
        return gl.load(base + offsets, live, 0 if ZEROS else None)


@gluon.jit
def _load_weights(weights, step, end, LAYOUT: gl.constexpr, UNIT: gl.constexpr):
    """The words and scales of one step, for the chunks before `end`."""
    data, word_offsets, scales, offsets, chunk = weights
    first = step * chunk.shape[0]
    live = (chunk < end - first)[None, :]
    # A tiled layout interleaves so many rows.
    data += first * 4 * (16 if LAYOUT == "aiter" else 1)
    scales += first * (32 if LAYOUT == "aiter" else 128 if LAYOUT == "blocked" else 1)
    words = _load(data, word_offsets, live[:, :, None], UNIT, ZEROS=False)
    return words, _load(scales, offsets, live, UNIT)


@gluon.jit
def _load_activations(activations, step, end, PARTS: gl.constexpr, UNIT: gl.constexpr):
    """A tile of each part for one step, with zeros from pair `end` on."""
    a, offsets, pair, part_size = activations
    first = step * pair.shape[1] * pair.shape[2]
    tiles = ()
    for part in gl.static_range(PARTS):
        tiles += (_load(a + part * part_size + first, offsets, pair < end - first, UNIT),)
    return tiles


@gluon.jit
def _copy(x):
    """Frees a register for its next load. LLVM would copy after that load, and so wait for it."""
    return gl.inline_asm_elementwise("v_mov_b32 $0, $1", "=v,v", [x], gl.int32, False, 1)


@gluon.jit
def decode(
    out, a, b, b_scales, group_sizes, a_global, b_global, bias,
    batches, m, n, pairs, chunks, a_batched, b_stride, scales_stride, row_tiles, steps_per_split,
    PARTS: gl.constexpr, LAYOUT: gl.constexpr, BLOCK: gl.constexpr, GROUPS: gl.constexpr,
    UNIT: gl.constexpr, DECODER: gl.constexpr,
    TILE_M: gl.constexpr, TILE_N: gl.constexpr, TILE_K: gl.constexpr, WARPS_K: gl.constexpr,
):  # fmt: skip
    """Writes `out [splits, batches, m, n]`.

    `a` is PARTS bfloat16 matrices that add up to it, in rows of so many `pairs`. The strides
    between matrices of `b` count chunks, for the scales too.
    """
    WARPS: gl.constexpr = gl.num_warps()
    CHUNKS: gl.constexpr = TILE_K // 32
    groups = None
    if GROUPS:  # Each warp holds them all, and so needs no barrier to search them.
        LANES: gl.constexpr = warp_size(UNIT)
        groups = gl.arange(0, GROUPS, gl.BlockedLayout([GROUPS // LANES], [LANES], [WARPS], [0]))
    plane, batch, first_row, end_row, first_column, first_step, end_step = locate(
        group_sizes, groups, batches, m, n, row_tiles, gl.cdiv(chunks, CHUNKS), steps_per_split,
        TILE_M, TILE_N,
    )  # fmt: skip
    if first_row >= end_row:
        return
    matrix = gl.minimum(batch, batches - 1).to(gl.int64)
    end_chunk = gl.minimum(end_step * CHUNKS, chunks)
    end_pair = gl.minimum(end_chunk * 16, pairs)

    # In both operands, rows past the end repeat the last one. Their results are not stored.
    W_SHAPE: gl.constexpr = (TILE_N, CHUNKS, 4)
    W: gl.constexpr = weights_layout(UNIT, W_SHAPE, WARPS_K, WARPS // WARPS_K)
    SCALES: gl.constexpr = 32 // BLOCK  # A chunk's scales are loaded as one integer.
    column = gl.minimum(first_column + axis_range(W_SHAPE, 0, W), n - 1)
    chunk = axis_range(W_SHAPE, 1, W)
    chunk_offsets = data_offsets(0, column, chunk * 16, n, chunks * SCALES, BLOCK, LAYOUT) >> 4
    weights = (
        b + matrix * b_stride * 4,
        chunk_offsets[:, :, None] * 4 + axis_range(W_SHAPE, 2, W),
        b_scales.to(gl.pointer_type(gl.int16 if SCALES == 2 else gl.int8)) + matrix * scales_stride,
        scale_offsets(0, column, chunk * SCALES, n, chunks * SCALES, LAYOUT) >> SCALES - 1,
        chunk,
    )
    X_SHAPE: gl.constexpr = (TILE_M, CHUNKS, 16)
    X: gl.constexpr = coalesced_layout(UNIT, X_SHAPE, WARPS, 4)
    row = gl.minimum(axis_range(X_SHAPE, 0, X), end_row - first_row - 1)
    pair = axis_range(X_SHAPE, 1, X)[None, :][:, :, None] * 16 + axis_range(X_SHAPE, 2, X)
    activations = (
        a + (matrix * a_batched * PARTS * m + first_row) * pairs,
        (row * pairs)[:, None][:, :, None] + pair,
        pair,
        m.to(gl.int64) * pairs,
    )

    sums = zero_sums(TILE_N, TILE_M, WARPS_K, UNIT)
    x = _load_activations(activations, first_step, end_pair, PARTS, UNIT)
    next_weights = _load_weights(weights, first_step, end_chunk, LAYOUT, UNIT)
    for step in range(first_step, end_step):
        staged = ()
        for part in gl.static_range(PARTS):
            staged += (stage(in_decoder_order(x[part], DECODER), sums, UNIT),)
        # Compilers sink the next step's loads to the end of this one. On NVIDIA GPUs the barrier
        # before the staged tile is read stops that. A Radeon's barrier would wait for the loads.
        if is_amd(UNIT):
            gl.barrier()
        x = _load_activations(activations, step + 1, end_pair, PARTS, UNIT)
        words, scales = next_weights
        if is_amd(UNIT):
            words, scales = _copy(words), _copy(scales.to(gl.int32))
        next_weights = _load_weights(weights, step + 1, end_chunk, LAYOUT, UNIT)
        if is_amd(UNIT):
            gl.amd.hint.sched_barrier()
        w = widen(words, scales, BLOCK, DECODER)
        for part in gl.static_range(PARTS):
            sums = multiply_add(w, staged[part], sums, UNIT)

    # Each thread gets all the warps' sums for a few neighbouring results.
    OUT: gl.constexpr = coalesced_layout(UNIT, (TILE_M, 1, TILE_N), WARPS, 2)
    TILE: gl.constexpr = gl.SliceLayout(1, OUT)
    total = gl.sum(gl.convert_layout(sums.permute(2, 0, 1), OUT), 1) * shortfall(BLOCK, DECODER)
    row = first_row + gl.arange(0, TILE_M, gl.SliceLayout(1, TILE))[:, None]
    column = first_column + gl.arange(0, TILE_N, gl.SliceLayout(0, TILE))[None, :]
    live_row, live_column, served = row < end_row, column < n, batch < batches
    result = finish(
        total, a_global, b_global, bias, matrix, matrix * n if GROUPS else 0,
        row, column, live_row & served, live_column & served,
    )  # fmt: skip
    out += (plane.to(gl.int64) * m + row) * n + column
    gl.store(out, result.to(out.dtype.element_ty), live_row & live_column)
