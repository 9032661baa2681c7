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

from jax_fp4_kernels.triton.device.epilogue import load_columns, scale_and_bias
from jax_fp4_kernels.triton.device.expression import evaluate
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
from jax_fp4_kernels.triton.device.schedule import find_group, find_part, tile_position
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
def _load_activations(activations, step, end, TERMS: gl.constexpr, MMA: gl.constexpr):
    """One iteration's tile of each term of `a`. Pairs from `end` on are zero."""
    a, offsets, pair, term_size = activations
    first = step * pair.shape[1] * pair.shape[2]
    tiles = ()
    for term in gl.static_range(TERMS):
        tiles += (_load(a + term * term_size + first, offsets, pair < end - first, MMA),)
    return tiles


@gluon.jit
def _copy(x):
    """Copies a register now, so that the next load can reuse it.

    Left alone, LLVM places the copy after that load, and so waits for the load to finish.
    """
    return gl.inline_asm_elementwise("v_mov_b32 $0, $1", "=v,v", [x], gl.int32, False, 1)


@gluon.jit
def _weight_addresses(
    side, matrix, first_column, n, chunks, W: gl.constexpr, SHAPE: gl.constexpr,
    LAYOUT: gl.constexpr, SCALE_BLOCK: gl.constexpr,
):  # fmt: skip
    """What `_load_weights` needs for one side. Columns past N repeat the last valid one."""
    data, scales, data_stride, scales_stride, stored_n, offset, column_stride = side
    SCALES: gl.constexpr = 32 // SCALE_BLOCK  # A chunk's scales are loaded as one integer.
    column = offset + gl.minimum(first_column + axis_range(SHAPE, 0, W), n - 1) * column_stride
    chunk, blocks = axis_range(SHAPE, 1, W), chunks * SCALES
    chunk_offsets = data_offsets(0, column, chunk * 16, stored_n, blocks, SCALE_BLOCK, LAYOUT) >> 4
    return (
        data + matrix * data_stride * 4,
        chunk_offsets[:, :, None] * 4 + axis_range(SHAPE, 2, W),
        scales.to(gl.pointer_type(gl.int16 if SCALES == 2 else gl.int8)) + matrix * scales_stride,
        scale_offsets(0, column, chunk * SCALES, stored_n, blocks, LAYOUT) >> SCALES - 1,
        chunk,
    )


