"""Plans gemm.cu, the kernel for many tokens."""

from dataclasses import dataclass

from jax_fp4_kernels.hopper import activations, product
from jax_fp4_kernels.nvrtc import compile_cuda
from jax_fp4_kernels.plan import Launch, Plan, Pointer, Scratch, TensorMap
from jax_fp4_kernels.problem import BLOCK, Matmul, ceil_div, round_up
from jax_fp4_kernels.target import Target

# Registers of a consumer and of a producer thread, by consumer warpgroups, for a lone block.
_REGISTERS = {2: (224, 56), 3: (152, 56), 4: (104, 64)}
_BARRIER_BYTES = 1024


@dataclass(frozen=True)
class Config:
    """Attributes:
    tokens: per tile, a multiple of 16.
    consumers: warpgroups that multiply.
    row_tiles: tiles of 64 rows for each of them.
    stage_k: the K of one stage of the pipeline.
    unit_k: the K that is decoded between two batches of wgmma.
    splits: blocks that share a tile's K.
    pair: 2 if neighbouring blocks share activations by multicast, else 1.
    resident: blocks on a multiprocessor.
    fp8: whether it runs on the FP8 tensor cores.
    """

    tokens: int
    consumers: int
    row_tiles: int
    stage_k: int
    unit_k: int
    splits: int = 1
    pair: int = 1
    resident: int = 1
    fp8: bool = False

    @property
    def rows(self) -> int:
        return 64 * self.consumers * self.row_tiles


def configs(p: Matmul, target: Target) -> list[Config]:
    return [Config(min(128, round_up(product.typical_tokens(p), 32)), 2, 1, 128, 64)]


def _stage_bytes(p: Matmul, c: Config) -> int:
    """`sizeof(Stage)` in pipeline.cuh."""
    x = c.tokens * c.stage_k * (1 if c.fp8 else 2 * activations.terms(p))
    return round_up(x + c.rows * (c.stage_k // 2 + 2 * c.stage_k // BLOCK[p.b.dtype]), 1024)


def stages(p: Matmul, target: Target, c: Config) -> int:
    # Each block costs a further kilobyte, which the limit for a lone block has already paid.
    available = (target.shared_bytes + 1024) // c.resident - 1024 - _BARRIER_BYTES
    return min(available // _stage_bytes(p, c), 8)


def shared_bytes(p: Matmul, target: Target, c: Config) -> int:
    return stages(p, target, c) * _stage_bytes(p, c) + _BARRIER_BYTES


def fits(p: Matmul, target: Target, c: Config) -> bool:
    """Whether there is room for a pipeline, and for the splits' sums in its place."""
    inbox = 4 * c.consumers * round_up(c.row_tiles * c.tokens // 8, c.splits) * 512
    room = shared_bytes(p, target, c) - _BARRIER_BYTES
    return stages(p, target, c) >= 2 and (c.splits == 1 or inbox <= room)


def _wgmma_macros(c: Config) -> dict[str, object]:
    count = c.tokens // 2
    shape, options = ("k32.f32.e5m2.e4m3", "1, 1") if c.fp8 else ("k16.f32.bf16.bf16", "1, 1, 0")
    sums = ", ".join(f"%{i}" for i in range(count))
    weights = ", ".join(f"%{count + i}" for i in range(4))
    return {
        "WGMMA_TEXT": f'"{{ .reg .pred add; setp.ne.b32 add, %{count + 5}, 0; '
        f"wgmma.mma_async.sync.aligned.m64n{c.tokens}{shape} "
        f'{{{sums}}}, {{{weights}}}, %{count + 4}, add, {options}; }}"',
        "WGMMA_SUMS": ",".join(f'"+f"(sums[{i}])' for i in range(count)),
    }


def plan(p: Matmul, target: Target, c: Config) -> Plan:
    scratch = Scratch()
    a = activations.stage(p, target, scratch, as_stored=c.fp8)
    registers = _REGISTERS.get(c.consumers, (0, 0)) if c.resident == 1 else (0, 0)
    macros = product.product_macros(p, a, c.tokens) | {
        "X_IS_FP8": c.fp8,
        "CONSUMERS": c.consumers,
        "ROW_TILES": c.row_tiles,
        "STAGE_K": c.stage_k,
        "UNIT_K": c.unit_k,
        "STAGES": stages(p, target, c),
        "SHARED_BYTES": shared_bytes(p, target, c),
        "SPLITS": c.splits,
        "PAIR": c.pair,
        "RESIDENT": c.resident,
        "CONSUMER_REGISTERS": registers[0],
        "PRODUCER_REGISTERS": registers[1],
        "WHOLE_RUNS": product.blocks(p) % 16 == 0,
    }

    itemsize = 1 if c.fp8 else 2
    x_shape = (a.k, p.m, a.terms * (p.batch if p.a.batched else 1))
    x_box = (128 // itemsize, c.tokens // c.pair, 1)
    x = TensorMap(a.data, itemsize, x_shape, (a.k * itemsize, a.k * itemsize * p.m), x_box, 128)
    row_bytes = product.blocks(p) * BLOCK[p.b.dtype] // 2
    w_shape = (row_bytes, p.n, p.batch if p.b.batched else 1)
    w_box = (c.stage_k // 2, c.rows, 1)
    w = TensorMap(Pointer("b"), 1, w_shape, (row_bytes, row_bytes * p.n), w_box, c.stage_k // 2)

    clusters = ceil_div(p.n, c.pair * c.rows) * product.token_tiles(p, c.tokens)
    if c.splits == 1:
        clusters = min(clusters, max(1, target.processors * c.resident // c.pair))
    launch = Launch(
        compile_cuda("hopper/gemm.cu", target, macros | _wgmma_macros(c)),
        "hopper_gemm",
        (clusters * c.pair * c.splits, 1, 1),
        128 * (c.consumers + 1),
        (x, w, *product.product_arguments(p, a, c.tokens)),
        shared_bytes(p, target, c),
        cluster=(c.pair * c.splits, 1, 1),
        dependent=True,
    )
    return Plan((*a.steps, launch), scratch.nbytes)
