"""Choosing parts of a model by their paths, such as "layers/0/mlp/kernel"."""

import contextlib
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax

# A regular expression to search a path for, several of them, or a function of the path.
Filter = str | Sequence[str] | Callable[[str], bool] | None


def flatten(tree: Any, *leaf_types: type) -> tuple[list[str], list[Any], Any]:
    """The paths, leaves and structure of `tree`, with `leaf_types` kept whole."""
    pairs, structure = jax.tree.flatten_with_path(tree, lambda x: isinstance(x, leaf_types))
    paths = [jax.tree_util.keystr(path, simple=True, separator="/") for path, _ in pairs]
    return paths, [leaf for _, leaf in pairs], structure


def choose(
    caller: str, what: str, paths: Sequence[str], include: Filter, exclude: Filter
) -> set[str]:
    """The `paths` that pass both filters. A filter that does nothing is taken for a typo."""
    if not paths:
        raise ValueError(f"{caller}: found no {what}.")
    chosen = set(paths) if include is None else matching(caller, "include", what, paths, include)
    if exclude is not None:
        chosen -= matching(caller, "exclude", what, paths, exclude)
    if not chosen:
        raise ValueError(f"{caller}: `exclude` leaves none of the {what}.")
    return chosen


def matching(caller: str, argument: str, what: str, paths: Sequence[str], given: Any) -> set[str]:
    found: set[str] = set()
    for pattern in given if isinstance(given, list | tuple) else [given]:
        try:
            matches = pattern if callable(pattern) else re.compile(pattern).search
        except (TypeError, re.error) as error:
            raise ValueError(
                f"{caller}: `{argument}` takes regular expressions or a function of the path; "
                f"got {pattern!r}: {error}."
            ) from None
        hits = {path for path in paths if matches(path)}
        if not hits:
            examples = ", ".join(map(repr, paths[:8])) + (", ..." if len(paths) > 8 else "")
            raise ValueError(
                f"{caller}: `{argument}` {pattern!r} matches none of the {what}: {examples}."
            )
        found |= hits
    return found


@contextlib.contextmanager
def naming(caller: str, path: str) -> Iterator[None]:
    """Says which part of the model an error is about."""
    try:
        yield
    except (TypeError, ValueError) as error:
        kind = TypeError if isinstance(error, TypeError) else ValueError
        raise kind(f"{caller}: at {path!r}: {error}") from error
