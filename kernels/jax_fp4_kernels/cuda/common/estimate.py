"""The counts of work that the kernels' estimates share. core/estimate.py describes the model.

Main loops are measured in steps. A step is 16 elements of K for 64 columns, so that each of an SM's
four warp schedulers decodes one word in every lane.
"""

import math

from jax_fp4_kernels.core.estimate import OF_PEAK_FMA, Counts
from jax_fp4_kernels.core.problem import Matmul
from jax_fp4_kernels.core.target import Feature, Target
from jax_fp4_kernels.cuda.common import activations, product
from jax_fp4_kernels.cuda.common.schedule import TileScheduler, Workload
from jax_fp4_kernels.cuda.common.variant import variant

STEP_WEIGHTS = 64 * 16
_EXPOSED_START = 0.4  # The share of a dependent launch's start that the launch before cannot hide.


def busy_m_tiles(p: Matmul, block_m: int) -> float:
    """The expected tiles along M that have any rows, if each row picks its group at random."""
    if not p.grouped or variant(p).reads_expert_ids or block_m == 1:
        return product.m_tiles(p, block_m) * (1 if p.grouped else p.batch)
    mean = p.m / p.batch
    if mean > 8 * block_m:
        return p.batch * (mean / block_m + 0.5)
    # A group's size is about normal. Add up the chances that it needs a second tile, a third...
    spread = math.sqrt(2 * mean)
    more = sum(math.erfc((i * block_m + 0.5 - mean) / spread) / 2 for i in range(1, 16))
    return min(p.m, p.matrices_read + p.batch * more)


def busy_tiles(p: Matmul, tile: product.Tile) -> int:
    """The expected tiles that have any rows."""
    return product.n_tiles(p, tile.block_n) * max(1, round(busy_m_tiles(p, tile.block_m)))


def start(p: Matmul, target: Target) -> float:
    """The share of a launch's start that counts. In a layer, the product before hides the rest."""
    return _EXPOSED_START if variant(p).has_predecessor and target.has(Feature.PDL) else 1


def memory(p: Matmul, target: Target) -> Counts:
    """The clocks that reading the weights takes at the data sheet's bandwidth."""
    nbytes = p.matrices_read * sum(product.matrix_bytes(p))
    return {"memory": nbytes / (target.sm_count * target.bytes_per_clock)}


def tensor_clocks(target: Target, steps: float, rows: int) -> float:
    """The clocks that the tensor cores need for so many steps of so many rows."""
    return steps * STEP_WEIGHTS * rows / (OF_PEAK_FMA * target.fma_per_clock)


def conversions(p: Matmul, target: Target, launches: int) -> Counts:
    """The work of `launches` conversions of the activations, and of any quantiser before them."""
    launches += p.quantize_a is not None
    elements = activations.rows(p) * p.k / target.sm_count
    starts = launches * (1 if target.has(Feature.PDL) else 2)  # Dependent launches hide half.
    return {"conversion": starts, "converted element": launches * elements}


def fixup(prefix: str, scheduler: TileScheduler, work: Workload) -> Counts:
    """The work of Stream-K's fix-up.

    A contributor that has other tiles to do finishes its part early, so its owner does not wait.
    """
    if not work.contributors:
        return {}
    kind = f"{prefix} fix-up"
    return {
        kind: 1,
        f"{kind} awaited": work.contributors > 1 or work.tiles == 1,
        f"{kind} contributor": work.contributors,
        f"{kind} accumulator": scheduler.tile_floats * (1 + work.contributors),
    }
