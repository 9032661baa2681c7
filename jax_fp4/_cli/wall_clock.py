"""Times whole programs by the host's clock, as their users see them: with dispatch included.

timing.py instead times single products on the device, with their weights out of the cache.
"""

import time
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import jax

Name = TypeVar("Name")


def take_turns(
    contenders: Mapping[Name, Callable[[], Any]],
    *,
    rounds: int,
    calls: int = 1,
    pause: float = 0,
    clock: Callable[[], float] = time.perf_counter,
) -> dict[Name, list[float]]:
    """Each contender's seconds per call, in each round.

    Contenders alternate, so that a slow spell of the machine falls on all of them. A turn is one
    call to warm up, and then `calls` that are dispatched without waiting for their results.

    Args:
        pause: seconds to idle before a turn, so that the last contender's threads stop spinning.
    """
    seconds: dict[Name, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, run in contenders.items():
            time.sleep(pause)
            jax.block_until_ready(run())
            start = clock()
            for _ in range(calls):
                result = run()
            jax.block_until_ready(result)
            seconds[name].append((clock() - start) / calls)
    return seconds


class Loop:
    """A contender that passes each result of `step` to its next call, so `step` may donate it."""

    def __init__(self, step: Callable[[Any], Any], state: Any) -> None:
        self._step, self.state = step, state

    def __call__(self) -> Any:
        self.state = self._step(self.state)
        return self.state
