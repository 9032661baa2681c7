"""The GPUs that kernels are compiled for."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Target:
    """A GPU architecture.

    Attributes:
        name: such as "sm_90" or "gfx950".
        processors: multiprocessors or compute units. It steers how work is split, never whether
            the result is right.
        shared_bytes: the most shared memory that one block may use.
    """

    name: str
    processors: int
    shared_bytes: int

    @property
    def platform(self) -> str:
        return "cuda" if self.name.startswith("sm_") else "rocm"


# The flagship of each architecture. An attached device brings its own processor count.
TARGETS = {
    target.name: target
    for target in (
        Target("sm_80", 108, 163 * 1024),
        Target("sm_86", 84, 99 * 1024),
        Target("sm_89", 142, 99 * 1024),
        Target("sm_90", 132, 227 * 1024),
        Target("sm_100", 148, 227 * 1024),
        Target("sm_120", 170, 99 * 1024),
        Target("gfx942", 304, 64 * 1024),
        Target("gfx950", 256, 160 * 1024),
    )
}
