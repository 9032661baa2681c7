"""triton_decode: 16-bit activations times FP4 weights, for M from one to a few tens.

It is written in Gluon, which lets a kernel say which lane holds each value.

Ownership: a program computes a BLOCK_M x BLOCK_N tile of the result, over one range of K. Its warps
  divide BLOCK_N and BLOCK_K, and add their partial sums in a fixed order at the end.
Why fast: reading the weights is the limit. Each lane loads 16 bytes of weights one iteration ahead,
  and widens them in the registers that the MMA reads. See `fragments` and `widen`.
Limits: the weights' K is stored in whole chunks of 32, and offsets within a matrix fit in 31 bits.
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
from jax_fp4_kernels.triton.device.widen import in_decoder_order, missing_factor, widen


@gluon.jit
def _load(base, offsets, live, MMA: gl.constexpr, ZEROS: gl.constexpr = True):
    """A masked load. Masked elements are zero if ZEROS is set, and are otherwise undefined."""
    if is_amd(MMA):
        return gl.amd.cdna3.buffer_load(base, offsets, live)
    else:
        return gl.load(base + offsets, live, 0 if ZEROS else None)


@gluon.jit
def _load_weights(weights, step, end, LAYOUT: gl.constexpr, MMA: gl.constexpr):
    """The packed weights and the scales of one iteration. Chunks from `end` on are not read."""
    data, word_offsets, scales, offsets, chunk = weights
    first = step * chunk.shape[0]
    live = (chunk < end - first)[None, :]
    # A tiled layout interleaves several columns, which multiplies the stride along K.
    data += first * 4 * (16 if LAYOUT == "aiter" else 1)
    scales += first * (32 if LAYOUT == "aiter" else 128 if LAYOUT == "blocked" else 1)
    words = _load(data, word_offsets, live[:, :, None], MMA, ZEROS=False)
    return words, _load(scales, offsets, live, MMA)


@gluon.jit
def _load_activations(activations, step, end, PARTS: gl.constexpr, MMA: gl.constexpr):
    """One iteration's tile of each part of `a`. Pairs from `end` on are zero."""
    a, offsets, pair, part_size = activations
    first = step * pair.shape[1] * pair.shape[2]
    tiles = ()
    for part in gl.static_range(PARTS):
        tiles += (_load(a + part * part_size + first, offsets, pair < end - first, MMA),)
    return tiles


@gluon.jit
def _copy(x):
    """Copies a register now, so that the next load can reuse it.

    Left alone, LLVM places the copy after that load, and so waits for the load to finish.
    """
    return gl.inline_asm_elementwise("v_mov_b32 $0, $1", "=v,v", [x], gl.int32, False, 1)


