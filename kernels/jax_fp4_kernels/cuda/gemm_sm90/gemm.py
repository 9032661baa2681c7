"""Plans gemm.cu, the kernel for many tokens."""

from dataclasses import dataclass, replace

from jax_fp4_kernels.core.plan import Launch, LaunchPlan, Pointer, Scratch, TensorMap, i32
from jax_fp4_kernels.core.problem import ITEMSIZE, Matmul, ceil_div, round_up
from jax_fp4_kernels.core.target import Target
from jax_fp4_kernels.cuda.common import activations, arguments, schedule
from jax_fp4_kernels.cuda.common.compiler import compile_kernel
from jax_fp4_kernels.cuda.common.role import role
from jax_fp4_kernels.cuda.gemm_sm90 import fp8

# Registers of a consumer and of a producer thread, by consumer warpgroups.
_REGISTERS = {2: (232, 40), 3: (152, 56), 4: (104, 64)}
_REGISTERS_FOR_PIECES = (240, 24)
_BARRIER_BYTES = 1000
_L1_BYTES = 16 << 10  # that scales can count on, beside a full pipeline
_MOST_STAGES = 12
_NARROWEST = 64  # With fewer tokens decoding sets the pace.
_LOOPS = ("ordered", "permuted", "fp8", "transposed")


@dataclass(frozen=True)
class Config:
    """How gemm.cu divides a problem.

    Attributes:
        loop: the main loop: "ordered", "permuted", "fp8" or "transposed".
        tokens: per tile, a multiple of 8.
        row_groups: warpgroups with 64 rows each.
        slices: how many such sets of warpgroups take a block's stages in turn (sliced-K).
        splits: blocks of a cluster that share a tile's K (split-K).
        stage_k: the K of one stage of the pipeline, 128 or 256.
        unit_k: the K that is decoded between two batches of wgmma.
        balance: as in `schedule.Persistence`. Only "waves" goes with splits.
    """

    loop: str
    tokens: int
    row_groups: int
    slices: int
    splits: int
    stage_k: int
    unit_k: int
    balance: str = "waves"

    @property
    def rows(self) -> int:
        return 64 * self.row_groups

    @property
    def parts(self) -> int:
        return self.slices * self.splits

    @property
    def is_persistent(self) -> bool:
        """Whether a block takes several tiles. If not, its reduction overwrites the pipeline."""
        return self.parts == 1 or self.balance != "waves"

    @property
    def pieces(self) -> int:
        """How many batches of wgmma a tile's tokens are cut into. See mainloop_fp8.cuh."""
        return 2 if self.loop == "fp8" and self.tokens > 160 else 1


def _derived_words(p: Matmul, c: Config) -> int:
    """What the main loop's helpers add to each row of a stage."""
    pairs = c.stage_k // p.b.format.block_size // 2 * (1 + arguments.scales_along_sum(p))
    return {"permuted": 0, "fp8": 2}.get(c.loop, pairs)


def _stage_shape(c: Config) -> tuple[int, int]:
    """A stage's part of the stored matrix of weights."""
    return (c.stage_k, c.rows) if c.loop == "transposed" else (c.rows, c.stage_k)


def _stage_bytes(p: Matmul, c: Config) -> tuple[int, int]:
    """`sizeof(Stage)` in pipeline.cuh, and the size of one piece of its tokens."""
    itemsize = 1 if c.loop == "fp8" else 2 * activations.terms(p)
    rows, columns = _stage_shape(c)
    row = columns // 2 + columns // p.b.format.block_size + 4 * arguments.has_skewed_scales(p)
    weights = round_up(rows * row + 4 * c.rows * _derived_words(p, c), 1024)
    return weights, c.tokens // c.pieces * c.stage_k * itemsize


