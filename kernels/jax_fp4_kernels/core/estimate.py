"""The form of the cost model that ranks the CUDA matmul kernels, and its fitted constants.

A kernel counts its work, and costs.json says how many SM clocks one unit of each kind takes.
benchmarks/costs fits those to timings.
"""

import functools
import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

CONSTANTS = Path(__file__).with_name("costs.json")
NORM = 4  # of the bounds: the largest decides, and a close second adds a little.
OF_PEAK_FMA = 0.89  # What cuBLAS gets of the data sheet's rate on an H200, from 256 rows.

Counts = Mapping[str, float]


@functools.cache
def constants() -> dict[str, float]:
    return json.loads(CONSTANTS.read_text(encoding="utf-8"))


@dataclass(frozen=True)
class Estimate:
    """The work of the busiest SM.

    Attributes:
        serial: what overlaps with nothing, such as the start and the epilogue.
        bounds: what proceeds side by side, such as instructions and memory traffic.
        tensor_clocks: one more bound, from the data sheet and not fitted. It is what tells a GPU
            with slow tensor cores from the one that was timed.
    """

    serial: Counts
    bounds: tuple[Counts, ...]
    tensor_clocks: float = 0

    @property
    def clocks(self) -> float:
        def total(counts: Counts) -> float:
            return sum(count * constants()[name] for name, count in counts.items() if count)

        bounds = (*map(total, self.bounds), self.tensor_clocks)
        return total(self.serial) + sum(bound**NORM for bound in bounds) ** (1 / NORM)
