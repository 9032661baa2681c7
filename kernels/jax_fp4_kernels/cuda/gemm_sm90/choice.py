"""Which problems the `wgmma` GEMM takes, and the configurations that it chooses among."""

from jax_fp4_kernels.core.problem import Matmul
from jax_fp4_kernels.core.target import Target
from jax_fp4_kernels.cuda.common import activations, arguments
from jax_fp4_kernels.cuda.common.choice import why_not_copied
from jax_fp4_kernels.cuda.common.role import role
from jax_fp4_kernels.cuda.gemm_sm90 import estimate, fp8, gemm

_MOST_PERMUTED = 32 << 20  # Activations; a copy of more is not worth its scratch memory.
_MOST_TOKENS_IN_SHARES = 64  # Beyond it, blocks far apart would not keep their tokens in L2.

# For each main loop: tokens, row_groups, slices, stage_k and unit_k.
_TILES = {
    "permuted": (
        (8, 1, 4, 256, 64),
        (8, 2, 2, 256, 64),
        (8, 4, 1, 256, 64),
        (16, 1, 4, 256, 64),
        (16, 1, 2, 256, 64),
        (16, 2, 2, 256, 64),
        (16, 4, 1, 256, 64),
        (24, 1, 4, 256, 64),
        (32, 1, 4, 256, 64),
        (32, 2, 2, 256, 64),
        (32, 3, 1, 256, 64),
        (48, 1, 2, 256, 64),
        (48, 2, 2, 256, 64),
        (48, 3, 1, 256, 64),
        (64, 1, 2, 128, 64),
        (64, 2, 1, 256, 64),
        (64, 3, 1, 256, 64),
        (72, 1, 2, 128, 64),
        (80, 2, 1, 128, 64),
        (88, 1, 2, 128, 64),
        (88, 2, 1, 128, 64),
        (96, 1, 2, 128, 64),
        (96, 2, 1, 128, 64),
        (96, 3, 1, 128, 64),
        (104, 2, 1, 128, 64),
        (128, 1, 2, 128, 64),
        (128, 2, 1, 128, 64),
        (128, 3, 1, 128, 32),
        (144, 2, 1, 128, 64),
        (160, 2, 1, 128, 64),
    ),
    "ordered": (
        (32, 1, 2, 256, 64),
        (48, 1, 2, 256, 64),
        (64, 1, 2, 256, 64),
        (72, 1, 2, 128, 64),
        (88, 1, 2, 128, 64),
        (96, 1, 2, 128, 64),
        (104, 1, 2, 128, 64),
        (128, 1, 2, 128, 32),
        (128, 2, 1, 128, 64),
        (144, 2, 1, 128, 64),
        (160, 2, 1, 128, 64),
        (176, 1, 2, 128, 64),
        (176, 2, 1, 128, 64),
        (192, 2, 1, 128, 64),
        (200, 1, 2, 128, 32),
        (200, 2, 1, 128, 32),
        (224, 2, 1, 128, 32),
        (256, 2, 1, 128, 32),
    ),
    "transposed": (
        (16, 2, 2, 128, 64),
        (32, 2, 2, 128, 64),
        (32, 4, 1, 128, 64),
        (64, 2, 1, 128, 64),
        (64, 4, 1, 128, 32),
        (96, 2, 1, 128, 64),
        (128, 2, 1, 128, 64),
        (160, 2, 1, 128, 64),
        (192, 2, 1, 128, 64),
        (256, 2, 1, 128, 32),
    ),
    "fp8": (
        (16, 1, 4, 256, 256),
        (16, 4, 1, 256, 256),
        (32, 1, 2, 256, 256),
        (32, 3, 1, 256, 256),
        (64, 1, 2, 256, 256),
        (64, 2, 1, 256, 256),
        (128, 1, 2, 256, 256),
        (128, 2, 1, 256, 256),
        (160, 2, 1, 256, 256),
        (192, 2, 1, 256, 256),
        (256, 2, 1, 256, 256),
    ),
}


def why_not_gemm(p: Matmul, target: Target) -> str | None:
    if role(p).by_id:
        return "reads no ids"
    reason = why_not_copied(p)
    if reason is None and not any(gemm.fits(p, target, c) for c in gemm_configs(p, target)):
        return f"has no room for the table of {p.batch} groups"
    return reason


def _tiles(p: Matmul, loop: str) -> list[tuple[int, int, int, int, int]]:
    if not p.grouped:
        return list(_TILES[loop])
    # Groups' tiles end too often for many slices. Groups are also less even than chance would make
    # them, so the narrowest tile needs much room, and wide ones are those of `gemm.widths`.
    typical = arguments.typical_tokens(p)
    found = [t for t in _TILES[loop] if t[2] <= 2 and t[0] >= min(4 * typical, 16)]
    if loop == "fp8":
        return found
    wide = [(160, 2, 1, 128, 32)] + [(256, 2, 1, 128, 32)] * (typical > 384 and loop != "permuted")
    return [t for t in found if t[0] <= 96 and (t[0] < 48 or t[0] % 16 == 0)] + wide


def _loops(p: Matmul) -> list[str]:
    if role(p).transposed:
        return ["transposed"]
    is_copied = role(p).permuted_in or role(p).rows == "gathered"
    usable = {
        "ordered": not role(p).permuted_in,
        "permuted": is_copied or activations.rows(p) * p.k <= _MOST_PERMUTED,
        "fp8": fp8.takes(p),
    }
    return list(filter(usable.get, _TILES))


def gemm_configs(p: Matmul, target: Target) -> list[gemm.Config]:
    found = []
    for loop in _loops(p):
        for tokens, row_groups, slices, stage_k, unit_k in _tiles(p, loop):
            even = "shares" if tokens <= _MOST_TOKENS_IN_SHARES else "tail"
            divisions = [(splits, "waves") for splits in estimate.USABLE_BY_SPLITS]
            # Wide FP8 tiles have no registers for a schedule. Those of few rows and many tokens
            # need blocks that keep in step, or L2 cannot feed them.
            can_stream = tokens <= 160 if loop == "fp8" else row_groups > 1 or even == "shares"
            divisions = divisions * (not p.grouped) + [(1, even)] * can_stream
            found += [
                gemm.Config(loop, tokens, row_groups, slices, splits, stage_k, unit_k, balance)
                for splits, balance in divisions
            ]
    return [c for c in found if gemm.fits(p, target, c)] or found[:1]