@gluon.jit
def decode(
    out, a, b, b_scales, group_sizes, a_global, b_global, bias,
    batches, m, n, pairs, chunks, a_batched, b_stride, scales_stride, row_tiles, steps_per_split,
    PARTS: gl.constexpr, LAYOUT: gl.constexpr, SCALE_BLOCK: gl.constexpr, GROUPS: gl.constexpr,
    MMA: gl.constexpr, DECODER: gl.constexpr,
    BLOCK_M: gl.constexpr, BLOCK_N: gl.constexpr, BLOCK_K: gl.constexpr, WARPS_K: gl.constexpr,
):  # fmt: skip
    """Writes `out [split_k, batches, m, n]`.

    Args:
        pairs: the length of a row of `a`, in pairs of bfloat16 values.
        chunks: the weights' K, in chunks of 32 elements.
        b_stride, scales_stride: the distance from one matrix of weights to the next, in chunks.
        PARTS: how many bfloat16 matrices add up to `a`: 1, or 2 for float16 and float32.
        LAYOUT, SCALE_BLOCK: the weights' layout, and how many of them share a scale.
        GROUPS: 0 for a dense product, or else a power of two above the number of groups.
        MMA: the kind of matrix instruction, as `fragments` names it.
        DECODER: the way to widen weights, as `widen` names it.
        BLOCK_M, BLOCK_N, BLOCK_K, WARPS_K: as in `decode.Config`.
    """
    WARPS: gl.constexpr = gl.num_warps()
    CHUNKS: gl.constexpr = BLOCK_K // 32
    groups = None
    if GROUPS:  # Each warp holds all the group sizes, so searching them needs no barrier.
        LANES: gl.constexpr = warp_size(MMA)
        groups = gl.arange(0, GROUPS, gl.BlockedLayout([GROUPS // LANES], [LANES], [WARPS], [0]))
    plane, batch, first_row, end_row, first_column, first_step, end_step = locate(
        group_sizes, groups, batches, m, n, row_tiles, gl.cdiv(chunks, CHUNKS), steps_per_split,
        BLOCK_M, BLOCK_N,
    )  # fmt: skip
    if first_row >= end_row:
        return
    matrix = gl.minimum(batch, batches - 1).to(gl.int64)
    end_chunk = gl.minimum(end_step * CHUNKS, chunks)
    end_pair = gl.minimum(end_chunk * 16, pairs)

    # Rows past M and columns past N repeat the last valid one. Their results are not stored.
    W_SHAPE: gl.constexpr = (BLOCK_N, CHUNKS, 4)
    W: gl.constexpr = weights_layout(MMA, W_SHAPE, WARPS_K, WARPS // WARPS_K)
    SCALES: gl.constexpr = 32 // SCALE_BLOCK  # A chunk's scales are loaded as one integer.
    column = gl.minimum(first_column + axis_range(W_SHAPE, 0, W), n - 1)
    chunk = axis_range(W_SHAPE, 1, W)
    chunk_offsets = (
        data_offsets(0, column, chunk * 16, n, chunks * SCALES, SCALE_BLOCK, LAYOUT) >> 4
    )
    weights = (
        b + matrix * b_stride * 4,
        chunk_offsets[:, :, None] * 4 + axis_range(W_SHAPE, 2, W),
        b_scales.to(gl.pointer_type(gl.int16 if SCALES == 2 else gl.int8)) + matrix * scales_stride,
        scale_offsets(0, column, chunk * SCALES, n, chunks * SCALES, LAYOUT) >> SCALES - 1,
        chunk,
    )
    X_SHAPE: gl.constexpr = (BLOCK_M, CHUNKS, 16)
    X: gl.constexpr = coalesced_layout(MMA, X_SHAPE, WARPS, 4)
    row = gl.minimum(axis_range(X_SHAPE, 0, X), end_row - first_row - 1)
    pair = axis_range(X_SHAPE, 1, X)[None, :][:, :, None] * 16 + axis_range(X_SHAPE, 2, X)
    activations = (
        a + (matrix * a_batched * PARTS * m + first_row) * pairs,
        (row * pairs)[:, None][:, :, None] + pair,
        pair,
        m.to(gl.int64) * pairs,
    )

    sums = zero_sums(BLOCK_N, BLOCK_M, WARPS_K, MMA)
    x = _load_activations(activations, first_step, end_pair, PARTS, MMA)
    next_weights = _load_weights(weights, first_step, end_chunk, LAYOUT, MMA)
    for step in range(first_step, end_step):
        staged = ()
        for part in gl.static_range(PARTS):
            staged += (stage(in_decoder_order(x[part], DECODER), sums, MMA),)
        # Compilers tend to move the next iteration's loads to the end of this one. On NVIDIA GPUs,
        # the barrier before shared memory is read prevents that. On AMD GPUs a barrier waits for
        # loads in flight, so it goes ahead of them, and a scheduling hint keeps them in place.
        if is_amd(MMA):
            gl.barrier()
        x = _load_activations(activations, step + 1, end_pair, PARTS, MMA)
        words, scales = next_weights
        if is_amd(MMA):
            words, scales = _copy(words), _copy(scales.to(gl.int32))
        next_weights = _load_weights(weights, step + 1, end_chunk, LAYOUT, MMA)
        if is_amd(MMA):
            gl.amd.hint.sched_barrier()
        w = widen(words, scales, SCALE_BLOCK, DECODER)
        for part in gl.static_range(PARTS):
            sums = multiply_add(w, staged[part], sums, MMA)

    # Add up the warps' partial sums. Each thread takes a few neighbouring results.
    OUT: gl.constexpr = coalesced_layout(MMA, (BLOCK_M, 1, BLOCK_N), WARPS, 2)
    TILE: gl.constexpr = gl.SliceLayout(1, OUT)
    total = gl.sum(gl.convert_layout(sums.permute(2, 0, 1), OUT), 1) * missing_factor(
        SCALE_BLOCK, DECODER
    )
    row = first_row + gl.arange(0, BLOCK_M, gl.SliceLayout(1, TILE))[:, None]
    column = first_column + gl.arange(0, BLOCK_N, gl.SliceLayout(0, TILE))[None, :]
    live_row, live_column, served = row < end_row, column < n, batch < batches
    result = finish(
        total, a_global, b_global, bias, matrix, matrix * n if GROUPS else 0,
        row, column, live_row & served, live_column & served,
    )  # fmt: skip
    out += (plane.to(gl.int64) * m + row) * n + column
    gl.store(out, result.to(out.dtype.element_ty), live_row & live_column)
