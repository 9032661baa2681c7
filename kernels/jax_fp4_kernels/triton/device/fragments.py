"""Which lane holds which element of an MMA's operands, for each vendor's matrix unit.

A sum over K may take its terms in any order that both operands share. So a lane loads a chunk, 32
neighbouring weights of one row, and that chunk is declared to be the lane's share of the next few
MMAs. No weight moves between lanes: the activations, which pass through shared memory anyway, take
the same order. Warps that split K are the MMA's batch axis.

A unit is "mma" (`mma.sync`), "mfma" or "wmma" with Triton's version number, or "fma", which is
float32 arithmetic for a GPU with no bfloat16 MMA.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl


@gluon.constexpr_function
def is_amd(unit):
    return unit not in ("mma", "fma")


@gluon.constexpr_function
def warp_size(unit):
    return 64 if unit.startswith("mfma") else 32


@gluon.constexpr_function
def _lane_groups(unit):
    """How many lanes share a row of an operand, each with its own part of K."""
    return {"wmma1": 1, "wmma2": 2}.get(unit, 4)


@gluon.constexpr_function
def _bits(end, start=1):
    """The powers of two from `start` to below `end`."""
    return [1 << i for i in range(start.bit_length() - 1, end.bit_length() - 1)]


@gluon.constexpr_function
def weights_layout(unit, shape, warps_k, warps_n):
    """Of `[rows, chunks, 4 words]`, with each chunk where the MMA wants it."""
    rows, chunks, words = shape
    groups, lane_rows = _lane_groups(unit), 16 if is_amd(unit) else 8

    def down(steps):
        return [[step, 0, 0] for step in steps]

    def across(steps):
        return [[0, step, 0] for step in steps]

    by_row, by_group = down(_bits(lane_rows)), across(_bits(groups))
    lanes = by_row + by_group if is_amd(unit) else by_group + by_row
    if unit == "wmma1":  # Both halves of a wave hold the same operands.
        lanes.append([0, 0, 0])
    warp_rows = _bits(16 * warps_n, 16)
    registers = [[0, 0, step] for step in _bits(words)] + across(_bits(chunks // warps_k, groups))
    registers += down(step for step in _bits(rows, lane_rows) if step not in warp_rows)
    warps = down(warp_rows) + across(_bits(chunks, chunks // warps_k))
    return gl.DistributedLinearLayout(registers, lanes, warps, [], list(shape))


@gluon.constexpr_function
def coalesced_layout(unit, shape, warps, vector):
    """Of a 3-D tile, with neighbouring lanes on neighbouring vectors."""
    lanes, by_lane, by_warp = warp_size(unit), [1, 1, 1], [1, 1, 1]
    for axis, extent in (2, shape[2] // vector), (1, shape[1]):
        by_lane[axis] = min(lanes, extent)
        by_warp[axis] = min(warps, extent // by_lane[axis])
        lanes, warps = lanes // by_lane[axis], warps // by_warp[axis]
    by_lane[0], by_warp[0] = lanes, warps
    return gl.BlockedLayout([1, 1, vector], by_lane, by_warp, [2, 1, 0])


@gluon.constexpr_function
def _accumulator_layout(unit, warps_k, warps_n):
    warps = [warps_k, warps_n, 1]
    if unit == "mma":
        return gl.NVMMADistributedLayout([2, 0], warps, [1, 16, 8])
    if unit == "fma":  # It takes no `warps_n` but 1.
        return gl.BlockedLayout([1, 1, 1], [4, 8, 1], warps, [0, 1, 2])
    version = int(unit[-1])
    if unit.startswith("mfma"):
        return gl.amd.AMDMFMALayout(version, [16, 16, 32 if version == 4 else 16], False, warps)
    bases = [[0, n, 0] for n in _bits(warps_n)] + [[k, 0, 0] for k in _bits(warps_k)]
    return gl.amd.AMDWMMALayout(version, False, bases, rank=3)


@gluon.constexpr_function
def _shared_layout(unit):
    """Of activations `[batch, K, rows]`, so that lanes that read together meet no bank twice."""
    return gl.SwizzledSharedLayout(*((32, 1, 2) if unit == "mma" else (8, 1, 8)), [1, 2, 0])


@gluon.jit
def axis_range(shape: gl.constexpr, AXIS: gl.constexpr, layout: gl.constexpr):
    """The indices along one axis of a 3-D tile. The last axis comes shaped to broadcast."""
    if AXIS == 2:
        return gl.arange(0, shape[2], gl.SliceLayout(0, gl.SliceLayout(1, layout)))[None, None, :]
    else:
        return gl.arange(0, shape[AXIS], gl.SliceLayout(1 - AXIS, gl.SliceLayout(2, layout)))


@gluon.jit
def zero_sums(
    TILE_N: gl.constexpr, TILE_M: gl.constexpr, WARPS_K: gl.constexpr, UNIT: gl.constexpr
):
    """`[batch, TILE_N, TILE_M]`. With no MMA, each of a row's lanes has sums of its own."""
    BATCH: gl.constexpr = WARPS_K * (_lane_groups(UNIT) if UNIT == "fma" else 1)
    LAYOUT: gl.constexpr = _accumulator_layout(UNIT, WARPS_K, gl.num_warps() // WARPS_K)
    return gl.zeros((BATCH, TILE_N, TILE_M), gl.float32, LAYOUT)


@gluon.jit
def _in_mma_order(tile, BATCH: gl.constexpr, UNIT: gl.constexpr):
    """`[rows, chunks, 32]` as `[BATCH, rows, K]`, where lanes take turns every 8 elements."""
    ROWS: gl.constexpr = tile.shape[0]
    GROUPS: gl.constexpr = _lane_groups(UNIT)
    if UNIT == "fma":
        tile = tile.reshape(ROWS, BATCH // GROUPS, tile.shape[1] // BATCH, GROUPS, 32)
        tile = tile.permute(1, 3, 0, 2, 4)
    else:
        tile = tile.reshape(ROWS, BATCH, tile.shape[1] // (BATCH * GROUPS), GROUPS, 4, 8)
        tile = tile.permute(1, 0, 2, 4, 3, 5)
    return tile.reshape(BATCH, ROWS, tile.numel // (BATCH * ROWS))


@gluon.jit
def _by_pairs(tile):
    """Renumbers K so that lanes take turns every 2 elements, which saves moving registers."""
    pairs = tile.reshape(tile.shape[0], tile.shape[1], tile.shape[2] // 32, 4, 4, 2)
    return pairs.permute(0, 1, 2, 4, 3, 5).reshape(tile.shape)


@gluon.jit
def stage(x, sums, UNIT: gl.constexpr):
    """Activations `[rows, chunks, 32]`, written to shared memory for `multiply_add`."""
    x = _in_mma_order(x, sums.shape[0], UNIT).permute(0, 2, 1)
    return gl.allocate_shared_memory(x.dtype, x.shape, _shared_layout(UNIT), x)


@gluon.jit
def multiply_add(w, staged, sums, UNIT: gl.constexpr):
    """`sums + w @ x.T`, for weights `[rows, chunks, 32]` and the activations that were staged."""
    MMA: gl.constexpr = sums.type.layout
    WIDTH: gl.constexpr = 16 if UNIT == "wmma1" else 0 if UNIT == "fma" else 8
    w = _in_mma_order(w, sums.shape[0], UNIT)
    w = gl.convert_layout(w, gl.DotOperandLayout(0, MMA, WIDTH), assert_trivial=True)
    x = staged.load(gl.DotOperandLayout(1, MMA, WIDTH))
    if UNIT == "fma":
        return gl.dot_fma(w, x.to(gl.float32), sums)
    elif UNIT == "mma":
        w = gl.convert_layout(_by_pairs(w), gl.DotOperandLayout(0, MMA, 2), assert_trivial=True)
        x = _by_pairs(x.permute(0, 2, 1)).permute(0, 2, 1)
        x = gl.convert_layout(x, gl.DotOperandLayout(1, MMA, 2), assert_trivial=True)
        return gl.nvidia.ampere.mma_v2(w, x, sums)
    elif UNIT == "wmma1":
        return gl.amd.rdna3.wmma(w, x, sums)
    elif UNIT == "wmma2":
        return gl.amd.rdna4.wmma(w, x, sums)
    else:
        return gl.amd.cdna3.mfma(w, x, sums)
