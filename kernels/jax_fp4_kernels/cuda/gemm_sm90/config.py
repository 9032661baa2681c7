"""The configuration of gemm.cu, and the sizes and compile-time parameters that follow from it."""

from dataclasses import dataclass

from jax_fp4_kernels.core.problem import ITEMSIZE, Matmul, ceil_div, round_up
from jax_fp4_kernels.core.staging import Staged
from jax_fp4_kernels.core.target import Target
from jax_fp4_kernels.cuda.common import activations, product, schedule
from jax_fp4_kernels.cuda.common.variant import variant

_BARRIER_BYTES = 1000
_L1_BYTES = 16 << 10  # The L1 cache that is left for scales beside a full pipeline.
_MOST_STAGES = 12
# For the `block_m` and `block_n` of a grouped product's tile, the counts of rows that get a main
# loop of their own. Each loop needs registers, so a larger tile has room for fewer. The 144 under
# 256 is for a group that is just too large for one tile, and so is cut into two halves.
_HEIGHTS = {
    (96, 192): (32, 48, 64, 80, 96),
    (160, 128): (64, 96, 128, 144, 160),
    (160, 192): (128, 144, 160),
    (256, 128): (64, 144, 192, 224, 256),
}


@dataclass(frozen=True)
class Config:
    """How gemm.cu divides a problem.

    Attributes:
        mainloop: "ordered", "permuted", "fp8" or "transposed". Each has a header of that name.
        block_m: the rows of a CTA's tile, a multiple of 8.
        block_n: its columns. Each consumer warpgroup takes 64.
        block_k: the elements of K in one stage of the pipeline, 128 or 256.
        unit_k: the elements of K that are decoded between two commits of wgmmas.
        k_slices: the sets of consumer warpgroups that take a CTA's stages in turn (sliced-K).
        k_splits: the CTAs of a cluster that divide a tile's K (split-K).
        schedule: as in `schedule.TileScheduler`. Split-K needs "data_parallel".
    """

    mainloop: str
    block_m: int
    block_n: int
    block_k: int
    unit_k: int
    k_slices: int = 1
    k_splits: int = 1
    schedule: str = "data_parallel"

    @property
    def a_form(self) -> str:
        """The form of common/activations.py that a 16-bit main loop reads."""
        return "permuted" if self.mainloop == "permuted" else "ordered"

    @property
    def consumer_warpgroups(self) -> int:
        return self.block_n // 64 * self.k_slices

    @property
    def k_parts(self) -> int:
        """The partial sums of one tile, counting every slice of every CTA in the cluster."""
        return self.k_slices * self.k_splits

    @property
    def is_persistent(self) -> bool:
        """Whether a CTA takes several tiles. One that does not reduces in the pipeline's memory."""
        return self.k_parts == 1 or self.schedule != "data_parallel"

    @property
    def m_subtiles(self) -> int:
        """The tallest FP8 tiles multiply their rows in two halves. See mainloop_fp8.cuh."""
        return 2 if self.mainloop == "fp8" and self.block_m > 160 else 1

    @property
    def stored_shape(self) -> tuple[int, int]:
        """The stored rows of weights in one stage, and their length."""
        if self.mainloop == "transposed":
            return self.block_k, self.block_n
        return self.block_n, self.block_k


def _prepared_words(p: Matmul, c: Config) -> int:
    """`kPreparedWords` in config.cuh."""
    pairs = c.block_k // p.b.format.block_size // 2 * (1 + product.has_global_along_sum(p))
    return {"permuted": 0, "fp8": 5 if p.b.dtype == "nvfp4" else 2}.get(c.mainloop, pairs)


def _stage_bytes(p: Matmul, c: Config) -> tuple[int, int]:
    """The shared memory of one stage of `a`, which holds a subtile, and of one stage of `b`."""
    itemsize = 1 if c.mainloop == "fp8" else 2 * activations.terms(p)
    stored_rows, length = c.stored_shape
    pitch = length // 2 + length // p.b.format.block_size + 4 * product.has_unaligned_scales(p)
    b_bytes = round_up(stored_rows * pitch + 4 * c.block_n * _prepared_words(p, c), 1024)
    return c.block_m // c.m_subtiles * c.block_k * itemsize, b_bytes