def _inbox_bytes(c: Config) -> int:
    """What the parts of a tile send one another."""
    return 4 * c.row_groups * c.slices * (c.parts - 1) * ceil_div(c.tokens // 8, c.parts) * 512


def _fixed_bytes(p: Matmul, c: Config) -> int:
    chain = 4 * c.rows * c.tokens * (c.is_persistent and c.slices > 1)
    return round_up(_BARRIER_BYTES + schedule.table_bytes(p) + chain, 1024)


def persistence(target: Target, c: Config) -> schedule.Persistence:
    return schedule.Persistence(c.balance, target.sm_count, c.rows * c.tokens, 512 // c.stage_k)


def stages(p: Matmul, target: Target, c: Config) -> tuple[int, int]:
    """The lengths of the rings of weights and of tokens. Each slice has its own places in both."""
    room = target.shared_bytes - _fixed_bytes(p, c)
    weights, tokens = _stage_bytes(p, c)

    def places(nbytes: int, each: int) -> int:
        return min(nbytes // each, _MOST_STAGES) // c.slices * c.slices

    for_tokens = places(room, weights // c.pieces + tokens)
    return places(room - for_tokens * tokens, weights), for_tokens


def shared_bytes(p: Matmul, target: Target, c: Config) -> int:
    rings = zip(stages(p, target, c), _stage_bytes(p, c), strict=True)
    return sum(count * size for count, size in rings) + _fixed_bytes(p, c)


def fits(p: Matmul, target: Target, c: Config) -> bool:
    """Whether there is room for a pipeline, and for the parts' accumulators in its place."""
    room = shared_bytes(p, target, c) - _fixed_bytes(p, c)
    units = arguments.tiles(p, c.rows, c.tokens) * ceil_div(p.k, c.stage_k)
    counted = c.balance == "waves" or units < 2**30
    return (
        min(stages(p, target, c)) >= 2 * c.slices
        and (c.is_persistent or _inbox_bytes(c) <= room)
        and counted
    )


def is_staged(p: Matmul, target: Target, c: Config) -> bool:
    """Whether results leave through TMA, which pays if another tile can begin meanwhile.

    It would overwrite the next group's rows.
    """
    fitting = c.parts == 1 and c.row_groups == 2 and ITEMSIZE[p.out_dtype] == 2
    fitting &= p.n % 8 == 0 and not (p.grouped or p.epilogue.activation)
    return fitting and arguments.tiles(p, c.rows, c.tokens) > target.sm_count


def _is_read_once(p: Matmul, c: Config) -> bool:
    """Whether each line of codes serves one stage of one tile, so that L2 need not keep it."""
    whole_lines = _stage_shape(c)[1] == 256 and arguments.stored_shape(p)[1] % 256 == 0
    return whole_lines and arguments.typical_tokens(p) <= c.tokens and (p.b.batched or p.batch == 1)


def _scales_overflow_l1(p: Matmul, c: Config) -> bool:
    """Whether L1 lacks room for the lines that a stage's scales share with the next stage's."""
    return _stage_shape(c)[0] * min(arguments.blocks(p), 128) > _L1_BYTES


def widths(p: Matmul, c: Config) -> tuple[int, ...]:
    """The tokens that the main loop is compiled for. Groups are uneven, and so get several.

    ptxas keeps a unit's decoded weights in registers of their own for each, so units must be short.
    """
    if not (p.grouped and c.unit_k == 32 and c.tokens >= 160):
        return (c.tokens,)
    step = c.tokens // 128 * 16
    fine = range(c.tokens - 2 * step, c.tokens + 1, step)
    return (_NARROWEST, (_NARROWEST + fine[0]) // 2, *fine)


def _wgmma_statement(width: int, x_format: str) -> str:
    count = width // 2
    shape, options = {
        "bfloat16": ("k16.f32.bf16.bf16", "1, 1, 0"),
        "float16": ("k16.f32.f16.f16", "1, 1, 0"),
        "fp8": ("k32.f32.e5m2.e4m3", "1, 1"),
        "mxfp4": ("k32.f32.e5m2.e5m2", "1, 1"),
    }[x_format]
    acc = ", ".join(f"%{i}" for i in range(count))
    weights = ", ".join(f"%{count + i}" for i in range(4))
    text = (
        f"{{ .reg .pred add; setp.ne.b32 add, %{count + 5}, 0; "
        f"wgmma.mma_async.sync.aligned.m64n{width}{shape} "
        f"{{{acc}}}, {{{weights}}}, %{count + 4}, add, {options}; }}"
    )
    outputs = ",".join(f'"+f"(acc[{i}])' for i in range(count))
    return f'if constexpr (kCount == {count}) asm volatile("{text}" : {outputs} : WGMMA_INPUTS);'


def _weight_map(p: Matmul, c: Config) -> TensorMap:
    rows, row = arguments.stored_shape(p)[0], arguments.blocks(p) * p.b.format.block_size // 2
    height, columns = _stage_shape(c)
    width = columns // 2
    count = p.batch if p.b.batched else 1
    if p.epilogue.activation in ("silu", "gelu"):  # Each gate's row, then its up projection's.
        shape, strides = (row, 2, p.n // 2, count), (row * p.n // 2, row, row * p.n)
        return TensorMap(Pointer("b"), 1, shape, strides, (width, 2, c.rows // 2, 1), width)
    return TensorMap(
        Pointer("b"), 1, (row, rows, count), (row, row * rows), (width, height, 1), width
    )


def plan(name: str, p: Matmul, target: Target, c: Config) -> LaunchPlan:
    scratch = Scratch()
    if c.loop == "fp8":
        a = fp8.stage(p, target, scratch)
    else:
        a = activations.stage(p, target, scratch, c.loop)
    division = persistence(target, c)
    weight_stages, token_stages = stages(p, target, c)
    registers = _REGISTERS_FOR_PIECES if c.pieces > 1 else _REGISTERS[c.row_groups * c.slices]
    macros = {
        **arguments.product_macros(p, a, c.tokens, c.loop),
        **division.macros(p),
        "NAME": name,
        "WIDTHS": ",".join(map(str, widths(p, c))),
        "WGMMA_STATEMENTS": " ".join(
            _wgmma_statement(width // c.pieces, a.operand.dtype) for width in widths(p, c)
        ),
        "LOOP": _LOOPS.index(c.loop),
        "ROW_GROUPS": c.row_groups,
        "SLICES": c.slices,
        "DERIVED_WORDS": _derived_words(p, c),
        "STAGE_K": c.stage_k,
        "UNIT_K": c.unit_k,
        "PIECES": c.pieces,
        "STAGES": weight_stages,
        "TOKEN_STAGES": token_stages,
        "STAGED": is_staged(p, target, c),
        "READ_ONCE": _is_read_once(p, c),
        "SCALES_PAST_L1": _scales_overflow_l1(p, c),
        "CONVERTED": bool(a.steps) or role(p).follows,
        "SHARED_BYTES": shared_bytes(p, target, c),
        "SPLITS": c.splits,
        "CONSUMER_REGISTERS": registers[0],
        "PRODUCER_REGISTERS": registers[1],
        "SCALE_ALIGNMENT": arguments.scale_alignment(p),
    }

    itemsize = 1 if c.loop == "fp8" else 2
    x_shape = (a.k, p.m, activations.terms(p) * p.a_matrices)
    x_box = (128 // itemsize, c.tokens // c.pieces, 1)
    x = TensorMap(a.data, itemsize, x_shape, (a.k * itemsize, a.k * itemsize * p.m), x_box, 128)
    maps = [x, _weight_map(p, c)]
    if not p.grouped:
        maps.append(replace(x, box=(x_box[0], (p.m - 1) % x_box[1] + 1, 1)))
    if is_staged(p, target, c):
        strides = (2 * p.n, 2 * p.n * p.m)
        maps.append(
            TensorMap(Pointer("out"), 2, (p.n, p.m, p.batch), strides, (64, *x_box[1:]), 128)
        )

    tiles = arguments.tiles(p, c.rows, c.tokens)
    clusters = min(tiles, target.sm_count) if c.is_persistent else tiles
    clusters = clusters if c.balance == "waves" else target.sm_count
    launch = Launch(
        compile_kernel("cuda/gemm_sm90/gemm.cu", target, macros),
        name,
        (clusters * c.splits, 1, 1),
        128 * (c.row_groups * c.slices + 1),
        (
            *maps,
            *arguments.product_arguments(p, a, c.tokens),
            a.data,
            division.scratch(scratch),
            i32(a.k),
            i32(division.fixup_stages),
        ),
        shared_bytes(p, target, c),
        cluster=(c.splits, 1, 1),
        dependent=True,
    )
    return LaunchPlan((*a.steps, launch), scratch.nbytes)
