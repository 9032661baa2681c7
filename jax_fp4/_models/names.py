"""The names that a checkpoint has for the paths of a model."""

import collections
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

# From regular expressions for whole paths to templates of names, or a function of the path.
Names = Mapping[str, Any] | Callable[[str], Any] | None


class Source(NamedTuple):
    """Where a path's array comes from. Each `{}` in `name` stands for an index of a stack."""

    name: str
    transform: Callable[[Any], Any] | None = None

    @property
    def stack_rank(self) -> int:
        return self.name.count("{}")

    def each(self, sizes: Sequence[int]) -> list[str]:
        """The name of each array of a stack whose leading axes have these `sizes`."""
        return [self.name.format(*index) for index in np.ndindex(*sizes[: self.stack_rank])]


def source(caller: str, names: Names, path: str) -> Source | None:
    """The source that `names` gives for `path`. The default is the path's keys joined with dots."""
    default = path.replace("/", ".")
    found: Any = default
    if isinstance(names, Mapping):
        for pattern, given in names.items():
            try:
                if match := re.fullmatch(pattern, path):
                    template, *rest = given if isinstance(given, tuple) else (given,)
                    found = template and (match.expand(template), *rest)
                    break
            except (TypeError, IndexError, re.error) as error:
                raise ValueError(
                    f"{caller}: `names` maps regular expressions to templates; got {pattern!r}: "
                    f"{given!r}: {error}."
                ) from None
    elif names is not None:
        found = names(path)
    parts: Any = (found,) if isinstance(found, str) else found
    if parts is not None and not (isinstance(parts, tuple) and len(parts) in (1, 2)):
        raise TypeError(
            f"{caller}: `names` must give a name such as {default!r}, a pair of a name and a "
            f"function, or None; got {found!r} for {path!r}."
        )
    return None if parts is None else Source(*parts)


def unboxed(paths: Collection[str]) -> dict[str, str]:
    """Each path of a pytree, without the last key, "value", that a Flax variable or box adds.

    A "value" that has siblings is kept. It is a name in the model, as beside "query" and "key".
    """
    leaves_under = collections.Counter(
        path[: slash.start()] for path in paths for slash in re.finditer("/", path)
    )
    shorter = {path: path.removesuffix("/value") for path in paths}
    return {path: box if leaves_under[box] == 1 else path for path, box in shorter.items()}


def listing(title: str, names: Sequence[str]) -> str:
    """Lines of an error message, or nothing if there are no `names`."""
    more = [f"and {len(names) - 20} more"] if len(names) > 20 else []
    return "\n  ".join([f"\n{title}:", *names[:20], *more]) if names else ""