def _inbox_bytes(c: Config) -> int:
    """The partial sums that a CTA's warps receive in `reduce` of epilogue.cuh."""
    owned_fragments = ceil_div(c.block_m // 8, c.k_parts)
    return 4 * c.consumer_warpgroups * (c.k_parts - 1) * owned_fragments * 512


def _fixed_bytes(p: Matmul, c: Config) -> int:
    """The shared memory of the barriers, the table of groups, `chain_reduce` and e4m3.cuh."""
    chain = 4 * c.block_n * c.block_m * (c.is_persistent and c.k_slices > 1)
    tables = 8 * 8 * 19 * (c.mainloop == "fp8" and p.b.dtype == "nvfp4")
    return round_up(_BARRIER_BYTES + schedule.group_table_bytes(p) + chain + tables, 1024)


def _stages(p: Matmul, target: Target, c: Config) -> tuple[int, int]:
    """The depths of the pipelines of `a` and `b`. Each slice has its own stages in both."""
    room = target.shared_bytes - _fixed_bytes(p, c)
    a_bytes, b_bytes = _stage_bytes(p, c)

    def depth(nbytes: int, stage_bytes: int) -> int:
        return min(nbytes // stage_bytes, _MOST_STAGES) // c.k_slices * c.k_slices

    a_stages = depth(room, a_bytes + b_bytes // c.m_subtiles)
    return a_stages, depth(room - a_stages * a_bytes, b_bytes)


def shared_bytes(p: Matmul, target: Target, c: Config) -> int:
    pipelines = zip(_stages(p, target, c), _stage_bytes(p, c), strict=True)
    return sum(depth * size for depth, size in pipelines) + _fixed_bytes(p, c)


def fits(p: Matmul, target: Target, c: Config) -> bool:
    """Whether each slice gets two stages, and Stream-K's 32-bit counters cannot overflow.

    A CTA that is not persistent reduces in the stages' memory, which must then be large enough.
    """
    stages_bytes = shared_bytes(p, target, c) - _fixed_bytes(p, c)
    all_stages = product.tiles(p, c) * ceil_div(p.k, c.block_k)
    return (
        min(_stages(p, target, c)) >= 2 * c.k_slices
        and (c.is_persistent or _inbox_bytes(c) <= stages_bytes)
        and (c.schedule == "data_parallel" or all_stages < 2**30)
    )


def cluster_n(p: Matmul, target: Target, c: Config) -> int:
    """2 if pairs of CTAs share their reads of the activations, or 1.

    That saves power, so it pays off only when tall tiles keep the tensor cores busy for long.
    """
    is_possible = c.k_parts == 1 and c.schedule != "stream_k"
    is_possible &= product.n_tiles(p, c.block_n) % 2 == 0 and target.sm_count % 2 == 0
    return 2 if is_possible and c.block_m >= 160 and product.tiles(p, c) > target.sm_count else 1


def tile_scheduler(p: Matmul, target: Target, c: Config) -> schedule.TileScheduler:
    tile_floats, fixup_stages = c.block_m * c.block_n, 512 // c.block_k
    return schedule.TileScheduler(
        c.schedule, target.sm_count, tile_floats, fixup_stages, cluster_n(p, target, c)
    )


def uses_tma_store(p: Matmul, target: Target, c: Config) -> bool:
    """Whether results leave through TMA, which pays off if the CTA has another tile to begin.

    Grouped products cannot use it, because a box would overwrite the next group's rows.
    """
    is_possible = c.k_parts == 1 and c.block_n == 128 and ITEMSIZE[p.out_dtype] == 2
    is_possible &= all(out.shape[-1] % 8 == 0 for out in p.results)
    is_possible &= not (p.grouped or variant(p).permuted_out)
    return is_possible and product.tiles(p, c) > target.sm_count


def tma_input(p: Matmul, target: Target, c: Config) -> int:
    """The first input of the epilogue that is laid out like a result that TMA stores, or -1."""
    function = p.epilogue.function
    if function is None or function.pairing or not uses_tma_store(p, target, c):
        return -1
    inputs = enumerate(function.expression.inputs)
    return next((i for i, x in inputs if x.extent == "matrix" and ITEMSIZE[x.dtype] == 2), -1)


def _reads_codes_once(p: Matmul, c: Config) -> bool:
    """Whether each cache line of codes serves one stage of one tile, so L2 need not keep it."""
    whole_lines = c.stored_shape[1] == 256 and product.stored_shape(p)[1] % 256 == 0
    one_tile = product.rows_per_matrix(p) <= c.block_m and (p.b.batched or p.batch == 1)
    return whole_lines and one_tile


def _scales_overflow_l1(p: Matmul, c: Config) -> bool:
    """Whether L1 is too small to keep a stage's lines of scales until the next stage reads them."""
    return c.stored_shape[0] * min(product.scale_blocks(p), 128) > _L1_BYTES


def tile_heights(p: Matmul, c: Config) -> tuple[int, ...]:
    """The counts of rows for which the main loop is compiled.

    Groups differ in size, so their tall tiles get several. ptxas gives each copy of a 16-bit
    loop its own registers for a unit's decoded weights, so that works only with the shortest units.
    """
    can_vary = c.m_subtiles == 1 if c.mainloop == "fp8" else c.unit_k == 32
    heights = _HEIGHTS.get((c.block_m, c.block_n))
    return heights if heights and p.grouped and can_vary else (c.block_m,)


def _wgmma_rows(p: Matmul, c: Config) -> list[int]:
    """The counts of rows that one wgmma multiplies: each height, or a subtile and its pieces."""
    if c.m_subtiles == 1:
        return list(tile_heights(p, c))
    subtile = c.block_m // c.m_subtiles
    upper = round_up(subtile // 2, 8)
    return sorted({subtile, upper, subtile - upper})


def _wgmma_statement(rows: int, a_dtype: str, b_format: str) -> str:
    """The C++ statement for one wgmma. Its list of operands depends on the count of rows."""
    count = rows // 2
    shape, options = {
        "bfloat16": ("k16.f32.bf16.bf16", "1, 1, 0"),
        "float16": ("k16.f32.f16.f16", "1, 1, 0"),
        "fp8": ("k32.f32.e4m3.e4m3" if b_format == "nvfp4" else "k32.f32.e5m2.e4m3", "1, 1"),
        "mxfp4": ("k32.f32.e5m2.e5m2", "1, 1"),
    }[a_dtype]
    acc = ", ".join(f"%{i}" for i in range(count))
    weights = ", ".join(f"%{count + i}" for i in range(4))
    text = (
        f"{{ .reg .pred add; setp.ne.b32 add, %{count + 5}, 0; "
        f"wgmma.mma_async.sync.aligned.m64n{rows}{shape} "
        f"{{{acc}}}, {{{weights}}}, %{count + 4}, add, {options}; }}"
    )
    outputs = ",".join(f'"+f"(acc[{i}])' for i in range(count))
    return f'if constexpr (kCount == {count}) asm volatile("{text}" : {outputs} : WGMMA_INPUTS);'


def macros(p: Matmul, target: Target, c: Config, a: Staged) -> dict[str, object]:
    """The parameters that config.cuh lists."""
    a_stages, b_stages = _stages(p, target, c)
    has_predecessor = bool(a.steps) or variant(p).has_predecessor
    return {
        "MAINLOOP": f"MAINLOOP_{c.mainloop.upper()}",
        "K_SLICES": c.k_slices,
        "K_SPLITS": c.k_splits,
        "UNIT_K": c.unit_k,
        "M_SUBTILES": c.m_subtiles,
        "TILE_HEIGHTS": ",".join(map(str, tile_heights(p, c))),
        "WGMMA_STATEMENTS": " ".join(
            _wgmma_statement(rows, a.operand.dtype, p.b.dtype) for rows in _wgmma_rows(p, c)
        ),
        "A_STAGES": a_stages,
        "B_STAGES": b_stages,
        "SHARED_BYTES": shared_bytes(p, target, c),
        "HAS_PREDECESSOR": has_predecessor and not any(map(activations.sorts_choices, a.steps)),
        "HALVES_IN_TWO_BOXES": product.pairing(p) == "halves",
        "TMA_STORE": uses_tma_store(p, target, c),
        "TMA_INPUT": tma_input(p, target, c),
        "B_EVICT_FIRST": _reads_codes_once(p, c),
        "SCALES_BYPASS_L1": _scales_overflow_l1(p, c),
        "SCALE_ALIGNMENT": product.scale_alignment(p),
    }
