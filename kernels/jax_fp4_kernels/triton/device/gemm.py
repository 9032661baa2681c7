"""triton_gemm: a persistent, pipelined GEMM for FP4 weights, on every GPU.

Ownership: each program loops over tiles of BLOCK_M rows and BLOCK_N columns of the result. A tile
  belongs to one batch entry or group, and to one range of K.
Why fast: it computes the transposed tile, `b @ a.T`. So the weights take the MMA's wide side, few
  rows waste little, and widened weights go from registers straight into the MMA. With TMA the two
  loops are flattened into one pipeline, so the next tile's loads overlap this tile's epilogue. On
  Blackwell, the loads have warps of their own. With tcgen05, so do the MMAs and the epilogue.
Limits: TMA needs rows of a multiple of 16 bytes, and scales in NVIDIA's blocked layout. Other
  operands, and other GPUs, are read through pointers in any layout.

A "side" is one tile of weights that feeds a tile of the result. A gated product has two: gate and
up. A "term" is one of the bfloat16 matrices whose sum is a float16 or float32 activation.
"""

import triton
import triton.language as tl

from jax_fp4_kernels.triton.device.epilogue import load_columns, scale_and_bias
from jax_fp4_kernels.triton.device.expression import evaluate
from jax_fp4_kernels.triton.device.formats import decode_bfloat16
from jax_fp4_kernels.triton.device.layouts import load_dense, load_fp4, store_fp4
from jax_fp4_kernels.triton.device.rounding import to_fp4
from jax_fp4_kernels.triton.device.schedule import find_part, scheduled, tile_position

EPILOGUE_M = tl.constexpr(16)  # The epilogue takes this many rows at a time, to avoid spills.


