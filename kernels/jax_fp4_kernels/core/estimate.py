"""The cost model that ranks the CUDA matmul kernels, and its fitted costs for each device.

A kernel counts its work by kind, and `costs/<device>.json` says how many SM clocks one unit of each
kind takes. The scripts in benchmarks/costs fit such a file to timings from one device.
"""

import functools
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from jax_fp4_kernels.core.target import Target

COSTS_FOLDER = Path(__file__).with_name("costs")
DEFAULT_DEVICE = "NVIDIA H200"  # Its costs are used for every device that has none of its own.
NORM = 4  # Bounds are combined by this p-norm: the largest decides, and a close second adds a bit.
OF_PEAK_FMA = 0.89  # The share of the data sheet's rate that cuBLAS gets on an H200, from 256 rows.

Counts = Mapping[str, float]


def costs_path(device: str) -> Path:
    """The file for a device's costs, such as `costs/nvidia-h200.json` for "NVIDIA H200"."""
    return COSTS_FOLDER / ("-".join(re.findall(r"[a-z0-9]+", device.lower())) + ".json")


def has_fitted_costs(target: Target) -> bool:
    """Whether costs were fitted on this very model of GPU, so that its ranking can be trusted."""
    return costs_path(target.device).is_file()


@functools.cache
def costs(device: str) -> Mapping[str, float]:
    """The clocks for each kind of work. The default device supplies any that were not fitted."""
    found: dict[str, float] = {}
    for path in costs_path(DEFAULT_DEVICE), costs_path(device):
        if path.is_file():
            found |= json.loads(path.read_text(encoding="utf-8"))
    return found


@dataclass(frozen=True)
class Estimate:
    """The work of the busiest SM.

    Attributes:
        serial: work that overlaps with nothing, such as the launch and the epilogue.
        bounds: kinds of work that overlap with each other, such as instructions and memory traffic.
        tensor_clocks: one more bound, which comes from the data sheet and is not fitted. It makes
            the model follow a GPU whose tensor cores are slower than those that were timed.
    """

    serial: Counts
    bounds: tuple[Counts, ...]
    tensor_clocks: float = 0

    def clocks(self, target: Target) -> float:
        """The predicted time on `target`, in SM clocks."""
        unit_costs = costs(target.device)

        def total(counts: Counts) -> float:
            return sum(count * unit_costs[name] for name, count in counts.items() if count)

        bounds = (*map(total, self.bounds), self.tensor_clocks)
        return total(self.serial) + sum(bound**NORM for bound in bounds) ** (1 / NORM)
