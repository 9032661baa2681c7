"""Plans for `triton_gemm`, which takes every product on every GPU.

It uses the block-scaled instruction where there is one for both operands. Otherwise it widens the
weights to bfloat16 in registers, which is exact.
"""

from collections.abc import Sequence
from dataclasses import replace

from jax_fp4_kernels.core import staging
from jax_fp4_kernels.core.format import FORMATS
from jax_fp4_kernels.core.kernel import Kernel
from jax_fp4_kernels.core.plan import NULL, Launch, LaunchPlan, Pointer, Scratch, Step
from jax_fp4_kernels.core.problem import Matmul, Operand, Quantization, ceil_div
from jax_fp4_kernels.core.staging import Staged
from jax_fp4_kernels.core.target import Feature, Target
from jax_fp4_kernels.triton import convert, product, tiles
from jax_fp4_kernels.triton.arguments import CARRY
from jax_fp4_kernels.triton.compiler import Descriptor, Size, Typed, Value, launch, uses_cuda_13
from jax_fp4_kernels.triton.product import Output, Side
from jax_fp4_kernels.triton.tiles import Config

_NOTHING = Typed(NULL, "uint8")


class _Planner:
    """Stages the activations of one problem, and makes the launch that multiplies them."""

    def __init__(
        self,
        p: Matmul,
        target: Target,
        config: Config,
        scratch: Scratch,
        quantize_out: Quantization | None,
    ) -> None:
        self.quantize_out = quantize_out
        self.p, self.target, self.config, self.scratch = p, target, config, scratch
        self.tma = tiles.uses_tma(p, target)
        self.form = tiles.activation_form(p, target, config)
        self.blocks = ceil_div(p.k, tiles.scale_block(p))
        self.fp8 = "fp8_fnuz" if target.has(Feature.FP8_FNUZ) else "fp8"
        self.row_tiles = product.row_tiles(p, config.block_m)
        self.schedule = scratch.take(4 * (2 + 3 * self.row_tiles)) if p.grouped else NULL
        self.a = self._activations()

    def _activations(self) -> Staged:
        p, target, scratch = self.p, self.target, self.scratch
        # TMA reads the scales of a tall tile in the blocked layout, and those of a short one plain.
        needs_blocked = self.tma and self.form == "fp4" and self.config.block_m >= 128
        if self.form == "bfloat16":
            a = product.as_bfloat16(p, target, scratch)
        elif self.form == "quantize":
            a = staging.given(p, "a")
        else:
            layout = "blocked" if needs_blocked and not p.grouped else "plain"
            a = product.quantized(p, layout, target, scratch, fnuz=self.fp8 != "fp8")
        if p.grouped:
            a = replace(a, steps=(*a.steps, self._schedule_groups()))
        has_clean_padding = p.quantize_a is not None or self.blocks % 4 == 0
        is_blocked = a.operand.layout == "blocked" and has_clean_padding and not p.grouped
        if not needs_blocked or is_blocked:
            return a
        blocked = scratch.take(self._a_strips() * ceil_div(self.blocks, 4) * 512)
        step = convert.block_scales(
            target,
            convert.ScaleRows(a.scales, a.operand.layout, p.m, p.m, 0, self.blocks),
            blocked,
            self._a_strips(),
            self.schedule,
            p.grouped * self.config.block_m // 128,
        )
        operand = replace(a.operand, layout="blocked")
        return replace(a, operand=operand, scales=blocked, steps=(*a.steps, step))

    def _a_strips(self) -> int:
        if self.p.grouped:
            return self.row_tiles * self.config.block_m // 128
        return self.p.a_matrices * ceil_div(self.p.m, 128)

    def _schedule_groups(self) -> Launch:
        arguments: dict[str, Value] = {
            "schedule": Typed(self.schedule, "int32"),
            "group_sizes": Typed(Pointer("group_sizes"), "int32"),
            "groups": self.p.batch,
            "m": self.p.m,
        }
        constants = {"GROUPS": product.group_slots(self.p), "BLOCK_M": self.config.block_m}
        return launch("schedule.schedule_groups", self.target, self.row_tiles, arguments, constants)

    def _codes(self, start: Pointer, rows: int, block_rows: int) -> Descriptor:
        row_bytes = self.blocks * self.p.b.format.block_size // 2
        return Descriptor(start, "uint8", (rows, row_bytes), (block_rows, self.config.block_k // 2))

    def _scales(self, start: Pointer, layout: str, rows: int, block_rows: int) -> Descriptor:
        """`rows` includes the padding of the blocked layout."""
        format = self.p.b.format
        is_e4m3 = self.form != "bfloat16" and format.scale_dtype == "float8_e4m3fn"
        dtype, columns = "fp8" if is_e4m3 else "uint8", self.config.block_k // format.block_size
        if layout == "plain":
            return Descriptor(start, dtype, (rows, self.blocks), (block_rows, columns))
        # A copy's extents are at most 256, so each tile of 512 bytes is two halves.
        shape = (1, rows // 128, ceil_div(self.blocks, 4), 2, 256)
        return Descriptor(start, dtype, shape, (1, ceil_div(block_rows, 128), columns // 4, 2, 256))

    def _a_arguments(self) -> tuple[Value, Value]:
        a, c = self.a, self.config
        rows = a.terms * self.p.a_matrices * self.p.m
        if not self.tma:
            dtype = self.fp8 if self.form == "all_fp8" else _stored_dtype(a.operand)
            return Typed(a.data, dtype), Typed(a.scales, "uint8")
        if not a.operand.is_fp4:
            return Descriptor(
                a.data, a.operand.dtype, (rows, a.k), (c.block_m, c.block_k)
            ), _NOTHING
        scale_rows = rows if a.operand.layout == "plain" else 128 * self._a_strips()
        scales = self._scales(a.scales, a.operand.layout, scale_rows, c.block_m)
        return self._codes(a.data, rows, c.block_m), scales

    def _weights(self, side: Side, n: int, steps: list[Step]) -> Value:
        """The kernel's argument for `n` columns of one side. May append a launch to `steps`."""
        p, block_n = self.p, self.config.block_n
        data, scales = Pointer(f"b{side.part}"), Pointer(f"b{side.part}_scales")
        matrices = p.batch if p.b.batched else 1
        if self.form == "all_fp8":
            tiled = Descriptor(
                data, "fp8", (matrices * side.stored_n, p.k), (block_n, self.config.block_k)
            )
            return tiled if self.tma else Typed(data, self.fp8), side.stored_n, side.first
        if not self.tma:
            return Typed(data, "uint8"), Typed(scales, "uint8"), side.stored_n, side.first, 0, 0
        strips, first_strip = ceil_div(side.stored_n, 128), side.first // 128
        if tiles.must_copy_scales(p, self.target) or side.first % 128:
            source = convert.ScaleRows(
                scales, p.b.layout, n, side.stored_n, side.first, self.blocks
            )
            strips, first_strip = ceil_div(n, 128), 0
            scales = self.scratch.take(matrices * strips * ceil_div(self.blocks, 4) * 512)
            steps.append(convert.block_scales(self.target, source, scales, matrices * strips))
        return (
            self._codes(data, matrices * side.stored_n, block_n),
            self._scales(scales, "blocked", 128 * matrices * strips, block_n),
            *(side.stored_n, side.first, strips, first_strip),
        )

    def _fp4_out(self) -> Value:
        request = self.quantize_out
        if request is None:
            return ()
        global_scale = Typed(Pointer("out_global") if request.global_scale else NULL, "float32")
        return Typed(Pointer("out_scales"), "uint8"), global_scale, CARRY.get(str(request.rule), 0)

    def _loads(self, sides: tuple[Side, ...]) -> str:
        if self.tma:
            return "tma"
        is_shuffled = (self.p.b.dtype, self.p.b.layout) == ("mxfp4", "aiter")
        is_aligned = self.config.block_k == 256 and all(side.first % 128 == 0 for side in sides)
        return "shuffled" if is_shuffled and is_aligned else "pointers"

    def multiply(self, outputs: Sequence[Output]) -> list[Step]:
        p, target, c = self.p, self.target, self.config
        interleaved = outputs[0].sides[0].stride == 2
        if interleaved:  # One tile holds both sides, and the epilogue separates them.
            outputs = [replace(outputs[0], n=p.n, sides=(Side("", p.n),))]
        steps: list[Step] = []

        def part(x: Output) -> product.Part:
            weights = tuple(self._weights(side, x.n, steps) for side in x.sides)
            n = Size(x.n, 16 if interleaved else 8)
            return x.out, n, product.epilogue(p, self.a, x), weights

        # Triton cannot choose at run time among tensor descriptors that feed tcgen05 directly, so
        # there each result has a loop of its own.
        is_direct = self.tma and target.has(Feature.TCGEN05) and self.form != "bfloat16"
        groups = [[x] for x in outputs] if is_direct else [outputs]
        loops = tuple(product.parts([part(x) for x in group], c.block_n) for group in groups)
        column_tiles = sum(count for _, count in loops)
        a, a_scales = self._a_arguments()
        iterations = ceil_div(ceil_div(p.k, c.block_k), c.split_k)
        arguments: dict[str, Value] = {
            "loops": loops,
            "fp4_out": self._fp4_out(),
            "a": a,
            "a_scales": a_scales,
            "schedule": Typed(self.schedule, "int32"),
            "batches": p.batch,
            "m": p.m,
            "k": Size(self.a.k, 16 if "fp8" in self.form else 8),
            "blocks": Size(self.blocks, 128 // tiles.scale_block(p)),
            "a_batched": int(p.a.batched),
            "b_batched": int(p.b.batched),
            "split_k": c.split_k,
            "steps": iterations,
            "carry": CARRY[str(p.quantize_a.rule)]
            if p.quantize_a and self.form == "quantize"
            else 0,
        }
        constants = {
            "A_FORM": self.form,
            "TERMS": self.a.terms,
            "A_LAYOUT": self.a.operand.layout,
            "B_LAYOUT": "blocked" if self.tma else p.b.layout,
            "SCALE_BLOCK": tiles.scale_block(p),
            "DECODER": _decoder(target),
            "GROUPED": p.grouped,
            "SIDES": len(outputs[0].sides),
            "FUNCTION": product.function(p, outputs[0]),
            "INTERLEAVED": interleaved,
            "OUT_BLOCK": FORMATS[self.quantize_out.format].block_size if self.quantize_out else 0,
            # Ada and Hopper sum FP8 products with fewer bits than float32 has.
            "PROMOTE": self.form == "all_fp8" and target.name in ("sm_89", "sm_90"),
            "LOADS": self._loads(outputs[0].sides),
            "EVEN_K": not self.tma and c.split_k * iterations * c.block_k == p.k,
            "SPECIALIZE": tiles.specialization(target) if self.tma else None,
            "PDL": target.has(Feature.PDL),
            "BLOCK_M": c.block_m,
            "BLOCK_N": c.block_n,
            "BLOCK_K": c.block_k,
        }
        count = p.out_matrices * c.split_k * self.row_tiles * column_tiles
        programs = min(count, c.resident * target.sm_count)
        options = {"warps": c.warps, "stages": c.stages}
        return [*steps, launch("gemm.gemm", target, programs, arguments, constants, **options)]


def _stored_dtype(operand: Operand) -> str:
    return operand.buffers("", 1, 1, 1)[0].dtype


def _decoder(target: Target) -> str:
    """How to widen weights, as `device.formats.decode_bfloat16` names it."""
    if target.platform == "cuda":
        return "blackwell" if uses_cuda_13(target) else "bfloat16"
    return "gfx950" if target.has(Feature.CVT_E2M1) else "float32"


def plan(
    p: Matmul, target: Target, config: Config, quantize_out: Quantization | None = None
) -> LaunchPlan:
    """Plans the product. With `quantize_out`, its result is rounded and then quantised.

    That option excludes split-K. The result is in the plain layout, in the buffers `out` and
    `out_scales`. NVFP4 also needs a single global scale, `out_global`.
    """
    assert quantize_out is None or config.split_k == 1
    scratch = Scratch()
    planner = _Planner(p, target, config, scratch, quantize_out)
    return product.plan(p, target, scratch, planner.a, config.split_k, planner.multiply)


GEMM = Kernel(
    name="triton_gemm",
    family="triton",
    solves=Matmul,
    why_not=product.why_not,
    configs=tiles.configs,
    plan=plan,
    ran_on=frozenset({"sm_90"}),
    fuses=product.FUSES,
    cost=tiles.cost,
)