@triton.jit
def _load_blocked_scales(scales, strip, step, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """Scales `[ROWS, COLUMNS]` through TMA, from tiles of 128 x 4. A strip is 128 rows of tiles.

    Triton recognises this permutation, and copies the tiles to tensor memory as they are.
    """
    tiles = scales.load([0, strip, step * (COLUMNS // 4), 0, 0])
    tiles = tiles.reshape(ROWS // 128, COLUMNS // 4, 32, 4, 4)
    return tiles.permute(0, 3, 2, 1, 4).reshape(ROWS, COLUMNS)


@triton.jit
def _either(condition, x, y):
    """`tl.where` for bytes on an NVIDIA GPU, four at a time. Triton would unpack each one."""
    mask = tl.full(x.shape, tl.where(condition, -1, 0), tl.int8)
    ASSEMBLY: tl.constexpr = "lop3.b32 $0, $1, $2, $3, 0xE4;"
    return tl.inline_asm_elementwise(ASSEMBLY, "=r,r,r,r", [x, y, mask], x.dtype, True, 4)


@triton.jit
def _load_shuffled_scales(
    scales, matrix, first, step, rows, blocks, ROWS: tl.constexpr, EVEN_K: tl.constexpr
):
    """Scales `[ROWS, 8]` from aiter's layout, in which those of 32 rows are adjacent."""
    band = matrix * tl.cdiv(rows, 256) * 8 + first // 32 + tl.arange(0, ROWS // 32)[:, None]
    across = tl.cdiv(blocks, 8)
    step_inside = step if EVEN_K else tl.minimum(step, across - 1)
    tiles = tl.load(scales + (band * across + step_inside) * 256 + tl.arange(0, 256)[None, :])
    found = tiles.reshape(ROWS // 32, 4, 16, 2, 2).permute(0, 4, 2, 3, 1).reshape(ROWS, 8)
    return found if EVEN_K else _without_padding(found, step, blocks)


@triton.jit
def _without_padding(scales, step, blocks):
    """Zeroes the scales past the end of K, which may be NaN."""
    block = step * scales.shape[1] + tl.arange(0, scales.shape[1])
    return tl.where(block[None, :] < blocks, scales, 0)


@triton.jit
def _clamped(first, end, COUNT: tl.constexpr):
    """Indices past `end` repeat the last valid one, so that loads need no mask."""
    return tl.minimum(first + tl.arange(0, COUNT), end - 1)


@triton.jit
def _load_weights(
    side, matrix, first_column, step, n, blocks, LAYOUT: tl.constexpr, SCALE_BLOCK: tl.constexpr,
    LOADS: tl.constexpr, EVEN_K: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """The codes `[BLOCK_N, BLOCK_K / 2]` and the scales of one side."""
    data, scales, stored_n, offset, strips, first_strip = side
    if LOADS == "tma":
        codes = data.load([matrix * stored_n + offset + first_column, step * (BLOCK_K // 2)])
        strip = matrix * strips + first_strip + first_column // 128
        BLOCKS: tl.constexpr = BLOCK_K // SCALE_BLOCK
        found = _load_blocked_scales(scales, strip, step, max(BLOCK_N, 128), BLOCKS)
        if BLOCK_N == 64:  # TMA can only copy whole strips.
            first, second = found.reshape(2, 64, BLOCKS).permute(1, 2, 0).split()
            found = _either(first_column % 128 == 0, first, second)
    else:
        matrix, column = matrix.to(tl.int64), offset + _clamped(first_column, n, BLOCK_N)
        codes, found = load_fp4(
            data, scales, matrix, column, None, step, stored_n, blocks,
            SCALE_BLOCK, LAYOUT, BLOCK_K, EVEN_K,
        )  # fmt: skip
        if LOADS == "shuffled":
            found = _load_shuffled_scales(
                scales, matrix, offset + first_column, step, stored_n, blocks, BLOCK_N, EVEN_K
            )
    return codes, found


@triton.jit
def _load_rows(
    a, rows, step, m, k,
    TMA: tl.constexpr, EVEN_K: tl.constexpr, BLOCK_M: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    """`[BLOCK_M, WIDTH]` elements of the activations, or of FP8 weights."""
    matrix, first_row, end_row = rows
    if TMA:  # Rows past `end_row` belong to the next matrix or group. Their results are dropped.
        return a.load([matrix * m + first_row, step * WIDTH])
    else:
        row = _clamped(first_row, end_row, BLOCK_M)
        return load_dense(a, matrix.to(tl.int64), row, None, step, m, k, WIDTH, EVEN_K)


@triton.jit
def _load_fp4_rows(
    a, scales, rows, strip, step, m, blocks, LAYOUT: tl.constexpr, SCALE_BLOCK: tl.constexpr,
    TMA: tl.constexpr, EVEN_K: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """The codes `[BLOCK_M, BLOCK_K / 2]` and the scales of FP4 activations."""
    BLOCKS: tl.constexpr = BLOCK_K // SCALE_BLOCK
    if TMA:
        codes = _load_rows(a, rows, step, m, 0, TMA, EVEN_K, BLOCK_M, BLOCK_K // 2)
        if LAYOUT == "blocked":
            return codes, _load_blocked_scales(scales, strip, step, BLOCK_M, BLOCKS)
        else:
            return codes, _load_rows(scales, rows, step, m, 0, TMA, EVEN_K, BLOCK_M, BLOCKS)
    else:
        matrix, first_row, end_row = rows
        return load_fp4(
            a, scales, matrix.to(tl.int64), _clamped(first_row, end_row, BLOCK_M), None, step, m,
            blocks, SCALE_BLOCK, LAYOUT, BLOCK_K, EVEN_K,
        )  # fmt: skip


@triton.jit
def _typed(scales, SCALE_BLOCK: tl.constexpr):
    """The scales in the type by which Triton distinguishes NVFP4 from MXFP4.

    TMA loads that type directly, so those scales keep their sign bit. NVIDIA documents for cuBLAS
    that the sign bit is ignored.
    """
    if SCALE_BLOCK == 16 and scales.dtype == tl.uint8:
        return (scales & 0x7F).to(tl.float8e4nv, bitcast=True)
    else:
        return scales


@triton.jit
def _copy(scales, zero):
    """A copy that Triton cannot optimise away.

    Triton fails to compile two tcgen05 MMAs that share scales, if those come from registers.
    """
    return (scales.to(tl.uint8, bitcast=True) + zero.to(tl.uint8)).to(scales.dtype, bitcast=True)


@triton.jit
def _multiply_add(
    w, x, sums, A_FORM: tl.constexpr, SCALE_BLOCK: tl.constexpr, PROMOTE: tl.constexpr
):
    """`sums + w @ x.T`. A block-scaled operand is (codes, scales). A dense `x` is its terms."""
    if PROMOTE:
        return sums + tl.dot(w, x[0].T, max_num_imprecise_acc=w.shape[1])
    elif A_FORM == "bfloat16" or A_FORM == "all_fp8":
        for term in tl.static_range(len(x)):
            sums = tl.dot(w, x[term].T, sums)
        return sums
    else:
        return tl.dot_scaled(
            w[0], _typed(w[1], SCALE_BLOCK), "e2m1",
            x[0].T, _typed(x[1], SCALE_BLOCK), "e4m3" if A_FORM == "fp8" else "e2m1", sums,
        )  # fmt: skip


@triton.jit
def _mark_as_product(out, sums, steps):
    """Code that never runs, and that LLVM removes. It makes the sums an operand of a `tl.dot`.

    Triton 3.9 gives a load to the loading warps only if it leads to a `tl.dot` or to a tcgen05 MMA.
    Without this, it would put a block-scaled `mma.sync` and its loads in the same warps.
    """
    if steps <= 0:
        total = tl.sum(sums[0]) + tl.sum(sums[len(sums) - 1])
        tile = tl.full((16, 16), total, tl.float32).to(tl.float16)
        tl.store(out, tl.sum(tl.dot(tile, tile)).to(out.dtype.element_ty))


@triton.jit
def _slices(tile):
    """A transposed tile, cut into tiles of EPILOGUE_M rows."""
    if tile.shape[1] <= EPILOGUE_M:
        return (tile,)
    else:
        first, second = tile.reshape(tile.shape[0], 2, tile.shape[1] // 2).permute(0, 2, 1).split()
        return _slices(first) + _slices(second)


@triton.jit
def _store_fp4(out, fp4_out, tile, row, live, first_column, n, SCALE_BLOCK: tl.constexpr):
    """Quantises rows of the result, and stores their codes and scales in the plain layout."""
    scales_out, global_scale, carry = fp4_out
    factor = tl.load(global_scale + tl.zeros((1, 1), tl.int32)) if SCALE_BLOCK == 16 else None
    fp4 = to_fp4(tile, carry, factor, None, SCALE_BLOCK, 8)
    place = 0, row, live, first_column, 0, tl.cdiv(n, SCALE_BLOCK)
    store_fp4(out, scales_out, fp4, place, SCALE_BLOCK, "plain")


@triton.jit
def _store(
    out, fp4_out, sums, epilogue, place, m, n,
    FUNCTION: tl.constexpr, INTERLEAVED: tl.constexpr, OUT_BLOCK: tl.constexpr,
):  # fmt: skip
    """Applies the epilogue to the transposed sums of each side, and stores the result."""
    plane, matrix, first_row, end_row, first_column, in_group = place
    COLUMNS: tl.constexpr = sums[0].shape[0]
    matrix, rows_before = matrix.to(tl.int64), plane.to(tl.int64) * m
    column = first_column + tl.arange(0, COLUMNS)[:, None]
    columns = load_columns(epilogue, matrix, column, (column < n) & in_group)
    if INTERLEAVED:
        first_column, n = first_column // 2, n // 2
        column = first_column + tl.arange(0, COLUMNS // 2)[:, None]
    slices = ()
    for side in tl.static_range(len(sums)):
        slices += (_slices(sums[side]),)
    for i in tl.static_range(len(slices[0])):
        # Without the minimum, LLVM keeps every row's offset in a register across tiles, and spills.
        row = tl.minimum(first_row + i * EPILOGUE_M, end_row) + tl.arange(0, EPILOGUE_M)[None, :]
        live_row, live_column = row < end_row, column < n
        sides = (slices[0][i],) if len(sums) == 1 else (slices[0][i], slices[1][i])
        sides = scale_and_bias(sides, columns, epilogue, matrix, row, live_row & in_group)
        if INTERLEAVED:
            sides = sides[0].reshape(COLUMNS // 2, 2, EPILOGUE_M).permute(0, 2, 1).split()
        row = rows_before + row
        result = evaluate(FUNCTION, sides, epilogue[2], row, column, live_row, live_column)
        result = result.to(out.dtype.element_ty)
        if OUT_BLOCK:
            result = tl.where(live_column, result, 0).broadcast_to(column.shape[0], EPILOGUE_M)
            row, live_row = row.reshape(EPILOGUE_M), live_row.reshape(EPILOGUE_M)
            _store_fp4(out, fp4_out, result.T, row, live_row, first_column, n, OUT_BLOCK)
        else:
            tl.store(out + row * n + column, result, live_row & live_column)


@triton.jit
def gemm(
    loops, fp4_out, a, a_scales, schedule,
    batches, m, k, blocks, a_batched, b_batched, split_k, steps, carry,
    A_FORM: tl.constexpr, TERMS: tl.constexpr, A_LAYOUT: tl.constexpr, B_LAYOUT: tl.constexpr,
    SCALE_BLOCK: tl.constexpr, DECODER: tl.constexpr, GROUPED: tl.constexpr,
    SIDES: tl.constexpr, FUNCTION: tl.constexpr, INTERLEAVED: tl.constexpr,
    OUT_BLOCK: tl.constexpr, PROMOTE: tl.constexpr, LOADS: tl.constexpr, EVEN_K: tl.constexpr,
    SPECIALIZE: tl.constexpr, PDL: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """Writes each part's `out [split_k, batches, m, n]`, or `[m, n]` if GROUPED.

    Args:
        loops: a pair for each loop over tiles: the `parts` for `find_part`, and their total number
            of column tiles. A part is (`out`, `n`, `epilogue`, `weights`). For each side, `weights`
            holds the codes, the scales, the number of columns in a stored matrix and the side's
            first column, and then those two numbers in strips of 128 columns, for the scales. FP8
            weights have no scales and no strips.
        fp4_out: with OUT_BLOCK, the result's scales, global scale and scale rule. The result
            is then quantised in blocks of that size, and `out` holds its codes.
        schedule: the table from `schedule_groups`, if GROUPED.
        blocks: the scale blocks along K.
        steps: the iterations along K for each tile. Anything past the end of K reads as zero.
        carry: the MXFP4 scale rule, if A_FORM is "quantize", or else 0.
        A_FORM: "bfloat16" widens the weights with DECODER. "fp4" and "fp8" use the block-scaled
            instruction. So does "quantize", which rounds dense activations to MXFP4 on the way.
            "all_fp8" multiplies FP8 by FP8. PROMOTE then adds each iteration's sums in float32.
        TERMS: how many stacks of bfloat16 matrices add up to `a`.
        SIDES: 2 if gate and up are separate ranges of columns, or else 1.
        FUNCTION: the epilogue's program. With INTERLEAVED, its two sides are alternate columns.
        LOADS: "tma" if the operands are tensor descriptors, or else "pointers". "shuffled" is like
            "pointers", but reads the weights' scales in whole tiles of aiter's layout.
        EVEN_K: whether the iterations cover K exactly, so that pointers need no mask.
        SPECIALIZE: None, or the MMA for which warps are specialised. With "mma.sync" the loads get
            warps of their own. With "tcgen05" the MMAs and the epilogue do too.
        PDL: whether this launch may start before the previous one has ended.
    """
    if PDL:
        tl.extra.cuda.gdc_wait()
    IS_SCALED: tl.constexpr = A_FORM == "fp4" or A_FORM == "fp8"
    TMA: tl.constexpr = LOADS == "tma"
    # With two accumulators in tensor memory, Triton can specialise only the inner loop.
    FLATTEN: tl.constexpr = TMA and (SIDES == 1 or SPECIALIZE != "tcgen05")
    ONE_BUFFER: tl.constexpr = SIDES * BLOCK_M > 128  # Two sets of sums would fill tensor memory.
    if GROUPED:
        row_tiles, planes = tl.load(schedule), 1
    else:
        row_tiles, planes = tl.cdiv(m, BLOCK_M), split_k * batches
    tl.assume(steps > 0)  # Without this, flattening adds a second copy of the loop.

    first_tile, programs = tl.program_id(0), tl.num_programs(0)
    for loop in tl.static_range(len(loops)):
        parts, column_tiles = loops[loop]
        tiles = planes * row_tiles * column_tiles
        for tile in tl.range(
            first_tile, tiles, programs,
            flatten=FLATTEN, warp_specialize=SPECIALIZE is not None and FLATTEN,
            disallow_acc_multi_buffer=ONE_BUFFER,
        ):  # fmt: skip
            plane, row_tile, column_tile = tile_position(tile, row_tiles, column_tiles)
            part, column_tile = find_part(parts, column_tile)
            out, n, epilogue, weights = part
            first_column = column_tile * BLOCK_N
            if GROUPED:
                matrix, first_row, end_row = scheduled(schedule, row_tile)
                first_step, a_strip = 0, row_tile * (BLOCK_M // 128)
            else:
                matrix, first_row, end_row = plane % batches, row_tile * BLOCK_M, m
                first_step = plane // batches * steps
                a_strip = matrix * a_batched * tl.cdiv(m, 128) + first_row // 128
            rows = matrix * a_batched, first_row, end_row

            sums = (tl.zeros((BLOCK_N, BLOCK_M), tl.float32),) * SIDES
            for i in tl.range(
                steps, warp_specialize=SPECIALIZE is not None and not FLATTEN,
                disallow_acc_multi_buffer=ONE_BUFFER,
            ):  # fmt: skip
                step = first_step + i
                if A_FORM == "fp4":
                    x = _load_fp4_rows(
                        a, a_scales, rows, a_strip, step, m, blocks,
                        A_LAYOUT, SCALE_BLOCK, TMA, EVEN_K, BLOCK_M, BLOCK_K,
                    )  # fmt: skip
                else:
                    x = (_load_rows(a, rows, step, m, k, TMA, EVEN_K, BLOCK_M, BLOCK_K),)
                if A_FORM == "fp8":  # Its one scale for each row is applied in the epilogue.
                    x += (tl.full((BLOCK_M, BLOCK_K // 32), 127, tl.uint8),)
                if A_FORM == "quantize":
                    x = to_fp4(x[0], carry, None, None, 32, 2)
                    x = x[0].to(tl.uint8), x[1]
                if TERMS == 2:
                    second = rows[0] + 1 + (batches - 1) * a_batched, first_row, end_row
                    x += (_load_rows(a, second, step, m, k, TMA, EVEN_K, BLOCK_M, BLOCK_K),)

                updated = ()
                for side in tl.static_range(SIDES):
                    if A_FORM == "all_fp8":
                        data, stored_n, offset = weights[side]
                        own = matrix * b_batched, offset + first_column, offset + n
                        w = _load_rows(data, own, step, stored_n, k, TMA, EVEN_K, BLOCK_N, BLOCK_K)
                    else:
                        w = _load_weights(
                            weights[side], matrix * b_batched, first_column, step, n, blocks,
                            B_LAYOUT, SCALE_BLOCK, LOADS, EVEN_K, BLOCK_N, BLOCK_K,
                        )  # fmt: skip
                    if side and SPECIALIZE == "tcgen05" and IS_SCALED and A_LAYOUT == "plain":
                        x = x[0], _copy(x[1], carry)
                    if A_FORM == "bfloat16":
                        w_scales = _without_padding(w[1], step, blocks) if TMA else w[1]
                        w = decode_bfloat16(w[0], w_scales, SCALE_BLOCK, DECODER)
                    updated += (_multiply_add(w, x, sums[side], A_FORM, SCALE_BLOCK, PROMOTE),)
                sums = updated

            if SPECIALIZE == "mma.sync" and A_FORM == "fp4":
                _mark_as_product(out, sums, steps)
            place = plane, matrix, first_row, end_row, first_column, True
            _store(out, fp4_out, sums, epilogue, place, m, n, FUNCTION, INTERLEAVED, OUT_BLOCK)

        # The next loop continues the round-robin from the program that would have been next.
        first_tile = (first_tile + programs - tiles % programs) % programs

        if GROUPED:  # The rows beyond the groups need no MMA.
            rest = tl.load(schedule + 1)
            zeros, zero = (tl.zeros((BLOCK_N, 16), tl.float32),) * SIDES, rest * 0
            for tile in range(tl.program_id(0), tl.cdiv(m - rest, 16) * column_tiles, programs):
                part, column_tile = find_part(parts, tile % column_tiles)
                out, n, epilogue, weights = part
                row = rest + tile // column_tiles * 16
                place = zero, zero, row, m, column_tile * BLOCK_N, False
                _store(out, fp4_out, zeros, epilogue, place, m, n, FUNCTION, INTERLEAVED, OUT_BLOCK)