@gluon.jit
def decode(
    parts, column_tiles, a, group_sizes,
    batches, m, pairs, chunks, a_batched, row_tiles, steps_per_split,
    TERMS: gl.constexpr, LAYOUT: gl.constexpr, SCALE_BLOCK: gl.constexpr, GROUPS: gl.constexpr,
    FUNCTION: gl.constexpr, MMA: gl.constexpr, DECODER: gl.constexpr,
    BLOCK_M: gl.constexpr, BLOCK_N: gl.constexpr, BLOCK_K: gl.constexpr, WARPS_K: gl.constexpr,
):  # fmt: skip
    """Writes each part's `out [split_k, batches, m, n]`, or `[m, n]` with GROUPS.

    Args:
        parts: for `find_part`. Each has its `out`, `n`, `epilogue` and `weights`.
        weights: for each side, its codes and its scales, the stride of each from one matrix to the
            next in chunks, the columns of a stored matrix, and the side's first column and stride.
        pairs: the length of a row of `a`, in pairs of bfloat16 values.
        chunks: the weights' K, in chunks of 32 elements.
        TERMS: how many stacks of bfloat16 matrices add up to `a`: 1, or 2 for float16 and float32.
        LAYOUT, SCALE_BLOCK: the weights' layout, and how many weights share a scale.
        GROUPS: 0 for a dense product, or else a power of two above the number of groups.
        FUNCTION: the epilogue's program.
        MMA: the kind of matrix instruction, as `fragments` names it.
        DECODER: the way to widen weights, as `widen` names it.
        BLOCK_M, BLOCK_N, BLOCK_K, WARPS_K: as in `decode.Config`.
    """
    WARPS: gl.constexpr = gl.num_warps()
    CHUNKS: gl.constexpr = BLOCK_K // 32
    plane, row_tile, column_tile = tile_position(gl.program_id(0), row_tiles, column_tiles)
    part, column_tile = find_part(parts, column_tile)
    out, n, epilogue, weights = part
    SIDES: gl.constexpr = len(weights)
    first_column, steps = column_tile * BLOCK_N, gl.cdiv(chunks, CHUNKS)
    if GROUPS:  # Each warp holds all the group sizes, so searching them needs no barrier.
        LANES: gl.constexpr = warp_size(MMA)
        index = gl.arange(0, GROUPS, gl.BlockedLayout([GROUPS // LANES], [LANES], [WARPS], [0]))
        batch, first_row, end_row = find_group(group_sizes, index, batches, row_tile, m, BLOCK_M)
        first_step, end_step = 0, gl.where(batch < batches, steps, 0)
    else:
        batch, first_row, end_row = plane % batches, row_tile * BLOCK_M, m
        first_step = plane // batches * steps_per_split
        end_step = gl.minimum(first_step + steps_per_split, steps)
    if first_row >= end_row:
        return
    matrix = gl.minimum(batch, batches - 1).to(gl.int64)
    end_chunk = gl.minimum(end_step * CHUNKS, chunks)
    end_pair = gl.minimum(end_chunk * 16, pairs)

    W_SHAPE: gl.constexpr = (BLOCK_N, CHUNKS, 4)
    W: gl.constexpr = weights_layout(MMA, W_SHAPE, WARPS_K, WARPS // WARPS_K)
    X_SHAPE: gl.constexpr = (BLOCK_M, CHUNKS, 16)
    X: gl.constexpr = coalesced_layout(MMA, X_SHAPE, WARPS, 4)
    # Rows past the end repeat the last valid one. Their results are not stored.
    row = gl.minimum(axis_range(X_SHAPE, 0, X), end_row - first_row - 1)
    pair = axis_range(X_SHAPE, 1, X)[None, :][:, :, None] * 16 + axis_range(X_SHAPE, 2, X)
    activations = (
        a + (matrix * a_batched * m + first_row) * pairs,
        (row * pairs)[:, None][:, :, None] + pair,
        pair,
        (1 + (batches - 1) * a_batched).to(gl.int64) * m * pairs,
    )

    x = _load_activations(activations, first_step, end_pair, TERMS, MMA)
    sums, addresses, loaded = (zero_sums(BLOCK_N, BLOCK_M, WARPS_K, MMA),) * SIDES, (), ()
    for side in gl.static_range(SIDES):
        addresses += (
            _weight_addresses(
                weights[side], matrix, first_column, n, chunks, W, W_SHAPE, LAYOUT, SCALE_BLOCK
            ),
        )
        loaded += (_load_weights(addresses[side], first_step, end_chunk, LAYOUT, MMA),)

    for step in range(first_step, end_step):
        staged = ()
        for term in gl.static_range(TERMS):
            staged += (stage(in_decoder_order(x[term], DECODER), sums[0], MMA),)
        # Compilers tend to move the next iteration's loads to the end of this one. On NVIDIA GPUs,
        # the barrier before shared memory is read prevents that. On AMD GPUs a barrier waits for
        # loads in flight, so it goes ahead of them, and a scheduling hint keeps them in place.
        if is_amd(MMA):
            gl.barrier()
        x = _load_activations(activations, step + 1, end_pair, TERMS, MMA)
        current, following = (), ()
        for side in gl.static_range(SIDES):
            words, scales = loaded[side]
            if is_amd(MMA):
                words, scales = _copy(words), _copy(scales.to(gl.int32))
            current += ((words, scales),)
        for side in gl.static_range(SIDES):
            following += (_load_weights(addresses[side], step + 1, end_chunk, LAYOUT, MMA),)
        if is_amd(MMA):
            gl.amd.hint.sched_barrier()
        updated = ()
        for side in gl.static_range(SIDES):
            w, total = widen(current[side][0], current[side][1], SCALE_BLOCK, DECODER), sums[side]
            for term in gl.static_range(TERMS):
                total = multiply_add(w, staged[term], total, MMA)
            updated += (total,)
        sums, loaded = updated, following

    # Add up the warps' partial sums. Each thread takes a few neighbouring results.
    OUT: gl.constexpr = coalesced_layout(MMA, (BLOCK_M, 1, BLOCK_N), WARPS, 2)
    TILE: gl.constexpr = gl.SliceLayout(1, OUT)
    totals = ()
    for side in gl.static_range(SIDES):
        by_warp = gl.convert_layout(sums[side].permute(2, 0, 1), OUT)
        totals += (gl.sum(by_warp, 1) * missing_factor(SCALE_BLOCK, DECODER),)
    row = first_row + gl.arange(0, BLOCK_M, gl.SliceLayout(1, TILE))[:, None]
    column = first_column + gl.arange(0, BLOCK_N, gl.SliceLayout(0, TILE))[None, :]
    live_row, live_column, in_group = row < end_row, column < n, batch < batches
    columns = load_columns(epilogue, matrix, column, live_column & in_group)
    sides = scale_and_bias(totals, columns, epilogue, matrix, row, live_row & in_group)
    row = plane.to(gl.int64) * m + row
    result = evaluate(FUNCTION, sides, epilogue[2], row, column, live_row, live_column)
    gl.store(out + row * n + column, result.to(out.dtype.element_ty), live_row & live_column)
