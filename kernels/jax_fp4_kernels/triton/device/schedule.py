"""Which tile of the result a program computes.

Tiles are numbered down a band of BAND row tiles before they move along N, so that the programs in
flight share weights and activations in L2. A *plane* is one batch entry's result, or with split-K
one of its partial sums.
"""

import triton
import triton.language as tl

BAND = tl.constexpr(8)


@triton.jit
def tile_position(tile, row_tiles, column_tiles):
    """The plane, row tile and column tile of the tile with this number."""
    plane, tile = tile // (row_tiles * column_tiles), tile % (row_tiles * column_tiles)
    band_start = tile // (BAND * column_tiles) * BAND
    band_height = tl.minimum(row_tiles - band_start, BAND)
    in_band = tile % (BAND * column_tiles)
    return plane, band_start + in_band % band_height, in_band // band_height


@triton.jit
def find_part(parts, column_tile):
    """The part that a column tile belongs to, and the tile's number within that part.

    A launch may write several results, such as q, k and v, whose column tiles are numbered in one
    sequence. `parts` has the number of each one's first tile, together with its own arguments.
    """
    first_tile, part = 0, parts[0][1]
    for i in tl.static_range(1, len(parts)):
        if column_tile >= parts[i][0]:
            first_tile, part = parts[i]
    return part, column_tile - first_tile


@triton.jit
def _group_rows(group_sizes, index, groups, m):
    """Where each group starts and ends. The rows left over form an extra group, at `groups`."""
    sizes = tl.maximum(tl.load(group_sizes + index, index < groups, m), 0).to(tl.int64)
    total = tl.cumsum(sizes, 0)
    return tl.minimum(total - sizes, m).to(tl.int32), tl.minimum(total, m).to(tl.int32)


@triton.jit
def find_group(group_sizes, index, groups, row_tile, m, BLOCK_M: tl.constexpr):
    """The group of a row tile, the tile's first row and the group's end. A spare tile gets no rows.

    `index` is `arange(GROUPS)`, which must have more entries than there are groups.
    """
    starts, ends = _group_rows(group_sizes, index, groups, m)
    tiles = tl.cdiv(ends - starts, BLOCK_M)
    within = row_tile - (tl.cumsum(tiles, 0) - tiles)
    mine = (within >= 0) & (within < tiles)
    return (
        tl.sum(tl.where(mine, index, 0)),
        tl.sum(tl.where(mine, starts + within * BLOCK_M, 0)),
        tl.sum(tl.where(mine, ends, 0)),
    )


@triton.jit
def schedule_groups(schedule, group_sizes, groups, m, GROUPS: tl.constexpr, BLOCK_M: tl.constexpr):
    """Writes a table, so that the GEMM's warps find a tile's rows with three scalar loads.

    It starts with the number of row tiles in the groups and the first row beyond them. Then come
    `find_group`'s three values for each row tile. Each program writes those of one tile.
    """
    index, row_tile = tl.arange(0, GROUPS), tl.program_id(0)
    found = find_group(group_sizes, index, groups, row_tile, m, BLOCK_M)
    for i in tl.static_range(3):
        tl.store(schedule + 2 + 3 * row_tile + i, found[i])
    if row_tile == 0:
        starts, ends = _group_rows(group_sizes, index, groups, m)
        tl.store(schedule, tl.sum(tl.where(index < groups, tl.cdiv(ends - starts, BLOCK_M), 0)))
        tl.store(schedule + 1, tl.sum(tl.where(index == groups, starts, 0)))


@triton.jit
def scheduled(schedule, row_tile):
    """A row tile's group, its first row and the group's end, from `schedule_groups`'s table."""
    entry = schedule + 2 + 3 * row_tile
    return tl.load(entry), tl.load(entry + 1), tl.load(entry + 2)
