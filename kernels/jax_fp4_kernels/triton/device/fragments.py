"""Which lane holds which element of an MMA's operands, for each vendor's matrix instruction.

A sum over K may take its terms in any order, as long as both operands use the same one. So each
lane loads a chunk of 32 consecutive weights, and we declare that chunk to be the lane's fragment of
the next few MMAs. No weight moves between lanes. The activations pass through shared memory anyway,
and are put in the same order there. Warps that split K form the MMA's batch axis.

`MMA` names the instruction: "mma" for `mma.sync`, "mfma" or "wmma" followed by Triton's version
number, or "fma" for float32 arithmetic on a GPU that has no bfloat16 MMA.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl


@gluon.constexpr_function
def is_amd(mma):
    return mma not in ("mma", "fma")


@gluon.constexpr_function
def warp_size(mma):
    return 64 if mma.startswith("mfma") else 32


@gluon.constexpr_function
def _lane_groups(mma):
    """How many lanes divide K between them, for one column of the weights."""
    return {"wmma1": 1, "wmma2": 2}.get(mma, 4)


@gluon.constexpr_function
def _bits(end, start=1):
    """The powers of two from `start` to below `end`."""
    return [1 << i for i in range(start.bit_length() - 1, end.bit_length() - 1)]


@gluon.constexpr_function
def weights_layout(mma, shape, warps_k, warps_n):
    """The layout of packed weights `[BLOCK_N, chunks, 4 words]` that matches the MMA's."""
    columns, chunks, words = shape
    groups, lane_columns = _lane_groups(mma), 16 if is_amd(mma) else 8

    def down(steps):
        return [[step, 0, 0] for step in steps]

    def across(steps):
        return [[0, step, 0] for step in steps]

    by_column, by_group = down(_bits(lane_columns)), across(_bits(groups))
    lanes = by_column + by_group if is_amd(mma) else by_group + by_column
    if mma == "wmma1":  # Both halves of a wave hold the same operands.
        lanes.append([0, 0, 0])
    warp_columns = _bits(16 * warps_n, 16)
    registers = [[0, 0, step] for step in _bits(words)] + across(_bits(chunks // warps_k, groups))
    registers += down(step for step in _bits(columns, lane_columns) if step not in warp_columns)
    warps = down(warp_columns) + across(_bits(chunks, chunks // warps_k))
    return gl.DistributedLinearLayout(registers, lanes, warps, [], list(shape))


@gluon.constexpr_function
def coalesced_layout(mma, shape, warps, vector):
    """The layout of a 3-D tile in which neighbouring lanes hold neighbouring vectors."""
    lanes, by_lane, by_warp = warp_size(mma), [1, 1, 1], [1, 1, 1]
    for axis, extent in (2, shape[2] // vector), (1, shape[1]):
        by_lane[axis] = min(lanes, extent)
        by_warp[axis] = min(warps, extent // by_lane[axis])
        lanes, warps = lanes // by_lane[axis], warps // by_warp[axis]
    by_lane[0], by_warp[0] = lanes, warps
    return gl.BlockedLayout([1, 1, vector], by_lane, by_warp, [2, 1, 0])


@gluon.constexpr_function
def _accumulator_layout(mma, warps_k, warps_n):
    warps = [warps_k, warps_n, 1]
    if mma == "mma":
        return gl.NVMMADistributedLayout([2, 0], warps, [1, 16, 8])
    if mma == "fma":  # `warps_n` must be 1.
        return gl.BlockedLayout([1, 1, 1], [4, 8, 1], warps, [0, 1, 2])
    version = int(mma[-1])
    if mma.startswith("mfma"):
        return gl.amd.AMDMFMALayout(version, [16, 16, 32 if version == 4 else 16], False, warps)
    bases = [[0, n, 0] for n in _bits(warps_n)] + [[k, 0, 0] for k in _bits(warps_k)]
    return gl.amd.AMDWMMALayout(version, False, bases, rank=3)


@gluon.constexpr_function
def _shared_layout(mma):
    """The swizzle of activations `[batch, K, BLOCK_M]` that avoids bank conflicts."""
    return gl.SwizzledSharedLayout(*((32, 1, 2) if mma == "mma" else (8, 1, 8)), [1, 2, 0])


@gluon.jit
def axis_range(shape: gl.constexpr, AXIS: gl.constexpr, layout: gl.constexpr):
    """The indices along one axis of a 3-D tile. The last axis comes shaped to broadcast."""
    if AXIS == 2:
        return gl.arange(0, shape[2], gl.SliceLayout(0, gl.SliceLayout(1, layout)))[None, None, :]
    else:
        return gl.arange(0, shape[AXIS], gl.SliceLayout(1 - AXIS, gl.SliceLayout(2, layout)))


@gluon.jit
def zero_sums(
    BLOCK_N: gl.constexpr, BLOCK_M: gl.constexpr, WARPS_K: gl.constexpr, MMA: gl.constexpr
):
    """Accumulators `[batch, BLOCK_N, BLOCK_M]`. With "fma", lanes that split K are a batch too."""
    BATCH: gl.constexpr = WARPS_K * (_lane_groups(MMA) if MMA == "fma" else 1)
    LAYOUT: gl.constexpr = _accumulator_layout(MMA, WARPS_K, gl.num_warps() // WARPS_K)
    return gl.zeros((BATCH, BLOCK_N, BLOCK_M), gl.float32, LAYOUT)


@gluon.jit
def _in_mma_order(tile, BATCH: gl.constexpr, MMA: gl.constexpr):
    """Either operand, from `[M or N, chunks, 32]` to `[BATCH, M or N, K]` in the MMA's order."""
    OUTER: gl.constexpr = tile.shape[0]
    GROUPS: gl.constexpr = _lane_groups(MMA)
    if MMA == "fma":
        tile = tile.reshape(OUTER, BATCH // GROUPS, tile.shape[1] // BATCH, GROUPS, 32)
        tile = tile.permute(1, 3, 0, 2, 4)
    else:
        tile = tile.reshape(OUTER, BATCH, tile.shape[1] // (BATCH * GROUPS), GROUPS, 4, 8)
        tile = tile.permute(1, 0, 2, 4, 3, 5)
    return tile.reshape(BATCH, OUTER, tile.numel // (BATCH * OUTER))


@gluon.jit
def _by_pairs(tile):
    """Renumbers K so that lanes alternate every 2 elements, which avoids register moves."""
    pairs = tile.reshape(tile.shape[0], tile.shape[1], tile.shape[2] // 32, 4, 4, 2)
    return pairs.permute(0, 1, 2, 4, 3, 5).reshape(tile.shape)


@gluon.jit
def stage(x, sums, MMA: gl.constexpr):
    """Activations `[BLOCK_M, chunks, 32]`, written to shared memory for `multiply_add`."""
    x = _in_mma_order(x, sums.shape[0], MMA).permute(0, 2, 1)
    return gl.allocate_shared_memory(x.dtype, x.shape, _shared_layout(MMA), x)


@gluon.jit
def multiply_add(w, staged, sums, MMA: gl.constexpr):
    """`sums + w @ x.T`, for weights `[BLOCK_N, chunks, 32]` and activations from `stage`."""
    SUMS: gl.constexpr = sums.type.layout
    WIDTH: gl.constexpr = 16 if MMA == "wmma1" else 0 if MMA == "fma" else 8
    w = _in_mma_order(w, sums.shape[0], MMA)
    w = gl.convert_layout(w, gl.DotOperandLayout(0, SUMS, WIDTH), assert_trivial=True)
    x = staged.load(gl.DotOperandLayout(1, SUMS, WIDTH))
    if MMA == "fma":
        return gl.dot_fma(w, x.to(gl.float32), sums)
    elif MMA == "mma":
        w = gl.convert_layout(_by_pairs(w), gl.DotOperandLayout(0, SUMS, 2), assert_trivial=True)
        x = _by_pairs(x.permute(0, 2, 1)).permute(0, 2, 1)
        x = gl.convert_layout(x, gl.DotOperandLayout(1, SUMS, 2), assert_trivial=True)
        return gl.nvidia.ampere.mma_v2(w, x, sums)
    elif MMA == "wmma1":
        return gl.amd.rdna3.wmma(w, x, sums)
    elif MMA == "wmma2":
        return gl.amd.rdna4.wmma(w, x, sums)
    else:
        return gl.amd.cdna3.mfma(w, x, sums)
