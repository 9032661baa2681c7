"""The host's side of cuda/common/schedule.cuh: how persistent blocks divide a product's tiles."""

from dataclasses import dataclass

from jax_fp4_kernels.core.plan import NULL, Pointer, Scratch
from jax_fp4_kernels.core.problem import Matmul, ceil_div, round_up

NEVER_SPLIT = 2**30


@dataclass(frozen=True)
class Load:
    """The work of the busiest block.

    Attributes:
        tiles: that it meets, whole or in part.
        contributors: the other blocks whose accumulators it adds to a tile.
        blocks: how many have any work.
    """

    stages: int
    tiles: int
    contributors: int
    blocks: int


def table_bytes(p: Matmul) -> int:
    """`sizeof(GroupTable)`."""
    return 8 * (groups(p) + 1)


def groups(p: Matmul) -> int:
    return round_up(p.batch, 32) if p.grouped else 0


@dataclass(frozen=True)
class Persistence:
    """How a kernel's `blocks` divide its tiles, each of which has `tile_floats` accumulators.

    Attributes:
        balance: "waves" of whole tiles, Stream-K on their "tail", or equal "shares" of all.
        fixup_stages: the stages that splitting tiles must save, or `NEVER_SPLIT`.
    """

    balance: str
    blocks: int
    tile_floats: int
    fixup_stages: int

    def busiest(self, tiles: int, stages: int) -> Load:
        """As `Schedule` divides so many tiles of so many stages."""
        blocks, in_shares = self.blocks, self.balance == "shares"
        waves = ceil_div(tiles, blocks)
        rest = tiles if in_shares or tiles < blocks else blocks + tiles % blocks
        share, earlier = ceil_div(rest * stages, blocks), (tiles - rest) // blocks
        if self.balance == "waves" or share + self.fixup_stages >= ceil_div(rest, blocks) * stages:
            used = ceil_div(tiles, waves) if in_shares else min(tiles, blocks)
            return Load(waves * stages, waves, 0, used)
        aligned = stages % share == 0
        met = earlier + ceil_div(share, stages) + (not aligned)
        contributors = ceil_div(stages, share) - aligned
        return Load(earlier * stages + share, met, contributors, ceil_div(rest * stages, share))

    def macros(self, p: Matmul) -> dict[str, object]:
        return {"BALANCE": self.balance, "BLOCKS": self.blocks, "GROUPS": groups(p)}

    def scratch(self, scratch: Scratch) -> Pointer:
        """The flags and accumulators of `Fixup`."""
        if self.balance == "waves" or self.fixup_stages == NEVER_SPLIT:
            return NULL
        return scratch.take(8 * round_up(self.blocks, 16) + 4 * self.blocks * self.tile_floats)
